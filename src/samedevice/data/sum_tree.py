"""Drawing rows in proportion to their priorities."""

import numpy as np

# A wide tree is shallow, and each level costs a few NumPy calls whatever its width.
FAN_OUT = 32


class SumTree:
    """For prioritized replay. Sums are recomputed from children, so depend on the leaves alone."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []
        while not self._levels or size > 1:
            size = -(-size // FAN_OUT)
            self._levels.append(np.zeros((size, FAN_OUT)))
        self.leaves = self._levels[0].reshape(-1)

    def set(self, rows: np.ndarray, priorities: np.ndarray | float) -> None:
        self.leaves[rows] = priorities
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            rows = np.unique(rows // FAN_OUT)
            parents.reshape(-1)[rows] = children[rows].sum(axis=1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Each level is a draw of its own, so rounding can never lead to an empty leaf."""
        rows = np.zeros(count, np.int64)
        for level in reversed(self._levels):
            cumulative = level[rows].cumsum(axis=1)
            point = (1 - rng.random((count, 1))) * cumulative[:, -1:]
            rows = rows * FAN_OUT + (cumulative < point).sum(axis=1)
        return rows
