"""Returns of RL Zoo's own recipes: `python -m benchmarks.zoo HYPERPARAMS ppo:CartPole-v1 ...`."""

import argparse
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import samedevice as sd


def without_velocities(env_id, kept):
    mask = np.float32(kept)
    return gym.wrappers.TransformObservation(gym.make(env_id), lambda obs: obs * mask, None)


# The zoo's package registers these two.
gym.register("CartPoleNoVel-v1", lambda: without_velocities("CartPole-v1", [1, 0, 1, 0]))
gym.register("PendulumNoVel-v1", lambda: without_velocities("Pendulum-v1", [1, 1, 0]))

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="The zoo's hyperparams folder.")
parser.add_argument("recipes", nargs="+", metavar="FILE:ENV", help="Such as ppo_lstm:Acrobot-v1.")
parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])

if __name__ == "__main__":
    arguments = parser.parse_args()
    for recipe in arguments.recipes:
        file, _, env = recipe.partition(":")
        algorithm = getattr(sd, file.removesuffix("_lstm").upper())
        options = {"config": arguments.folder / f"{file}.yml", "device": "cpu"}
        for seed in arguments.seeds:
            began = time.process_time()
            with algorithm(env, seed=seed, progress=False, **options) as run:
                result = sd.evaluate(run.learn().agent, episodes=200, seed=10_000)
            took = time.process_time() - began
            print(f"{recipe} seed {seed}: {result.mean_return:.1f} in {took:.0f} s", flush=True)
