"""python fixed.py [STEPS]"""

import sys
from pathlib import Path

from torch import nn

import samedevice as sd

ENV = f"{Path(__file__).parents[2]}/envs/packing.py:PackingEnv"


class Packer(nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 5, 5), nn.ReLU(), nn.Flatten())

    def forward(self, obs):
        return self.body(obs["observations"])


trainer = sd.PPO(ENV, encoder=Packer, actor_device="cpu")
print(sd.evaluate(trainer.learn(sys.argv[1] if sys.argv[1:] else "50k").agent))
