"""What kernels work on. Every array is contiguous, so that each is compiled only once."""

import math
from typing import NamedTuple, Self

import numpy as np

from samedevice.envs.actions import CHOICES, CONTROLS
from samedevice.envs.masks import MASK
from samedevice.envs.observations import DISCRETE, REAL
from samedevice.envs.spaces import Arrays

ACTIVATIONS = ("relu", "tanh")
LOG_SQRT_TAU = 0.5 * math.log(math.tau)
LOG_STD_RANGE = (-10.0, 2.0)
NO_REALS = np.empty((0, 0), np.float32)
_ABSENT: Arrays = {
    REAL: NO_REALS,
    DISCRETE: np.empty((0, 0), np.int64),
    MASK: np.empty((0, 0), bool),
    CHOICES: np.empty((0, 0), np.int64),
    CONTROLS: NO_REALS,
}


# A minibatch from replay: the rows now and next, the rewards, the discounts and the weights.
Drawn = tuple[np.ndarray, ...]


class Net(NamedTuple):
    """An MLP, and the room in which it runs. Kernels allocate nothing."""

    weights: np.ndarray
    """One buffer, in which each layer's [inputs, outputs] matrix is followed by its bias."""
    gradients: np.ndarray
    stages: np.ndarray
    """For each layer and then the outputs: its start in the buffer, its width, and those before."""
    depth: int
    """0 for a network that is absent."""
    is_tanh: bool
    rows: int = 0
    """How many there is room for."""
    values: np.ndarray = NO_REALS.ravel()
    """A [rows, width] matrix for each stage, end to end, and likewise the loss's slopes in them."""
    slopes: np.ndarray = NO_REALS.ravel()

    def with_room(self, rows: int) -> Self:
        size = rows * int(self.stages[:, 1].sum())
        return self._replace(rows=rows, values=_aligned(size), slopes=_aligned(size))


def _aligned(size: int) -> np.ndarray:
    """A vector that straddles two cache lines takes twice as long to load."""
    spare = np.empty(size + 16, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][:size]


class Reader(NamedTuple):
    """How observations become a network's inputs."""

    shift: np.ndarray
    scale: np.ndarray
    clip: np.float32
    categories: np.ndarray
    """Discrete observation k has the one-hot columns categories[k] to categories[k + 1]."""


class Model(NamedTuple):
    """A policy with the default encoder, no images and no memory."""

    reader: Reader
    actor: Net
    critic: Net
    log_std: int
    """Where a "gaussian" head's deviations begin in the buffer. -1 for any other head."""
    branches: np.ndarray
    """Branch k is outputs branches[k] to branches[k + 1]. The continuous part follows."""

    def with_room(self, rows: int) -> Self:
        return self._replace(actor=self.actor.with_room(rows), critic=self.critic.with_room(rows))


class Steps(NamedTuple):
    """Rows of observations and actions. What the spaces lack has no columns."""

    real: np.ndarray
    discrete: np.ndarray
    mask: np.ndarray
    choices: np.ndarray
    controls: np.ndarray

    @classmethod
    def of(cls, arrays: Arrays, axes: int = 1) -> Self:
        """View arrays whose first `axes` axes count the rows."""
        return cls(
            *[as_rows(arrays[k], axes) if k in arrays else none for k, none in _ABSENT.items()]
        )


def as_rows(array: np.ndarray, axes: int) -> np.ndarray:
    return array.reshape(len(array) * (array.shape[1] if axes == 2 else 1), -1)


class LossSettings(NamedTuple):
    """PPO's options as they stand at one moment of the run."""

    clip: float
    value_clip: float
    """Infinite where values are not clipped."""
    vf_coef: float
    ent_coef: float
    kl_coef: float
