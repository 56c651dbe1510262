"""IQL beside cloning, on a recorded mix of random and half-trained play in Hopper.

    python benchmarks/offline.py [--seeds 10 11 12] [--steps 30000]

The half-trained player is CrossQ, stopped once its episodes average 1,000, and drawing its actions.
Returns are those of the final agent, greedy, on 20 episodes reset with seeds from 10000.
"""

import argparse
import sys
import time
from statistics import mean, median
from tempfile import TemporaryDirectory

import gymnasium as gym

import samedevice as sd

ENV, HALF_TRAINED = "Hopper-v5", 1000
# Random episodes are short, so that each player has about half of the steps.
EPISODES, HALF_TRAINED_EVERY = 1600, 16
QUIET = {"progress": False, "device": "cpu"}


def record_mix(folder):
    def is_not_yet(trainer, metrics):
        return (
            trainer.steps % 1000
            or sd.evaluate(trainer.agent, episodes=3).mean_return < HALF_TRAINED
        )

    agent = sd.CrossQ(ENV, seed=0, **QUIET).learn(100_000, is_not_yet).agent

    class Taking(gym.Wrapper):
        """Tells the player whose episode it is."""

        def reset(self, *, seed=None, options=None):
            turn["is_random"] = bool(seed % HALF_TRAINED_EVERY)
            space.seed(seed)
            return super().reset(seed=seed, options=options)

    def play(observation, info):
        return space.sample() if turn["is_random"] else agent.act(observation, deterministic=False)

    turn, space = {}, agent.action_space
    return sd.record(play, folder, ENV, EPISODES, wrappers=[Taking])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--steps", type=int, default=30_000)
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        data = record_mix(folder)
        medians, better = {"data": data.mean_return}, mean(data.returns[::HALF_TRAINED_EVERY])
        print(f"data  {data}; the half-trained player's {better:.0f}", flush=True)
        for kind in sd.BC, sd.IQL:
            began = time.process_time()
            agents = (kind(folder, seed=s, **QUIET).learn(args.steps).agent for s in args.seeds)
            returns = [sd.evaluate(agent, ENV, seed=10_000).mean_return for agent in agents]
            medians[kind], seconds = median(returns), (time.process_time() - began) / len(returns)
            each = ", ".join(f"{value:.0f}" for value in returns)
            print(
                f"{kind.__name__:5} median {medians[kind]:.0f} ({each})  {seconds:.0f} CPU s a seed"
            )
    return int(medians[sd.IQL] <= max(medians[sd.BC], medians["data"]))


if __name__ == "__main__":
    sys.exit(main())
