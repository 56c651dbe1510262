steps: 200
seed: 0
fused: true
n_envs: 2
frame_stack: 1
use_masking: true
norm_obs: true
norm_reward: true
net_arch:
  pi:
  - 8
  vf:
  - 8
activation: relu
features_dim: 8
memory: gru
memory_size: 4
sequence_length: 4
gamma: 0.99
learning_rate: 0.01
max_grad_norm: null
progress: false
eval_every: null
eval_episodes: 5
checkpoint_every: null
keep_checkpoints: 3
env_replay: rng
env_replay_limit: 10000
buffer_size: 120
buffer_device: host
learning_starts: 40
batch_size: 16
train_freq: 25
gradient_steps: 1
n_steps: 1
burn_in: 2
prioritized_replay: false
prioritized_replay_alpha: 0.6
prioritized_replay_beta: 0.4
tau: 0.005
target_update_interval: 1
ent_coef: auto_0.1
target_entropy: auto
env_kwargs:
  observation: discrete
  action: box
wrappers: []
encoder: null
