"""What kernels work on. Every array is contiguous, so that each kernel is compiled only once."""

from typing import NamedTuple

from numpy import float32, ndarray

Sample = tuple[ndarray, ...]
"""A minibatch from replay, [B] each: rows, next rows, rewards, discounts and weights."""


class Net(NamedTuple):
    """An MLP, and the memory in which it runs. Kernels allocate nothing."""

    weights: ndarray
    """One buffer, in which each layer's [outputs, inputs] matrix is followed by its bias."""
    gradients: ndarray
    stages: ndarray
    """For each layer and then the outputs: its start in the buffer, its width, and those before."""
    depth: int
    """0 for a network that is absent."""
    is_tanh: bool
    rows: int
    """How many there is memory for."""
    scratch: ndarray
    """For each stage, [rows, width] of activations and of gradients. Then room for a transpose."""


class Normalisation(NamedTuple):
    shift: ndarray
    scale: ndarray
    clip: float32
    categories: ndarray
    """Discrete observation k has the one-hot columns categories[k] to categories[k + 1]."""


class Model(NamedTuple):
    """A policy with the default encoder, no images and no memory."""

    normalisation: Normalisation
    actor: Net
    critic: Net
    """Where the policy has none, still a place for the whole observation, as stage 0."""
    actor_columns: ndarray
    """With critic-only keys, which of the critic's inputs are the actor's. Otherwise empty."""
    log_std: int
    """Where a "gaussian" head's deviations begin in the buffer. -1 for any other head."""
    branches: ndarray
    """Branch k is outputs branches[k] to branches[k + 1]. The continuous part follows."""


class Columns(NamedTuple):
    """Observations and actions, as [rows, width]. What the spaces lack is empty."""

    real: ndarray
    discrete: ndarray
    mask: ndarray
    choices: ndarray
    controls: ndarray


class LossSettings(NamedTuple):
    """PPO's hyperparameters."""

    clip: float
    value_clip: float
    """Infinite where values are not clipped."""
    vf_coef: float
    ent_coef: float
    kl_coef: float
