"""How often `sd.diagnose` names a fault that was planted in a run.

    python benchmarks/planted_faults.py [--tasks written|revised] [--seed 12] [--out DIR]

The rules were written on the first set of tasks, and revised on the second.
`benchmarks/returns.py` shows the other side: that they are silent on sound runs.
"""

import argparse
import sys
import warnings
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit, TransformAction, TransformObservation, TransformReward

import samedevice as sd

MUJOCO = "Reacher", "InvertedDoublePendulum", "InvertedPendulum", "Hopper", "Walker2d"
# For choices and for controls.
TASKS = {
    "written": (["CartPole-v1"], ["Pendulum-v1"]),
    "revised": (
        ["Acrobot-v1", "LunarLander-v3", "FrozenLake-v1", "Taxi-v3"],
        ["LunarLanderContinuous-v3", *(f"{name}-v5" for name in MUJOCO)],
    ),
}
TARGET = 0.9


def unrewarded(env):
    return TransformReward(env, lambda reward: 0.0)


class Endless(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation, info = self.env.reset()
        return observation, reward, False, False, info


class Deaf(gym.ActionWrapper):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.action_space.seed(seed)
        return super().reset(seed=seed, options=options)

    def action(self, action):
        return self.action_space.sample()


def blind(env):
    return TransformObservation(env, np.zeros_like, None)


def saturated(env):
    space = gym.spaces.Box(-1, 1, env.observation_space.shape)
    return TransformObservation(env, lambda x: np.clip(300 * x, -1, 1, dtype=np.float32), space)


def upside_down(env):
    """Each action has the opposite effect."""
    last = getattr(env.action_space, "n", 1) - 1
    return TimeLimit(TransformAction(env, lambda action: last - action, None), 1000)


def spoil(**options):
    """A callback that changes the options after 70% of the run."""

    def callback(trainer, metrics):
        if trainer.steps > 0.7 * trainer.options.steps:
            trainer.set(**options)

    return callback


class Fault(NamedTuple):
    kind: str
    algorithm: str
    steps: int
    options: dict
    callback: object = None
    controls: bool = False


SMALL = {"net_arch": [64, 64], "batch_size": 64}
FAULTS = [
    Fault("no-reward", "DQN", 10_000, {"wrappers": [unrewarded]}),
    Fault("no-episode-ends", "PPO", 20_000, {"wrappers": [Endless], "eval_every": 0}, None, True),
    Fault("no-better-than-random", "PQN", 60_000, {"wrappers": [Deaf]}),
    Fault("no-better-than-random", "CrossQ", 8000, {"wrappers": [Deaf]}, None, True),
    Fault("entropy-collapsed", "PPO", 40_000, {"learning_rate": 1.0}),
    Fault("return-collapsed", "PPO", 200_000, {}, spoil(ent_coef=30.0, learning_rate=3e-3)),
    Fault("kl-spike", "PPO", 150_000, {}, spoil(learning_rate=0.1, clip_range=10.0), True),
    Fault("critic-explains-nothing", "PPO", 40_000, {"vf_coef": 0.0}, None, True),
    Fault(
        "critic-diverged",
        "DQN",
        40_000,
        {"gamma": 1.0, "double": False, "target_update_interval": 1, "learning_rate": 0.03},
    ),
    Fault("observation-constant", "PPO", 20_000, {"wrappers": [blind]}),
    Fault("observation-clipped", "SAC", 6000, {"wrappers": [saturated], **SMALL}, None, True),
    Fault("actions-at-bounds", "TD3", 8000, {"learning_rate": 0.3, **SMALL}, None, True),
    Fault("updates-too-small", "PPO", 30_000, {"learning_rate": 1e-7}, None, True),
    Fault("evaluation-below-training", "PPO", 100_000, {"eval_env": upside_down}),
]


def diagnosed(fault, env, seed, out):
    options = {"seed": seed, "progress": False, "device": "cpu", "out": out, **fault.options}
    options["use_masking"] = False  # a mask cannot follow the wrappers that change actions
    if wrapper := options.get("eval_env"):
        options["eval_env"] = lambda: wrapper(gym.make(env))
    with getattr(sd, fault.algorithm)(env, **options) as trainer:
        return [each.kind for each in sd.diagnose(trainer.learn(fault.steps, fault.callback))]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", choices=TASKS, default="revised")
    parser.add_argument("--seed", type=int, default=12)
    parser.add_argument("--out", help="a folder in which to keep the runs")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    named = []
    for fault in FAULTS:
        for env in TASKS[args.tasks][fault.controls]:
            out = args.out and f"{args.out}/{fault.kind}-{fault.algorithm}-{env}"
            kinds = diagnosed(fault, env, args.seed, out)
            named.append(fault.kind in kinds)
            verdict = "named " if named[-1] else "MISSED"
            print(f"{verdict} {fault.kind:26} {fault.algorithm:7}{env:26}", *kinds, flush=True)
    print(f"{sum(named)} of {len(named)} named; the target is {TARGET:.0%}")
    return int(sum(named) < TARGET * len(named))


if __name__ == "__main__":
    sys.exit(main())
