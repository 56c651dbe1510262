"""The parts from which to build an algorithm of your own. See docs/your-algorithm.md."""

from samedevice.algorithms.base import Algorithm
from samedevice.algorithms.learnable import Clock
from samedevice.algorithms.minibatches import Minibatches
from samedevice.algorithms.returns import generalised_advantages
from samedevice.config import Options
from samedevice.data.rollout import Batch, Sampling

__all__ = [
    "Algorithm",
    "Batch",
    "Clock",
    "Minibatches",
    "Options",
    "Sampling",
    "generalised_advantages",
]
