"""sb3.py ALGORITHM: train, save, load and predict with Stable-Baselines3 on `cuda`."""

import io
import sys

import sb3_contrib
import stable_baselines3
from sb3_contrib.common.envs import InvalidActionEnvDiscrete

ON_POLICY = {"n_steps": 32, "batch_size": 16, "n_epochs": 2}
RECURRENT = ON_POLICY | {"policy_kwargs": {"lstm_hidden_size": 16}}
OFF_POLICY = {"learning_starts": 16, "batch_size": 16, "buffer_size": 200}
kind, policy, env, options = {
    "PPO": (stable_baselines3.PPO, "MlpPolicy", "CartPole-v1", ON_POLICY),
    "DQN": (stable_baselines3.DQN, "MlpPolicy", "CartPole-v1", OFF_POLICY),
    "SAC": (stable_baselines3.SAC, "MlpPolicy", "Pendulum-v1", OFF_POLICY),
    "MaskablePPO": (sb3_contrib.MaskablePPO, "MlpPolicy", InvalidActionEnvDiscrete(8), ON_POLICY),
    "RecurrentPPO": (sb3_contrib.RecurrentPPO, "MlpLstmPolicy", "CartPole-v1", RECURRENT),
}[sys.argv[1]]

model = kind(policy, env, device="cuda", seed=0, **options)
before = [parameter.detach().cpu().clone() for parameter in model.policy.parameters()]
model.learn(64)
after = list(model.policy.parameters())
assert all(parameter.is_cuda for parameter in after)
assert any(not old.equal(new.cpu()) for old, new in zip(before, after, strict=True))

file = io.BytesIO()
model.save(file)
file.seek(0)
loaded = kind.load(file, env=model.get_env(), device="cuda").learn(32)
loaded.predict(loaded.get_env().reset())
