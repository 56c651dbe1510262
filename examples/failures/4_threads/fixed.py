"""python fixed.py [STEPS]"""

import sys
from pathlib import Path

import torch

import samedevice as sd

ENVS = Path(__file__).parents[2] / "envs"
steps = sys.argv[1] if sys.argv[1:] else "50k"
options = {"threaded": True, "memory": "lstm"}
options["device"] = "cuda" if torch.cuda.is_available() else "cpu"

team = sd.POCA(f"{ENVS}/sacrifice.py:SacrificeEnv", **options).learn(steps).agent
teacher = sd.PPO(f"{ENVS}/recall.py:RecallEnv", **options).learn(steps).agent
sd.record(teacher, "demos/recall")
pupil = sd.PPO(f"{ENVS}/recall.py:RecallEnv", demos="demos/recall", imitation="gail", **options)
print(sd.evaluate(team), sd.evaluate(pupil.learn(steps).agent), sep="\n")
