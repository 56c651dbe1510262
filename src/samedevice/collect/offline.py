"""The collector of a run that has a dataset and no environment. It only counts steps."""

from dataclasses import replace
from typing import Any

import numpy as np

from samedevice.collect.base import Collector
from samedevice.config import Options
from samedevice.data.rollout import Batch, Rollout, Sampling
from samedevice.envs.base import EnvCall, EnvSpec, PolicyGroup
from samedevice.envs.spaces.nested import Arrays
from samedevice.nn.policy import AnyPolicy

STEPS = 10


class OfflineCollector(Collector):
    place = ""

    def __init__(self, name: str, group: PolicyGroup, first: Arrays | None) -> None:
        self.spec, self._first = EnvSpec(name, 1, (group,), is_builtin=True), first

    def first_observations(self) -> list[Arrays | None]:
        return [self._first]

    def attach(self, policy: AnyPolicy, options: Options) -> None:
        self.place = str(policy.device)

    def collect(self, sampling: Sampling) -> Rollout:
        return Rollout([replace(Batch.empty(), steps=STEPS)], np.zeros((0, 1), bool), [])

    def restart(self) -> None:
        """It has no episode."""

    def set_options(self, options: Options) -> None:
        """None is for it."""

    def state(self) -> dict[str, Any]:
        return {"copies": [{}]}

    def restore(self, state: dict[str, Any]) -> int:
        return 0

    def call(self, function: EnvCall) -> list[Any]:
        return []

    def close(self) -> None:
        """It holds nothing open."""
