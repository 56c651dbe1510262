"""Finished episodes, and the numbers in their info."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

LARGEST_INFO = 1e300  # so that a sum over an episode stays finite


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


def info_numbers(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yield the name and value of each finite number in `info`, at any depth."""
    for key, value in info.items():
        if getattr(value, "shape", None) in ((), (1,)):  # NumPy's and torch's scalars
            value = value.item()
        if isinstance(value, int | float):
            if abs(value) < LARGEST_INFO:
                yield f"{prefix}{key}", float(value)
        elif isinstance(value, dict):
            yield from info_numbers(value, f"{prefix}{key}/")
