"""python fixed.py [STEPS]"""

import sys
from pathlib import Path

import torch

import samedevice as sd

result = sd.tune(
    "ppo",
    f"{Path(__file__).parents[2]}/envs/dials.py:DialsEnv",
    {"learning_rate": "log:1e-5:1e-2", "gamma": "0.5:0.99"},
    gpus_per_trial=0.25 if torch.cuda.is_available() else 0,
    steps=sys.argv[1] if sys.argv[1:] else "50k",
    rounds=4,
    out="runs/dials-search",
)
print(result.best_return, result.schedule)
