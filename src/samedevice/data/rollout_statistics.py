"""What a learner follows in one policy group's rollouts: observations, outliers, episode ends.

The arithmetic is the same everywhere. What differs is when it is done, and how the host learns of
its results.
"""

from typing import Any

import numpy as np
import torch

from samedevice.config.schedules import Clock
from samedevice.data.arrays import as_type
from samedevice.data.observation_statistics import ObservationStatistics
from samedevice.data.outliers import Outliers
from samedevice.data.rollout import Batch
from samedevice.data.saturation import Saturation
from samedevice.envs.spaces.masks import MASK
from samedevice.errors import warn
from samedevice.placement import upload

# An outlying reward may be real, so it is clipped to well above the others.
REWARD_OUTLIER_CLIP = 10
REWARD, OBSERVATION, ENDED = "a reward", "an observation", "an end"
LEAST_STEPS_APART = 2048


def is_measured(began: int, steps: int) -> bool:
    """Whether to measure saturation in these steps: at first, and four times in each doubling."""
    apart = max(LEAST_STEPS_APART, 2 ** (began.bit_length() - 3))
    return not began or began // apart < (began + steps) // apart


class RolloutStatistics:
    """For NumPy arrays. An iteration's observations are taken in together, at its end."""

    def __init__(self, algorithm: Any, warned_of: set[str], device: torch.device | None) -> None:
        """`warned_of` is shared by a run's policy groups, so that each warning comes once."""
        self._algorithm, self._warned_of, spec = algorithm, warned_of, algorithm.policy.spec
        self._device = device
        raw = [*spec.buffers, *spec.raw_keys]
        self.observations = ObservationStatistics(spec.observations, raw, device)
        self.rewards = Outliers(1, REWARD_OUTLIER_CLIP, device, remembers=True)
        self._saturation = Saturation(spec, device)

    def add(self, batch: Batch, clock: Clock) -> None:
        """Called before the batch is learned from. With norm_reward, it clips outlying rewards."""
        rows = batch.rewards.reshape(-1, 1)
        clipped, found = self.rewards.clipped(rows)
        if found is not None:
            self._warn_of_first(REWARD, rows, found, clock.steps, batch.steps)
            if self._algorithm.options.norm_reward:
                batch.rewards[...] = clipped.reshape(batch.rewards.shape)

    def end_iteration(
        self, batches: list[Batch], metrics: dict[str, float], began: int, steps: int
    ) -> tuple[float, float]:
        """Set the normaliser, and return how many transitions there were and how many ended.

        The iteration `began` at that step of the run, and had so many `steps`.
        """
        if not any(each.replaces_loss for each in self._algorithm.transforms):
            # Otherwise the policy is fitted to the demonstrations' statistics.
            for rows, found in self.observe(batches):
                self._warn_of_first(OBSERVATION, rows, found, began, steps)
        has_padding = any(batch.present is not None for batch in batches)
        ended = [b.unpadded(b.ended) if has_padding else b.starts[1:] for b in batches]
        flags = np.concatenate(ended, axis=None)
        if len(flags):
            metrics |= self._measure_rollouts(batches, len(flags), is_measured(began, steps))
        return len(flags), int(np.count_nonzero(flags))

    def _measure_rollouts(self, batches: list[Batch], count: int, is_due: bool) -> dict[str, float]:
        rewards = np.concatenate([batch.rewards for batch in batches], axis=None)
        metrics = {"nonzero_rewards": np.count_nonzero(rewards) / count}
        if is_due and count > 1:
            each = [{k: b.unpadded(a) for k, a in _steps_of(b).items()} for b in batches]
            rows = {name: np.concatenate([own[name] for own in each]) for name in each[0]}
            metrics |= self._measured(rows, rewards)
        return {name: float(value) for name, value in metrics.items()}

    def _measured(self, rows: dict[str, Any], rewards: Any) -> dict[str, Any]:
        measured = self._saturation.measure(rows, self.observations.moments)
        return measured | {"largest_reward": abs(rewards).max()}

    def observe(self, batches: list[Batch]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Set the normaliser from the observations that were acted in. Return any suspects."""
        policy, seen = self._algorithm.policy, {}
        for name in batches[0].observations.keys() - {MASK} if policy.spec.norm_obs else ():
            parts = [batch.unpadded(batch.observations[name][:-1]) for batch in batches]
            seen[name] = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if not any(map(len, seen.values())):
            return []
        suspects = self.observations.add(upload(seen, self._device) if self._device else seen)
        self.observations.end_iteration(policy.normaliser)
        return suspects

    def _warn_of_first(
        self, what: str, rows: np.ndarray, found: np.ndarray, began: int, steps: int
    ) -> None:
        row, column = np.argwhere(found)[0]
        before, count = began + row * steps // len(rows), self._algorithm.options.n_envs or 1
        own, copy = divmod(before, count)
        value = f"{'of' if what == REWARD else 'with'} {rows[row, column]:.3g}"
        in_copy = f" (step {own + 1:,} of copy {copy})" * (count > 1)
        self._warn(what, f"{value} at step {before + 1:,}{in_copy}")

    def _warn(self, what: str, where: str) -> None:
        if what in self._warned_of or self._algorithm.group.rank:
            return
        self._warned_of.add(what)
        if what == OBSERVATION:
            outcome = "It counts as clipped, as will any further one unless they become frequent."
        elif self._algorithm.options.norm_reward:
            outcome = "It counts as clipped. Any further one of its size will count in full."
        else:
            outcome = "With norm_reward it would be clipped."
        warn(
            f"{what} {where} is over 1,000 times the size of all before it. Is that a fault in the "
            f"environment? {outcome}"
        )


class TensorRolloutStatistics(RolloutStatistics):
    """For tensors. Each rollout is taken in before the next overwrites it, and what the host has to
    know crosses with the metrics."""

    def add(self, batch: Batch, clock: Clock) -> None:
        self._algorithm.call_graphed(self._add, batch, self._algorithm.options.norm_reward)
        if batch.steps > 1 and is_measured(clock.steps, batch.steps):
            # Too seldom to be worth a graph.
            rows = {name: column.flatten(0, 1) for name, column in _steps_of(batch).items()}
            self._algorithm.log(**self._measured(rows, as_type(batch.rewards, np.float32)))

    def _add(self, batch: Any, clips: bool) -> None:
        clipped, found = self.rewards.clipped(batch.rewards.reshape(-1, 1))
        if clips:
            batch.rewards.copy_(clipped.view_as(batch.rewards))
        counts = None if batch.present is None else batch.present[:-1].flatten()
        ended = batch.ended.flatten()
        flags: Any = {REWARD: found, ENDED: ended if counts is None else ended & counts}
        flags["nonzero_rewards"] = batch.rewards != 0
        if self._algorithm.policy.spec.norm_obs:
            seen = {name: column[:-1].flatten(0, 1) for name, column in batch.observations.items()}
            if suspects := self.observations.add(seen, counts):
                flags[OBSERVATION] = torch.stack([each.any() for _, each in suspects])
        self._algorithm.log(**{name: each.float() for name, each in flags.items()})

    def end_iteration(
        self, batches: list[Batch], metrics: dict[str, float], began: int, steps: int
    ) -> tuple[float, float]:
        """It also takes its own entries out of the `metrics`."""
        self._algorithm.call_graphed(self._end_iteration)
        for what in REWARD, OBSERVATION:
            if metrics.pop(what, 0):
                self._warn(what, f"between steps {began:,} and {began + steps:,}")
        return steps, steps * metrics.pop(ENDED, 0)

    def _end_iteration(self) -> None:
        if (policy := self._algorithm.policy).spec.norm_obs:
            self.observations.end_iteration(policy.normaliser)


def _steps_of(batch: Batch) -> dict[str, Any]:
    """The [T, N, ...] observations that were acted in, and the actions."""
    return {name: column[:-1] for name, column in batch.observations.items()} | batch.actions
