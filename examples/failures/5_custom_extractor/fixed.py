"""python fixed.py [STEPS]. The encoder needs no last layer: its width is inferred."""

import sys
from pathlib import Path

import torch

import samedevice as sd

EXAMPLES = Path(__file__).parents[2]
trainer = sd.DQN(
    f"{EXAMPLES}/envs/streaming.py:StreamingEnv",
    encoder=f"{EXAMPLES}/streaming_encoder.py:StreamingEncoder",
    device="cuda" if torch.cuda.is_available() else "cpu",
)
print(sd.evaluate(trainer.learn(sys.argv[1] if sys.argv[1:] else "30k").agent))
