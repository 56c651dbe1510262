"""A run's metrics and returns, summed over stretches of steps that lengthen as the run does."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

# A stretch has this many steps, or this share of all before it.
LEAST_STEPS, SHARE = 200, 1 / 16
FEWEST_UNTRAINED, MOST_UNSUMMED = 3, 500
RETURN = "return"
ENV_SHARE = "env_share"
"""Of an iteration's time. It is no metric, so that a seed's metrics repeat."""
READ = re.compile(
    r"(kind\d+/)?(entropy|approx_kl|explained_variance|value_loss|nonzero_rewards|largest_reward"
    r"|(constant|clipped)_inputs|first_(constant|clipped)_input|actions_at_bounds|eval_return"
    r"|env_share)"
)


class Tally(NamedTuple):
    """Of some numbers."""

    size: int = 0
    mean: float = math.nan
    variance: float = 0.0
    highest: float = -math.inf

    @classmethod
    def of(cls, values: Sequence[float]) -> "Tally":
        if not values:
            return cls()
        mean = values[0] + sum(value - values[0] for value in values) / len(values)
        squares = sum((value - mean) * (value - mean) for value in values)
        return cls(len(values), mean, squares / len(values), max(values))

    @classmethod
    def joined(cls, parts: Iterable["Tally"]) -> "Tally":
        if not (parts := [part for part in parts if part.size]):
            return cls()
        size, first = sum(part.size for part in parts), parts[0].mean
        mean = first + sum(part.size * (part.mean - first) for part in parts) / size
        squares = sum(p.size * (p.variance + (p.mean - mean) * (p.mean - mean)) for p in parts)
        return cls(size, mean, squares / size, max(part.highest for part in parts))


class Point(NamedTuple):
    steps: int
    """At the stretch's end."""
    tally: Tally


class Log:
    """A hundred stretches cover a million steps, so a checkpoint holds it, with or without logs."""

    def __init__(self, n_envs: int) -> None:
        self._fewest_untrained = max(n_envs, FEWEST_UNTRAINED)
        self.steps = self._began = 0
        self.is_whole = True
        """Whether it reaches back to the first iteration."""
        self.has_learned = False
        self.untrained = Tally()
        """The returns up to the first update or, if those are few, the first ones."""
        self._stretches: list[tuple[int, dict[str, Tally]]] = []
        self._open: dict[str, list[float]] = {}
        self._summed: dict[str, Tally] = {}
        """The last stretch is these two, since summing after each iteration would take longer."""

    def add(self, metrics: Mapping[str, float], returns: Sequence[float]) -> None:
        """Take in an iteration."""
        self.is_whole &= self.steps > 0 or metrics.get("iteration") == 1
        self.steps = int(metrics["steps"])
        if not self.has_learned or self.untrained.size < self._fewest_untrained:
            self.untrained = Tally.joined([self.untrained, Tally.of(returns)])
            self.has_learned |= any(name.endswith("loss") for name in metrics)
        self._open.setdefault(RETURN, []).extend(returns)
        for name in _read_among(tuple(metrics)):
            self._open.setdefault(name, []).append(metrics[name])
        if self.steps - self._began >= max(LEAST_STEPS, SHARE * self._began):
            self._stretches.append(self._latest())
            self._open, self._summed, self._began = {}, {}, self.steps
        elif max(map(len, self._open.values())) > MOST_UNSUMMED:
            self._open, self._summed = {}, self._latest()[1]

    def _latest(self) -> tuple[int, dict[str, Tally]]:
        new = {name: Tally.of(values) for name, values in self._open.items() if values}
        both = {
            k: Tally.joined([Tally._make(self._summed[k]), new[k]])
            for k in new.keys() & self._summed
        }
        return self.steps, self._summed | new | both

    def series(self) -> dict[str, list[Point]]:
        """By metric, the stretches that have it."""
        found: dict[str, list[Point]] = {}
        for steps, tallies in (*self._stretches, self._latest()):
            for name, tally in tallies.items():
                found.setdefault(name, []).append(Point(steps, Tally._make(tally)))
        return found

    def state(self) -> dict[str, Any]:
        return vars(self)

    def restore(self, state: dict[str, Any] | None) -> None:
        """Earlier releases stored none."""
        vars(self).update({name: state[name] for name in vars(self)} if state else {})
        self.untrained = Tally._make(self.untrained)


@lru_cache(maxsize=64)
def _read_among(names: tuple[str, ...]) -> list[str]:
    return [*filter(READ.fullmatch, names)]
