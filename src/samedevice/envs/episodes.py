"""What is recorded of an episode."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any


@dataclass(frozen=True)
class Episode:
    """A finished episode. The return is in the environment's own units."""

    total_reward: float
    length: int
    info: dict[str, float]
    """The last value of each number in `info`. Nested keys are joined by "/"."""
    info_mean: dict[str, float]
    """The mean of each number in `info` over the steps that had it."""


def mean_info(infos: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Average each name over the episodes that have it."""
    names = dict.fromkeys(name for info in infos for name in info)
    return {name: fmean(info[name] for info in infos if name in info) for name in names}


def team_info(infos: Sequence[Any]) -> dict[str, float]:
    """Average each number over the agents whose info has it."""
    return mean_info([dict(_numbers(info, "")) for info in infos if isinstance(info, Mapping)])


class Tally:
    """The running totals of an episode in progress."""

    def __init__(self) -> None:
        self.total_reward = 0.0
        self.length = 0
        self._info: dict[str, tuple[float, float, int]] = {}

    def add(self, reward: float, info: Any) -> None:
        self.total_reward += reward
        self.length += 1
        if info:
            for key, value in _numbers(info, ""):
                _, total, count = self._info.get(key, (0.0, 0.0, 0))
                self._info[key] = value, total + value, count + 1

    def episode(self) -> Episode:
        last = {key: value for key, (value, _, _) in self._info.items()}
        mean = {key: total / count for key, (_, total, count) in self._info.items()}
        return Episode(self.total_reward, self.length, last, mean)


def _numbers(info: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in info.items():
        if getattr(value, "shape", None) in ((), (1,)):  # NumPy's and torch's scalars
            value = value.item()
        if isinstance(value, int | float):
            if abs(value) < 1e300:
                yield f"{prefix}{key}", float(value)
        elif isinstance(value, dict):
            yield from _numbers(value, f"{prefix}{key}/")
