"""The trainers that users construct, and the ways to open what they saved."""

from samedevice.trainers.builtin import PPO
from samedevice.trainers.opening import load, resume

__all__ = ["PPO", "load", "resume"]
