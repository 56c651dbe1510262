"""A metric's curve over the seeds of an experiment."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from samedevice.report.runs import Group
from samedevice.report.statistics import mean

Curve = tuple[np.ndarray, np.ndarray]

MOST_POINTS, FARTHEST = 200, 5
# Okabe and Ito's colours, which most colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c8c8c")
TITLES = {
    "mean_return": "Return (last 100 training episodes)",
    "eval_return": "Return in evaluations (greedy)",
    "elo": "Elo rating against earlier snapshots",
    "mean_length": "Episode length",
    "steps_per_second": "Speed (steps a second)",
}
KEY = "Lines are means over seeds, dashed where a seed is missing, in 95% bootstrap bands."


class Axis(NamedTuple):
    against: str = "steps"
    """Or "seconds"."""
    smoothing: float = 0.0
    """The width of a centred moving average, as a share of the run."""


class Line(NamedTuple):
    name: str
    hue: int
    x: np.ndarray
    y: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None = None
    """The low and the high edge, where the line is whole."""
    is_whole: np.ndarray | None = None
    """Whether every seed has a part in each point. None if it has in all."""

    @property
    def whole(self) -> Curve:
        return (
            (self.x, self.y)
            if self.is_whole is None
            else (self.x[self.is_whole], self.y[self.is_whole])
        )


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def is_in_sight(level: float, lines: Sequence[Line]) -> bool:
    """Whether a horizontal line can be drawn without flattening the curves."""
    values = np.concatenate([line.y for line in lines])
    spread = np.ptp(values) or np.inf
    return bool(values.min() - FARTHEST * spread <= level <= values.max() + FARTHEST * spread)


def line_of(group: Group, metric: str, axis: Axis) -> Line | None:
    curves = [smoothed(*run.curve(metric, axis.against), axis.smoothing) for run in group.runs]
    return over_seeds(group.name, group.index, curves)


def over_seeds(name: str, index: int, curves: Sequence[Curve]) -> Line | None:
    """The mean of the seeds that reach each point."""
    known = [_downsampled(*curve) for curve in curves if len(curve[0])]
    if not known or len(curves) == 1:
        return Line(name, index, *known[0]) if known else None
    x = np.unique(np.concatenate([steps for steps, _ in known]))
    x = x[np.unique(np.linspace(0, len(x) - 1, MOST_POINTS).round().astype(int))]
    each = np.array([np.interp(x, *curve, left=np.nan, right=np.nan) for curve in known])
    is_whole = ~np.isnan(each).any(0) & (len(known) == len(curves))
    band = mean(each[:, is_whole])[1:] if is_whole.any() else None
    return Line(name, index, x, np.nanmean(each, 0), band, None if is_whole.all() else is_whole)


def smoothed(x: np.ndarray, y: np.ndarray, share: float) -> Curve:
    """Towards either end the window narrows, so that it stays centred and shifts nothing."""
    if not share or not len(x):
        return x, y
    reach = np.minimum(share * x[-1] / 2, np.minimum(x - x[0], x[-1] - x))
    first, last = x.searchsorted(x - reach), x.searchsorted(x + reach, "right")
    sums = np.concatenate([[0], y.cumsum()])
    return x, (sums[last] - sums[first]) / (last - first)


def _downsampled(x: np.ndarray, y: np.ndarray) -> Curve:
    if len(x) <= MOST_POINTS:
        return x, y
    parts = np.array_split(np.arange(len(x)), MOST_POINTS)
    return x[[part[-1] for part in parts]], np.array([y[part].mean() for part in parts])
