"""CrossQ without its weights of unit length, and with the least critic in place of its mix.

python benchmarks/crossq_ablation.py [VARIANT ...] [--seeds 10 11 12] [--steps 40000]
"""

import argparse
from contextlib import nullcontext
from statistics import median
from unittest.mock import patch

import samedevice as sd
from samedevice.algorithms import crossq

ENVS = "HalfCheetah-v5", "Hopper-v5"
VARIANTS = {
    "whole": nullcontext(),
    "free-weights": patch.object(crossq.CrossQAlgorithm, "_normalise_weights", lambda _: None),
    "least-critic": patch.object(crossq, "cautious", lambda values: values.amin(0)),
}


def final_return(env, seed, steps):
    with sd.CrossQ(env, seed=seed, device="cpu", progress=False) as trainer:
        return sd.evaluate(trainer.learn(steps).agent, episodes=10, seed=10_000).mean_return


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help=", ".join(VARIANTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12])
    parser.add_argument("--steps", type=int, default=40_000)
    args = parser.parse_args()
    for name, env in ((name, env) for name in args.variants or VARIANTS for env in ENVS):
        with VARIANTS[name]:
            returns = [final_return(env, seed, args.steps) for seed in args.seeds]
        each = ", ".join(f"{value:.0f}" for value in returns)
        print(f"{name:14}{env:15} median {median(returns):5.0f} ({each})", flush=True)


if __name__ == "__main__":
    main()
