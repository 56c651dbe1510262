"""Tune's schedulers, set up for a space, and the configs that trials begin with."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, PopulationBasedTraining
from ray.tune.schedulers.pb2 import PB2
from ray.tune.search.basic_variant import BasicVariantGenerator

from samedevice.config.search import Dimension, SearchOptions
from samedevice.tuning.trial import SCORE

Config = dict[str, Any]

# PBT (Jaderberg et al., 2017): the chance of resampling, else the fraction of a range to move.
RESAMPLING, STRIDE = 0.25, 0.15
NO_SCORE = -1e30


def first_configs(space: Sequence[Dimension], count: int, rng: np.random.Generator) -> list[Config]:
    """A Latin hypercube, so that even a few trials span each range."""
    columns = [(rng.permutation(count) + rng.random(count)) / count for _ in space]
    return [
        {each.key: _at(each, fraction) for each, fraction in zip(space, row, strict=True)}
        for row in zip(*columns, strict=True)
    ]


def perturbed(config: Config, space: Sequence[Dimension], rng: np.random.Generator) -> Config:
    """Tune's own PBT multiplies, which suits no logarithm and leaves the range."""
    config = dict(config)
    for each in space:
        if rng.random() < RESAMPLING:
            config[each.key] = _at(each, rng.random())
        elif not each.choices:
            fraction = (config[each.key] - each.low) / (each.high - each.low)
            config[each.key] = _at(each, fraction + rng.choice([-STRIDE, STRIDE]))
    return config


def _at(dimension: Dimension, fraction: float) -> Any:
    if dimension.choices:
        choice = dimension.choices[int(fraction * len(dimension.choices))]
        # Tune would take a list or a dict apart.
        return json.dumps(choice) if isinstance(choice, list | tuple | dict) else choice
    return _within(dimension, dimension.low + fraction * (dimension.high - dimension.low))


def _within(dimension: Dimension, value: float) -> float:
    return float(min(max(value, dimension.low), dimension.high))


def scheduler_for(
    search: SearchOptions,
    space: Sequence[Dimension],
    tried: Callable[[], list[Config]],
    rng: np.random.Generator,
) -> Any:
    def explore(config: Config) -> Config:
        if search.scheduler == "pb2":  # whose float32 proposals can round out of the range
            config = config | {each.key: _within(each, config[each.key]) for each in space}
            # With too few results for its model, PB2 would make an exact copy of the donor.
            if not any(all(old[d.key] == config[d.key] for d in space) for old in tried()):
                return config
        return perturbed(config, space, rng)

    common: Config = {"metric": SCORE, "mode": "max"}
    if search.scheduler == "none":
        return FIFOScheduler()
    if search.scheduler == "asha":
        grace = max(search.rounds // 5, 1)
        return _ASHA("round", **common, max_t=search.rounds, grace_period=grace, reduction_factor=2)
    # Synchronous, so that trials are compared at equal experience however fast each one runs.
    population: Config = {
        "time_attr": "training_iteration",
        "perturbation_interval": 1,
        "synch": True,
    }
    population |= common | {"custom_explore_fn": explore, "log_config": False}
    if search.scheduler == "pbt":
        return _PBT(**population)
    return _PB2(hyperparam_bounds={each.key: [each.low, each.high] for each in space}, **population)


class _RankingFailuresLast:
    """A trial with no score would never be replaced."""

    def on_trial_result(self, tune_controller: Any, trial: Any, result: Config) -> Any:
        if math.isnan(result[SCORE]):
            result = result | {SCORE: NO_SCORE * (2 if result["diverged"] else 1)}
        return super().on_trial_result(tune_controller, trial, result)  # type: ignore[misc]


class _KeepingActors:
    """Trials pause to wait for each other. Tune would end all of their actors but one, and run
    them in turn on that. It has no public setting for how many it keeps.
    """

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        super().on_trial_add(tune_controller, trial)  # type: ignore[misc]
        if cache := getattr(tune_controller, "_actor_cache", None):
            cache.increase_max(trial.placement_group_factory)


class GivenTrials(BasicVariantGenerator):
    """Is unfinished while a trial lives, since Tune keeps no actors for a finished search."""

    def __init__(self, configs: list[Config]) -> None:
        super().__init__(points_to_evaluate=configs)
        self._unfinished = len(configs)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        super().on_trial_complete(trial_id, result, error)
        self._unfinished = 0 if error else self._unfinished - 1  # an error ends them all

    def is_finished(self) -> bool:
        return self._unfinished <= 0


class _ASHA(_RankingFailuresLast, ASHAScheduler):
    pass


class _PBT(_KeepingActors, _RankingFailuresLast, PopulationBasedTraining):
    pass


class _PB2(_KeepingActors, _RankingFailuresLast, PB2):
    def _get_new_config(self, trial: Any, trial_to_clone: Any) -> Any:
        """Keep the placeholder scores from the model, which skips what is NaN."""
        self.data["Reward"] = self.data["Reward"].where(self.data["Reward"] > NO_SCORE)
        return super()._get_new_config(trial, trial_to_clone)
