"""Searching for options with Ray Tune. Ray is imported only once the input has been checked."""

from samedevice.tuning.api import Tuning, resume_tuning, trainable, tune

__all__ = ["Tuning", "resume_tuning", "trainable", "tune"]
