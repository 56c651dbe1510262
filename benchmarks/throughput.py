"""Training speed and peak memory beside Stable-Baselines3, on the same work.

    python benchmarks/throughput.py [WORKLOAD ...] [--rounds N] [--threads N] [--device D]

Each library trains in a process of its own. They take turns in short slices, in shuffled order, so
that a machine's drift hits both alike. Start-up and a warm-up are left out. On one CPU thread rates
are per CPU second, and otherwise per wall second.
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from typing import NamedTuple

from memory_use import peak_mib
from sb3_workloads import MaskedImageEnv, build


class Workload(NamedTuple):
    algorithm: str
    env: object
    options: dict
    slice_steps: int
    speed_target: float


# Stable-Baselines3's defaults, where ours differ.
PLAIN = {"norm_obs": False, "norm_reward": False}
PPO = {**PLAIN, "learning_rate": 3e-4, "gae_lambda": 0.95, "net_arch": [64, 64]}
W1 = {**PPO, "n_envs": 8, "n_steps": 128, "n_epochs": 4, "batch_size": 256}
W1B = {**PPO, "n_envs": 1, "n_steps": 2048, "n_epochs": 10, "batch_size": 64}
W4 = {**PPO, "n_envs": 8, "n_steps": 64, "n_epochs": 2, "batch_size": 128}
W2 = {
    **PLAIN,
    "net_arch": [64, 64],
    "batch_size": 64,
    "learning_rate": 1e-3,
    "buffer_size": 100_000,
    "train_freq": 4,
    "learning_starts": 500,
    "target_update_interval": 500,
    "exploration_initial_eps": 0.05,
    "double": False,
    "dueling": False,
    "n_steps": 1,
}
W3 = {**PLAIN, "learning_rate": 3e-4, "learning_starts": 256, "buffer_size": 100_000}
LSTM = {**W1, "memory": "lstm", "memory_size": 64, "sequence_length": 128}

WORKLOADS = {
    "W1": Workload("PPO", "CartPole-v1", W1, 8192, 2.5),
    "W1b": Workload("PPO", "CartPole-v1", W1B, 2048, 2.5),
    "W1-lstm": Workload("PPO", "CartPole-v1", LSTM, 2048, 3.0),
    "W2": Workload("DQN", "CartPole-v1", W2, 3000, 3.0),
    "W3": Workload("SAC", "Pendulum-v1", W3, 400, 1.4),
    "W4": Workload("PPO", MaskedImageEnv, W4 | {"net_arch": [], "features_dim": 512}, 512, 1.0),
}
MEMORY_TARGET = 1.25


def ours(name, device, folder):
    """Input checks, CSV and TensorBoard logs are on, which Stable-Baselines3 does without."""
    import samedevice as sd

    work = WORKLOADS[name]
    common = {"seed": 0, "device": device, "out": folder, "eval_every": 0, "progress": False}
    trainer = getattr(sd, work.algorithm)(work.env, **work.options, **common)

    def train(steps):
        before = trainer.steps
        while trainer.steps < before + steps:
            trainer.step()
        return trainer.steps - before

    return train


def theirs(name, device, folder):
    model = build(name, device=device)

    def train(steps):
        before = model.num_timesteps
        model.learn(steps, reset_num_timesteps=False)
        return model.num_timesteps - before

    return train


def serve(contender, name, args, pipe):
    import torch

    torch.set_num_threads(args.threads)
    clock = time.process_time if args.threads == 1 and args.device == "cpu" else time.perf_counter
    with tempfile.TemporaryDirectory() as folder:
        train = contender(name, args.device, folder)
        while steps := pipe.recv():
            began = clock()
            pipe.send((train(steps), clock() - began, peak_mib()))


def compare(name, args):
    """Return steps per second and peak MiB, for us and then for Stable-Baselines3."""
    context, pipes, workers = multiprocessing.get_context("spawn"), [], []
    for contender in (ours, theirs):
        here, there = context.Pipe()
        workers.append(context.Process(target=serve, args=(contender, name, args, there)))
        workers[-1].start()
        there.close()
        pipes.append(here)

    slices = [[], []]
    for _ in range(1 + args.rounds):
        for turn in random.sample(range(2), 2):
            pipes[turn].send(WORKLOADS[name].slice_steps)
            slices[turn].append(pipes[turn].recv())
    for pipe, worker in zip(pipes, workers, strict=True):
        pipe.send(0)
        worker.join()
    timed = [zip(*rows[1:], strict=True) for rows in slices]
    return [(sum(steps) / sum(seconds), max(peaks)) for steps, seconds, peaks in timed]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(args.threads)

    missed = False
    for name in args.workloads or WORKLOADS:
        (speed, memory), (sb3_speed, sb3_memory) = compare(name, args)
        target = WORKLOADS[name].speed_target
        is_met = speed / sb3_speed >= target and memory / sb3_memory <= MEMORY_TARGET
        missed |= not is_met
        print(
            f"{name:8} {speed:7,.0f} against {sb3_speed:6,.0f} steps/s: {speed / sb3_speed:.2f}x "
            f"(target {target})   {memory:.0f} against {sb3_memory:.0f} MiB: "
            f"{memory / sb3_memory:.2f}x   {'met' if is_met else 'MISSED'}",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
