"""Any action space as two flat arrays.

The policy makes "choices" (one index from 0 for each branch: each Discrete, and each entry of a
MultiDiscrete or MultiBinary) and "controls" (the Box entries, with bounds mapped to -1 and 1).
"""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from samedevice.envs.observations import Field
from samedevice.envs.spaces import Arrays, assemble, choices, leaves
from samedevice.errors import EnvError

CHOICES = "choices"
CONTROLS = "controls"

# Bounds further out than this stand for "no bound", as with float32's largest value.
WIDEST_BOUND = 1e9


class ActionCodec:
    """Turns the policy's choices into actions that the space contains."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.fields: list[Field] = []
        self.branches: list[int] = []
        starts: list[int] = []
        low: list[float] = []
        high: list[float] = []
        for path, leaf in leaves(space, "action"):
            if isinstance(leaf, spaces.Box):
                columns = slice(len(low), len(low) + math.prod(leaf.shape))
                self.fields.append(Field(path, leaf, CONTROLS, columns))
                low += leaf.low.ravel().tolist()
                high += leaf.high.ravel().tolist()
            else:
                first, counts = choices(leaf)
                columns = slice(len(starts), len(starts) + len(first))
                self.fields.append(Field(path, leaf, CHOICES, columns))
                starts += first.tolist()
                self.branches += counts.tolist()
        if not self.branches and not low:
            raise EnvError(f"the action space {space} holds nothing to choose.")

        self.real_width = len(low)
        self.mask_width = sum(self.branches)
        self.offsets = np.cumsum([0, *self.branches])[:-1]
        self.starts = np.array(starts, np.int64)
        self.low, self.high = np.array(low, np.float64), np.array(high, np.float64)
        self.bounded = (np.abs(self.low) < WIDEST_BOUND) & (np.abs(self.high) < WIDEST_BOUND)
        lower, upper = np.where(self.bounded, self.low, -1), np.where(self.bounded, self.high, 1)
        self.centre, self.radius = (upper + lower) / 2, (upper - lower) / 2

    def decode(self, actions: Arrays) -> list[Any]:
        """Return one action for each row, clipped to the space and sharing no memory with it."""
        columns = {field.path: self._decode(field, actions[field.array]) for field in self.fields}
        if () in columns:
            return columns[()]
        rows = zip(*columns.values(), strict=True)
        return [assemble(self.space, dict(zip(columns, row, strict=True))) for row in rows]

    def _decode(self, field: Field, chosen: np.ndarray) -> list[Any]:
        at, space = field.columns, field.space
        if isinstance(space, spaces.Discrete):
            return (chosen[:, at.start] + space.start).tolist()
        if field.array == CHOICES:
            values = chosen[:, at] + self.starts[at]
        else:
            values = chosen[:, at] * self.radius[at] + self.centre[at]
            values = np.minimum(np.maximum(values, self.low[at]), self.high[at])
            if np.dtype(space.dtype).kind != "f":
                values = values.round()
        values = values.astype(space.dtype).reshape(len(chosen), *space.shape)
        return [values[row, ...] for row in range(len(values))]

    def allows(self, mask: np.ndarray, chosen: np.ndarray) -> bool:
        """Whether one row's mask allows its choice on every branch."""
        return bool(mask[chosen + self.offsets].all())

    def sample(self, rows: int, mask: np.ndarray | None, rng: np.random.Generator) -> Arrays:
        """Draw legal actions uniformly."""
        actions = {}
        if self.branches:
            scores = rng.random((rows, self.mask_width)) + (0 if mask is None else mask)
            by_branch = np.split(scores, self.offsets[1:], axis=1)
            actions[CHOICES] = np.stack([branch.argmax(axis=1) for branch in by_branch], axis=1)
        if self.real_width:
            actions[CONTROLS] = rng.uniform(-1, 1, (rows, self.real_width)).astype(np.float32)
        return actions
