# RL Baselines3 Zoo's settings for CartPole without velocities:
#   samedevice train ppo examples/envs/blind_cartpole.py:make --config THIS_FILE
steps: 100k
memory: lstm
memory_size: 64
net_arch: [64]
activation: relu
n_envs: 8
n_steps: 32
batch_size: 256
n_epochs: 20
gamma: 0.98
gae_lambda: 0.8
learning_rate: lin_1e-3
clip_range: lin_0.2
