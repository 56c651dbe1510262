# After Haarnoja et al. (2018), with RL Baselines3 Zoo's warm-up:
#   samedevice train sac HalfCheetah-v5 --config THIS_FILE
steps: 1M
net_arch: [256, 256]
learning_rate: 3e-4
batch_size: 256
learning_starts: 10k
