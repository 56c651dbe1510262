"""Returns of RL Zoo's own recipes: `python -m benchmarks.zoo HYPERPARAMS ppo:CartPole-v1 ...`."""

import argparse
import time
from pathlib import Path

import samedevice as sd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="The zoo's hyperparams folder.")
parser.add_argument("recipes", nargs="+", metavar="ALGO:ENV")
parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])

if __name__ == "__main__":
    arguments = parser.parse_args()
    for recipe in arguments.recipes:
        algorithm, _, env = recipe.partition(":")
        options = {"config": arguments.folder / f"{algorithm}.yml", "device": "cpu"}
        for seed in arguments.seeds:
            began = time.process_time()
            with getattr(sd, algorithm.upper())(env, seed=seed, progress=False, **options) as run:
                result = sd.evaluate(run.learn().agent, episodes=200, seed=10_000)
            took = time.process_time() - began
            print(f"{recipe} seed {seed}: {result.mean_return:.1f} in {took:.0f} s", flush=True)
