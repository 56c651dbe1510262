"""How much of the gap from random play to a demonstrator imitation recovers, with no reward.

    python benchmarks/imitation.py [TASK ...] [--seeds 0 1 2] [--demos DIR] [--set NAME=VALUE ...]

The demonstrator is PPO with default options, and shows 50 episodes. Returns are measured as in
returns.py. A task ending in -random is given random demonstrations, and has to fall short.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import minari
from returns import DIALS, Task, measure

import samedevice as sd
from samedevice.config.plain_yaml import read_value

TARGET = 0.7
EPISODES = 50
DEMONSTRATORS = {"Pendulum-v1": 200_000, DIALS: 50_000}
GAIL = {"imitation": "gail", "env_reward": 0}
CLONING = {"imitation": "bc", "env_reward": 0}

TASKS = {
    "ppo-gail-pendulum": Task("PPO", "Pendulum-v1", 200_000, TARGET, GAIL),
    "ppo-gail-pendulum-random": Task("PPO", "Pendulum-v1", 200_000, TARGET, GAIL),
    "ppo-gail-dials": Task("PPO", DIALS, 100_000, TARGET, GAIL),
    "ppo-gail-dials-random": Task("PPO", DIALS, 100_000, TARGET, GAIL),
    "ppo-vail-dials": Task("PPO", DIALS, 100_000, TARGET, GAIL | {"use_vail": True}),
    "sac-gail-pendulum": Task("SAC", "Pendulum-v1", 15_000, TARGET, GAIL | {"net_arch": [64, 64]}),
    "ppo-bc-pendulum": Task("PPO", "Pendulum-v1", 1, TARGET, CLONING),
    "ppo-bc-dials": Task("PPO", DIALS, 1, TARGET, CLONING),
}


def recordings(env, folder):
    """Record, once, what is shown and what is measured, for the demonstrator and for chance."""
    folder = Path(folder, env.rpartition(":")[2])
    if not folder.exists():
        expert = sd.PPO(env, seed=0, device="cpu", progress=False).learn(DEMONSTRATORS[env]).agent
        for name, player in ("expert", expert), ("random", "random"):
            sd.record(player, folder / name, env, EPISODES)
            sd.record(player, folder / f"{name}-measured", env, 200, seed=10_000)
    return folder


def mean_return(recording):
    episodes = minari.MinariDataset(recording / "data")
    return sum(episode.rewards.sum() for episode in episodes) / len(episodes)


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--demos", default=scratch, help="A folder that keeps the recordings.")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    args = parser.parse_args()
    options = {name: read_value(text) for name, text in (s.split("=", 1) for s in args.set)}

    missed = False
    for name in args.tasks or TASKS:
        task, is_control = TASKS[name], name.endswith("-random")
        folder = recordings(task.env, args.demos)
        best, chance = (mean_return(folder / f"{who}-measured") for who in ("expert", "random"))
        demos = {"demos": folder / ("random" if is_control else "expert"), "device": "cpu"}
        returns = [measure(task, seed, options | demos) for seed in args.seeds]
        share = (median(returns) - chance) / (best - chance)
        is_met = (share >= task.target) != is_control
        missed |= not is_met
        print(
            f"{name:25} {task.steps:>8,} steps  {share:5.0%} of the way from {chance:.4g} to "
            f"{best:.4g}  {'met   ' if is_met else 'MISSED'} "
            f"({', '.join(f'{value:.4g}' for value in returns)})",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(scratch))
