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
activation: tanh
features_dim: 2
memory: lstm
memory_size: 4
sequence_length: 4
gamma: 0.98
learning_rate: 0.01
max_grad_norm: 0.5
progress: false
eval_every: null
eval_episodes: 5
checkpoint_every: null
keep_checkpoints: 3
env_replay: rng
env_replay_limit: 10000
n_steps: 16
batch_size: 16
n_epochs: 2
gae_lambda: 0.8
clip_range: 0.2
clip_range_vf: null
normalize_advantage: true
ent_coef: 0.0
vf_coef: 0.5
target_kl: null
kl_coef: 0.5
kl_target: 0.01
log_std_init: 0.0
env_kwargs:
  observation: nested
  action: mixed
  mask: info
wrappers: []
encoder: null
