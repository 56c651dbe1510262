"""A minibatch from replay, before and after it is fetched."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from samedevice.nn.normaliser import Tensors


class Draw(NamedTuple):
    """This learner's steps of a minibatch, chosen on the host and not yet fetched."""

    steps: np.ndarray
    """The row of each step."""
    next_rows: np.ndarray
    rewards: np.ndarray
    discounts: np.ndarray
    lengths: np.ndarray
    """How many rewards are summed from each step."""
    own: slice
    """Which of all the learners' steps these are. The fields below cover all of them."""
    firsts: np.ndarray | None = None
    """The row that was drawn for each sequence, which without memory is one step."""
    all_weights: np.ndarray | None = None

    @property
    def weights(self) -> np.ndarray | None:
        return None if self.all_weights is None else self.all_weights[self.own].astype(np.float32)


class Transitions(NamedTuple):
    """B steps on the device. With memory they lie in sequences, which the policy unrolls."""

    now: Tensors
    """Observations and masks, and the actions taken."""
    next: Tensors
    """Observations and masks up to `n_steps` later."""
    rewards: Tensor
    discounts: Tensor
    weights: Tensor | None
    """Of each step in a mean over all B, if they differ. Padding weighs nothing."""

    def mean(self, values: Tensor) -> Tensor:
        return (values if self.weights is None else values * self.weights).mean()
