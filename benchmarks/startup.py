"""Whole processes, from the command to its result.

python benchmarks/startup.py [solving] [compiling] [usage]
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from verdicts import Figure, main

COMMAND = [sys.executable, "-m", "samedevice"]
WEIGHED_COMMAND = """
import atexit, runpy, memory_use
atexit.register(lambda: print(memory_use.peak_mib()))
runpy.run_module("samedevice", run_name="__main__")
"""
SOLVED = 475

# The tuned recipe of RL Baselines3 Zoo.
SB3 = f"""
import sys
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

model = PPO(
    "MlpPolicy", make_vec_env("CartPole-v1", 8), n_steps=32, batch_size=256, n_epochs=20,
    gamma=0.98, gae_lambda=0.8, learning_rate=lambda left: 1e-3 * left,
    clip_range=lambda left: 0.2 * left, seed=int(sys.argv[1]), device="cpu",
)
returns = lambda: [episode["r"] for episode in model.ep_info_buffer]
model.learn(100_000, lambda *_: model.num_timesteps % 256 or sum(returns()) < {SOLVED} * 100)
"""


def seconds(words):
    began = time.perf_counter()
    subprocess.run(words, check=True, capture_output=True)
    return time.perf_counter() - began


def seconds_to_solve(seed):
    """Until the log shows the return, with everything at its default."""
    with tempfile.TemporaryDirectory() as folder:
        words = [*COMMAND, "train", "ppo", "CartPole-v1", "--seed", str(seed), "--out", folder]
        began, log = time.perf_counter(), Path(folder, "progress.csv")
        with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as run:
            while run.poll() is None:
                time.sleep(0.05)
                rows = csv.DictReader(log.read_text().splitlines() if log.exists() else [])
                if any(float(row.get("mean_return") or 0) >= SOLVED for row in rows):
                    run.kill()
                    return time.perf_counter() - began
    return float("inf")


def solving():
    seconds_to_solve(0)  # which warms the cache
    pairs = [(seconds_to_solve(s), seconds([sys.executable, "-c", SB3, str(s)])) for s in range(3)]
    ours, theirs = map(median, zip(*pairs, strict=True))
    each = ", ".join(f"{a:.1f} and {b:.1f}" for a, b in pairs)
    yield Figure(f"SB3's seconds to {SOLVED} over ours ({each})", theirs / ours, least=3)


def seconds_and_peak(arguments, **variables):
    words = [sys.executable, "-c", WEIGHED_COMMAND, *arguments]
    began, here = time.perf_counter(), Path(__file__).parent
    printed = subprocess.check_output(
        words, stderr=subprocess.DEVNULL, cwd=here, env=os.environ | variables
    )
    return time.perf_counter() - began, float(printed.split()[-1])


def compiling():
    for algorithm, env in ("ppo", "CartPole-v1"), ("dqn", "CartPole-v1"), ("sac", "Pendulum-v1"):
        with tempfile.TemporaryDirectory() as folder:
            words = ["train", algorithm, env, "--steps", "1001", "--out"]
            cold, warm = (
                seconds_and_peak([*words, f"{folder}/{n}"], NUMBA_CACHE_DIR=folder) for n in "ab"
            )
        yield f"seconds that {algorithm}'s first run compiles", cold[0] - warm[0], 20
        yield f"MiB that this adds to a peak of {warm[1]:.0f}", cold[1] - warm[1]


def usage():
    for words in [], ["train"], ["train", "ppo"], ["tune", "ppo"], ["resume"], ["check"]:
        took = median(seconds([*COMMAND, *words, "--help"]) for _ in range(5))
        yield f"seconds for {' '.join([*words, '--help'])}", took, 0.3


if __name__ == "__main__":
    main(solving, compiling, usage)
