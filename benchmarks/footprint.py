"""What replay, checkpoints, the preflight and teams cost, each as a ratio from one run.

    python benchmarks/footprint.py [replay] [checkpoint] [flat] [preflight] [team]

Each measurement has a process of its own. A miss makes the exit status 1.
"""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from gymnasium import spaces
from memory_use import current_mib, peak_mib
from pettingzoo import ParallelEnv
from sb3_workloads import MaskedImageEnv
from verdicts import apart, main

import samedevice as sd

QUIET = {"seed": 0, "device": "cpu", "progress": False}
IMAGES = 20_000
NEVER = 10**9


class AnyAction(MaskedImageEnv):
    """Stable-Baselines3's DQN cannot obey a mask."""

    def step(self, action):
        return super().step(int(self.action_masks().argmax()))


def growth_from_filling_replay(library):
    if library == "ours":
        learner = sd.DQN(AnyAction, buffer_size=IMAGES, learning_starts=NEVER, **QUIET)
    else:
        from stable_baselines3 import DQN

        learner = DQN("MultiInputPolicy", AnyAction(), buffer_size=IMAGES, learning_starts=NEVER)
    before = current_mib()
    learner.learn(IMAGES)
    return current_mib() - before


def replay():
    ours, theirs = (apart(growth_from_filling_replay, library) for library in ("ours", "SB3"))
    yield (
        f"{IMAGES:,} images in replay, {ours:.0f} MiB over SB3's {theirs:.0f}",
        ours / theirs,
        0.55,
    )


def save_full_replay(env, steps):
    options = {"buffer_size": steps, "learning_starts": NEVER, "n_envs": 8, "train_freq": 25}
    trainer = sd.DQN(env, **options, **QUIET).learn(steps)
    with tempfile.TemporaryDirectory() as folder:
        before, began = peak_mib(), time.perf_counter()
        trainer.save(folder)
        seconds = time.perf_counter() - began
        size = sum(file.stat().st_size for file in Path(folder).rglob("*")) / 2**20
    return seconds, size, peak_mib() / before


def checkpoint():
    from samedevice.runs.logger import SECONDS_BETWEEN_CHECKPOINTS

    for name, env, steps in ("CartPole", "CartPole-v1", 1_000_000), ("image", AnyAction, IMAGES):
        seconds, size, memory = apart(save_full_replay, env, steps)
        what = f"saving {steps:,} {name} steps ({size:.0f} MiB, {seconds:.2f} s)"
        yield f"{what}, over the default interval", seconds / SECONDS_BETWEEN_CHECKPOINTS, 0.03
        yield f"{what}, peak memory over that before", memory, 1.25


def peaks(algorithm, steps, options):
    with tempfile.TemporaryDirectory() as folder:
        options = options | {"out": folder, "checkpoint_every": steps // 2, "eval_episodes": 1}
        trainer = getattr(sd, algorithm)("CartPole-v1", **options, **QUIET).learn(steps)
        first = peak_mib()
        trainer.learn(10 * steps)
    return peak_mib() / first


def flat():
    for algorithm, steps, options in ("PPO", 100_000, {}), ("DQN", 50_000, {"buffer_size": 50_000}):
        what = f"{algorithm}'s peak memory at {10 * steps:,} steps over that at {steps:,}"
        yield what, apart(peaks, algorithm, steps, options), 1.05


def seconds_to_build():
    examples = Path(__file__).parent.parent / "examples"
    env, trainer = f"{examples}/envs/streaming.py:StreamingEnv", sd.DQN
    began = time.perf_counter()
    trainer(env, encoder=f"{examples}/streaming_encoder.py:StreamingEncoder", **QUIET)
    return time.perf_counter() - began


def preflight():
    yield (
        "seconds to build a trainer with a custom encoder, preflight included",
        apart(seconds_to_build),
        0.5,
    )


class Crowd(ParallelEnv):
    """Costs next to nothing, so that the critic is what is measured."""

    def __init__(self, agents):
        self.agents = self.possible_agents = list(range(agents))

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (8,))

    def action_space(self, agent):
        return spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        return dict.fromkeys(self.agents, np.zeros(8, np.float32)), {}

    def step(self, actions):
        return self.reset()[0], actions, {}, {}, {}


def critic_cost(agents):
    """Seconds, and MiB at the peak, that an iteration of POCA adds."""
    env, options = partial(Crowd, agents), {"n_steps": 32, "n_epochs": 2, "fused": False}
    trainer = sd.POCA(env, **options, **QUIET)
    before = current_mib()
    trainer.step()
    began = time.process_time()
    trainer.step()
    return time.process_time() - began, peak_mib() - before


def team():
    """Each of n baselines attends over n agents, which is n³ scores."""
    small, large = apart(critic_cost, 3), apart(critic_cost, 30)
    for index, unit in enumerate(("seconds", "MiB")):
        what = (
            f"POCA's {unit} at 30 agents ({large[index]:.3g}) over that at 3 ({small[index]:.3g})"
        )
        yield what, large[index] / small[index], 31 * 30**2 / (4 * 3**2)


if __name__ == "__main__":
    main(replay, checkpoint, flat, preflight, team)
