"""Exploration noise that outlasts a step: gSDE's matrices, and an Ornstein-Uhlenbeck process."""

from typing import Any

import numpy as np

from samedevice.data.rollout import Sampling
from samedevice.envs.actions import NORMAL
from samedevice.nn.policy import SDE_NOISE, Policy


class CorrelatedNoise:
    """The noise of N agents, which is the policy's input `name`."""

    def __init__(self, name: str, rows: int, width: int) -> None:
        self.name, self.values = name, np.zeros((rows, width), np.float32)
        self._ages = np.zeros(rows, np.int64)
        """For how many steps each matrix has been used."""

    @classmethod
    def of(cls, policy: Policy, rows: int) -> "CorrelatedNoise | None":
        if policy.head.has_sde:
            return cls(SDE_NOISE, rows, policy.actor.log_std.numel())
        return cls(NORMAL, rows, policy.head.reals) if policy.head.kind == "deterministic" else None

    def advance(
        self, noise: np.ndarray, starts: np.ndarray, sampling: Sampling, rng: np.random.Generator
    ) -> None:
        """Write this step's `noise`, which for a deterministic policy holds its new part."""
        if self.name == SDE_NOISE:
            is_over = starts if sampling.sde_steps is None else self._ages >= sampling.sde_steps
            if count := np.count_nonzero(is_due := is_over | (self._ages == 0)):
                self.values[is_due] = rng.standard_normal((count, noise.shape[1]), np.float32)
                self._ages[is_due] = 0
            self._ages += 1
            noise[...] = self.values
        elif sampling.noise_kept:
            noise += self.values * ~starts[:, None] * sampling.noise_kept
            self.values[...] = noise

    def state(self, num_envs: int) -> list[dict[str, Any]]:
        """An entry for each sub-environment."""
        parts = np.split(self.values, num_envs), self._ages.reshape(num_envs, -1).tolist()
        return [{"values": values, "ages": ages} for values, ages in zip(*parts, strict=True)]

    def restore(self, entries: list[dict[str, Any]]) -> None:
        self.values[...] = np.concatenate([entry["values"] for entry in entries])
        self._ages[...] = np.concatenate([entry["ages"] for entry in entries])
