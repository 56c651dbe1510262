"""Frame stacking, shared by training and by the agent so that both see the same."""

import numpy as np

from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays


class FrameStack:
    """The latest `depth` observations of each row, oldest first, on a new second axis.

    With a depth of 1 there is no new axis, and `arrays` are the latest observations themselves.
    A mask is never stacked.
    """

    def __init__(self, latest: Arrays, depth: int) -> None:
        self._latest = latest
        self._stacks = {
            name: np.repeat(array[:, None], depth, axis=1)
            for name, array in latest.items()
            if depth > 1 and name != MASK
        }
        self.arrays = {**latest, **self._stacks}

    def push(self, row: int, *, first: bool) -> None:
        """Take in the row's latest observation. The first of an episode fills the stack."""
        for name, stack in self._stacks.items():
            stack[row, :-1] = self._latest[name][row] if first else stack[row, 1:]
            stack[row, -1] = self._latest[name][row]
