"""A minibatch from replay, before and after it is fetched."""

from functools import cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from samedevice.envs.spaces import Arrays
from samedevice.policy.normaliser import Tensors


class Draw(NamedTuple):
    """A minibatch that has been chosen on the host, and not yet fetched."""

    rows: np.ndarray
    """One for each step, or with memory one for each sequence."""
    now: Arrays
    """The rows to take from each column, and likewise `next`."""
    next: Arrays
    now_plan: Arrays
    next_plan: Arrays
    targets: Arrays
    """The rewards, discounts and weights of `Transitions`."""
    steps: np.ndarray
    """The row of each step, and in `lengths` how many rewards are summed from there."""
    lengths: np.ndarray
    next_rows: np.ndarray
    own: slice
    """Which of all the learners' steps these are. `rows` and `all_weights` cover all of them."""
    all_weights: np.ndarray | None

    def for_kernels(self) -> tuple[tuple[np.ndarray, ...], tuple[np.ndarray, ...]]:
        """The rows now and next; and the rewards, discounts and weights."""
        targets = self.targets
        weights = targets["weights"] if "weights" in targets else _ones(len(self.steps))
        return (self.steps, self.next_rows), (targets["rewards"], targets["discounts"], weights)


@cache
def _ones(count: int) -> np.ndarray:
    return np.ones(count, np.float32)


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
