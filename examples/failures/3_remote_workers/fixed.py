"""python fixed.py [STEPS]"""

import sys

import torch

import samedevice as sd

device = "cuda" if torch.cuda.is_available() else "cpu"
with sd.PPO("CartPole-v1", runners=2, memory="gru", device=device) as trainer:
    print(sd.evaluate(trainer.learn(sys.argv[1] if sys.argv[1:] else "50k").agent))
