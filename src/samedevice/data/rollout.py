"""What acting and learning exchange, apart from weights. All of it is plain data."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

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
    """Record the actor's log-probabilities, and its values if it has a critic."""

    def __post_init__(self) -> None:
        if self.random and self.estimates:
            raise ValueError("random actions have no estimates")


@dataclass
class Batch:
    """T steps of N agents that share a policy, as NumPy arrays, time first."""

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
    memory: np.ndarray | None = None
    """[T, N, ...]: the state with which the actor met each observation."""
    estimates: Arrays = field(default_factory=dict)
    """[T, N] "log_probs", "values" and "next_values", which are 0 after a terminal step."""
    present: np.ndarray | None = None
    """[T + 1, N]: false at a gap, where no agent acts. A gap is an episode of its own, worth 0."""
    later_memory: np.ndarray | None = None
    """For a central critic: the states for the N newest observations, then for the last ones."""
    steps: int = 0
    """Steps of the environments. One step of a team counts once."""

    @property
    def ended(self) -> np.ndarray:
        return self.starts[1:]

    @property
    def terminated(self) -> np.ndarray:
        return self.ended & ~self.truncated

    def without_gaps(self, array: np.ndarray) -> np.ndarray:
        """Return the entries of a [T, N, ...] array that belong to an agent's step, in a row."""
        return (
            array.reshape(-1, *array.shape[2:])
            if self.present is None
            else array[self.present[:-1]]
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Put batches of one length side by side."""

        def beside(name: str) -> Any:
            return _concatenated([getattr(part, name) for part in parts], axis=1)

        names = "observations", "starts", "actions", "rewards", "truncated"
        whole = cls(*map(beside, names))
        whole.steps = sum(part.steps for part in parts)
        whole.memory, whole.estimates, whole.present = map(
            beside, ("memory", "estimates", "present")
        )
        order = np.concatenate([part.truncated.nonzero()[0] for part in parts]).argsort(
            kind="stable"
        )
        if lasts := [part.last_observations for part in parts if part.last_observations]:
            whole.last_observations = {k: a[order] for k, a in _concatenated(lasts, axis=0).items()}
        if parts[0].later_memory is not None:
            halves = [np.split(each.later_memory, [each.rewards.shape[1]]) for each in parts]  # type: ignore[arg-type]
            newest, last = map(np.concatenate, zip(*halves, strict=True))
            whole.later_memory = np.concatenate([newest, last[order]])
        return whole


@dataclass
class Rollout:
    """All that one order brought in."""

    batches: list[Batch]
    """One for each kind of agent."""
    ended: np.ndarray
    """[T, environments]: whether the step ended the environment's episode, for all its agents."""
    episodes: list[Episode]

    @property
    def steps(self) -> int:
        return self.batches[0].steps

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        by_kind = zip(*(part.batches for part in parts), strict=True)
        ended = np.concatenate([part.ended for part in parts], axis=1)
        return cls([*map(Batch.joined, by_kind)], ended, [e for p in parts for e in p.episodes])

    def state(self) -> dict[str, Any]:
        batches = [vars(batch) for batch in self.batches]
        return {"batches": batches, "ended": self.ended, "episodes": [*map(asdict, self.episodes)]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        batches = [Batch(**batch) for batch in state["batches"]]
        return cls(batches, state["ended"], [Episode(**each) for each in state["episodes"]])


def _concatenated(parts: Sequence[Any], axis: int) -> Any:
    if isinstance(parts[0], dict):
        return {name: np.concatenate([part[name] for part in parts], axis) for name in parts[0]}
    return None if parts[0] is None else np.concatenate(parts, axis)
