"""The trainers that users construct, and the ways to open what they saved."""

from samedevice.trainers.builtin import DQN, PPO, SAC
from samedevice.trainers.opening import load, resume

__all__ = ["DQN", "PPO", "SAC", "load", "resume"]
