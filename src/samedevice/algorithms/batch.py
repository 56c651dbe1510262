"""What acting and learning exchange, apart from weights. Both are plain data."""

from dataclasses import dataclass, field

import numpy as np

from samedevice.envs.episodes import Episode
from samedevice.envs.spaces import Arrays


@dataclass(frozen=True)
class Sampling:
    """An algorithm's order for its next batch."""

    steps: int
    """Steps of each environment."""
    random: bool = False
    """Take uniformly random legal actions, as in a warm-up."""
    epsilon: float = 0.0
    """For a policy of action values, the share of actions that are random."""
    estimates: bool = False
    """Record the actor's log-probabilities and values."""

    def __post_init__(self) -> None:
        if self.random and self.estimates:
            raise ValueError("random actions have no estimates")


@dataclass
class Batch:
    """T steps of N environments as NumPy arrays, time first."""

    observations: Arrays
    """[T + 1, N, ...], with the mask. After an episode's end comes the next one's beginning."""
    starts: np.ndarray
    """[T + 1, N]: whether the observation is an episode's first."""
    actions: Arrays
    """[T, N, ...] as the policy drew them, before any clipping."""
    rewards: np.ndarray
    """[T, N], in the environment's units."""
    truncated: np.ndarray
    """[T, N]: whether the step cut short an episode that had not terminated."""
    last_observations: Arrays = field(default_factory=dict)
    """What each truncated step led to, in the order of `np.nonzero(truncated)`."""
    episodes: list[Episode] = field(default_factory=list)
    memory: np.ndarray | None = None
    """[T, N, ...]: the state with which the actor met each observation."""
    estimates: Arrays = field(default_factory=dict)
    """[T, N] "log_probs", "values" and "next_values", which are 0 after a terminal step."""

    @property
    def ended(self) -> np.ndarray:
        return self.starts[1:]

    @property
    def terminated(self) -> np.ndarray:
        return self.ended & ~self.truncated
