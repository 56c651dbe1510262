"""Results over seeds, as Agarwal et al. (2021) define them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE, RESAMPLES = 0.95, 2000


class Estimate(NamedTuple):
    """With its percentile bootstrap interval, which one run does not have."""

    value: Any
    low: Any = None
    high: Any = None


def _estimate(statistic: Callable[..., Any], *samples: Any) -> Estimate:
    """Each sample is resampled by itself, along its first axis, and alike in every report."""
    arrays = [np.asarray(each, float) for each in samples]
    if min(map(len, arrays)) < 2:
        return Estimate(statistic(*arrays, axis=0))
    interval = stats.bootstrap(
        arrays,
        statistic,
        n_resamples=RESAMPLES,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(statistic(*arrays, axis=0), *interval)


def mean(scores: Any) -> Estimate:
    return _estimate(np.mean, scores)


def interquartile_mean(scores: Sequence[float]) -> Estimate:
    """The mean without the lowest and the highest quarter, each rounded down."""
    return _estimate(lambda x, axis: stats.trim_mean(x, 0.25, axis), scores)


def probability_of_improvement(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """That one of our runs beats one of theirs. A tie counts half."""

    def share(x: np.ndarray, y: np.ndarray, axis: int) -> Any:
        return (1 + np.sign(x[..., :, None] - y[..., None, :]).mean((-2, -1))) / 2

    return _estimate(share, ours, theirs)
