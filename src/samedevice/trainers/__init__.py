"""The trainers that users construct, and the ways to open what they saved."""

from samedevice.trainers.builtin import DQN, POCA, PPO, SAC
from samedevice.trainers.opening import load, resume

__all__ = ["DQN", "POCA", "PPO", "SAC", "load", "resume"]
