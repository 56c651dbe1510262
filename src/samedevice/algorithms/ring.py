"""The order of steps in a replay buffer: which row follows which, and what each step earned.

A row is an observation, and the step taken from it if there was one. Each environment fills its own
ring, in which the next row is always what the step led to, so no observation is stored twice. Three
kinds of row have no step: the last observation of a truncated episode, a gap, and the newest.
"""

from typing import NamedTuple

import numpy as np

from samedevice.data.rollout import Batch

FLAGS = ("is_step", "is_first", "is_terminal")
NO_ROWS = np.empty(0, np.int64)


class Returns(NamedTuple):
    rewards: np.ndarray
    """The discounted sum over up to n steps."""
    discounts: np.ndarray
    """The weight of the estimate that follows: 0 after a terminal step."""
    lengths: np.ndarray
    """How many steps were summed."""


class Ring:
    """Row p·N + n is position p of environment n, so the rows in use are always the first."""

    def __init__(self, length: int, n_envs: int) -> None:
        self.length, self.n_envs, self.size = length, n_envs, length * n_envs
        self.rewards = np.zeros(self.size, np.float32)
        self.is_step, self.is_first, self.is_terminal = np.zeros((3, self.size), bool)
        self.newest = np.zeros(n_envs, np.int64)
        """The position of each newest row, counted without wrapping round."""
        self._envs = np.arange(n_envs)

    @property
    def rows_in_use(self) -> int:
        return min(max(self.newest.tolist()) + 1, self.length) * self.n_envs

    def add(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows [T + 1, N] of the batch's observations, and those of its last ones."""
        # An episode that was abandoned, as at a resume, keeps its newest row as its last.
        if np.count_nonzero(batch.starts[0]):
            abandoned = batch.starts[0] & ~self.is_first[self._rows(self.newest)]
            self.newest += abandoned & (self.newest > 0)
        strides = np.empty(batch.starts.shape, np.int64)
        strides[0], strides[1:] = self.newest, 1
        if is_cut := np.count_nonzero(batch.truncated):
            strides[1:] += batch.truncated
        positions = np.add.accumulate(strides)
        self.newest = positions[-1]
        rows = self._rows(positions)
        steps = rows[:-1]
        last_rows = self.ahead(steps[batch.truncated], 1) if is_cut else NO_ROWS

        self.rewards[steps] = batch.rewards
        self.is_terminal[steps] = batch.terminated
        self.is_first[rows] = batch.starts
        self.is_step[steps] = True if batch.present is None else batch.present[:-1]
        self.is_step[rows[-1]] = False
        if is_cut:
            self.is_step[last_rows] = self.is_first[last_rows] = False
        return rows, last_rows

    def _rows(self, positions: np.ndarray) -> np.ndarray:
        places = positions % self.length
        return places if self.n_envs == 1 else places * self.n_envs + self._envs

    def ahead(self, rows: np.ndarray, steps: np.ndarray | int) -> np.ndarray:
        return (rows + steps * self.n_envs) % self.size

    def room(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many rows each one's ring holds before it, and after it."""
        newest = self.newest[rows % self.n_envs]
        after = (newest - rows // self.n_envs) % self.length
        return np.minimum(newest, self.length - 1) - after, after

    def has_steps(self) -> bool:
        return bool(self.is_step[: self.rows_in_use].any())

    def ending_rate(self) -> float:
        """The share of steps that are terminal."""
        is_step = self.is_step[: self.rows_in_use]
        return float(self.is_terminal[: self.rows_in_use][is_step].mean())

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw rows that have a step, uniformly."""
        in_use = self.rows_in_use
        rows = (rng.random(count) * in_use).astype(np.int64)
        while missing := count - np.count_nonzero(has_step := self.is_step[rows]):
            rows[~has_step] = rng.random(missing) * in_use
        return rows

    def returns(self, rows: np.ndarray, n_steps: int, gamma: float) -> Returns:
        """Sum up to `n_steps` rewards from each row, stopping at an episode's or the ring's end."""
        rewards, lengths = self.rewards[rows], np.ones(len(rows), np.int64)
        is_over = self.is_terminal[rows]
        if n_steps == 1:
            return Returns(rewards, np.where(is_over, np.float32(0), np.float32(gamma)), lengths)
        goes_on = ~is_over
        for k in range(1, n_steps):
            later = self.ahead(rows, k)
            goes_on &= self.is_step[later] & ~is_over
            rewards += np.float32(gamma**k) * self.rewards[later] * goes_on
            is_over |= goes_on & self.is_terminal[later]
            lengths += goes_on
        return Returns(rewards, np.where(is_over, 0.0, gamma**lengths).astype(np.float32), lengths)
