"""The numbers that compare experiments, and a word on each seed that is missing from one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from samedevice.report.runs import Group, Run
from samedevice.report.scores import Score
from samedevice.report.statistics import (
    Estimate,
    interquartile_mean,
    mean,
    probability_of_improvement,
)

METHOD = (
    "A run's final return is a fresh, greedy evaluation of its last agent. Brackets are 95% "
    "bootstrap intervals over seeds, which are too narrow with fewer than about ten."
)


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def shown(estimate: Estimate | None) -> str:
    if estimate is None or estimate.low is None:
        return number(estimate.value) if estimate else "-"
    return "{} [{}, {}]".format(*map(number, estimate))


@dataclass
class Result:
    group: Group
    scores: list[Score]

    @cached_property
    def values(self) -> list[float]:
        return [score.value for score in self.scores if score.value is not None]

    @property
    def mean(self) -> Estimate | None:
        return mean(self.values) if self.values else None

    @property
    def interquartile_mean(self) -> Estimate | None:
        return interquartile_mean(self.values) if self.values else None

    @property
    def episodes(self) -> int:
        """The fewest behind any seed's score."""
        return min((each.episodes for each in self.scores if each.value is not None), default=0)

    def beats(self, other: "Result") -> Estimate | None:
        """None for another task, on which returns mean something else."""
        if other is self or other.group.task != self.group.task:
            return None
        has_both = self.values and other.values
        return probability_of_improvement(self.values, other.values) if has_both else None

    def notes(self) -> Iterator[str]:
        remarks = [score.remark for score in self.scores]
        return notes_on(self.group, remarks, [*map(_unfinished, self.group.runs)])


def scored(groups: Sequence[Group], score: Callable[[Run], Score]) -> list[Result]:
    return [Result(group, [*map(score, group.runs)]) for group in groups]


def curve_notes(group: Group, metric: str) -> Iterator[str]:
    lack = "finished no episode." if metric == "mean_return" else f"logged no {metric}."
    remarks = [
        "" if len(run.curve(metric)[0]) else lack if run.columns else "has no logs."
        for run in group.runs
    ]
    return notes_on(group, remarks, [*map(_unfinished, group.runs)])


def notes_on(group: Group, *columns: Sequence[str]) -> Iterator[str]:
    """Each column has a remark, or "", for each run. Seeds with the same one share a note."""
    for remarks in columns:
        for remark in filter(None, dict.fromkeys(remarks)):
            seeds = [
                run.seed for run, own in zip(group.runs, remarks, strict=True) if own == remark
            ]
            who = f"seed {seeds[0]}" if len(seeds) == 1 else f"each of seeds {', '.join(seeds)}"
            yield f"{group.name}: {who} ({len(seeds)} of {len(remarks)}) {remark}"


def _unfinished(run: Run) -> str:
    total, steps = run.manifest.options.get("steps") or 0, run.manifest.steps
    return f"stopped at step {steps:,} of {total:,}." if steps < total else ""
