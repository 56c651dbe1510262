"""An observation buffer in which any selection of rows is written or read at once."""

from typing import Any

import numpy as np

from samedevice.envs.masks import MASK, branches_are_open
from samedevice.envs.observations import ObservationBuffer
from samedevice.envs.spaces import Arrays


class BatchBuffer(ObservationBuffer):
    def observe_rows(
        self, rows: np.ndarray, observations: Any, masks: np.ndarray | None, *, first: bool
    ) -> None:
        """Write K rows from a batch of K. A ContractError from here names no row."""
        arrays = self._codec.allocate(len(rows))
        self._codec.write(observations, arrays, slice(None))
        for name, array in (arrays if masks is None else arrays | {MASK: masks}).items():
            self._latest[name][rows] = array
        self._frames.push(rows, first=first)

    def final_observations(self, rows: np.ndarray) -> list[Arrays]:
        """`final_observation` for each of these rows."""
        finals = {name: array[rows] for name, array in self.view.observations.items()}
        if self._masked:
            is_open = branches_are_open(finals[MASK], self._actions)
            finals[MASK] |= np.repeat(~is_open, self._actions.branches, axis=1)
        return [dict(zip(finals, row, strict=True)) for row in zip(*finals.values(), strict=True)]
