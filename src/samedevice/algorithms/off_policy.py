"""What off-policy algorithms share: a warm-up, replay, and gradient steps towards TD targets."""

from abc import abstractmethod
from typing import Any, TypeVar

import torch
from torch import Tensor

from samedevice.algorithms.base import Algorithm
from samedevice.algorithms.trainable import Hyperparameters
from samedevice.config import OffPolicyOptions
from samedevice.config.schedules import Clock
from samedevice.data.datasets import as_rollouts
from samedevice.data.replay import ReplaySample
from samedevice.data.ring import rollout_steps
from samedevice.data.rollout import Batch, Sampling
from samedevice.envs.spaces.actions import CONTROLS
from samedevice.placement import Request

OffPolicyOptionsT = TypeVar("OffPolicyOptionsT", bound=OffPolicyOptions)
# After `init_from`, the stored scale of rewards counts as so many. They may have changed.
STORED_REWARDS = 2000


class OffPolicyAlgorithm(Algorithm[OffPolicyOptionsT]):
    """A random warm-up, a replay buffer, and gradient steps towards TD targets."""

    iteration_steps = 200
    repeatable = False

    def prepare(self) -> None:
        super().prepare()
        self.replay = self.backend.replay()
        if self.goal_reward:
            self.goal_reward.set_parameters(self.options.parameters)
        self._since_update = 0, 0
        if self.backend.least_steps > 1:
            self.iteration_steps = max(self.iteration_steps, self.backend.least_steps * self.n_envs)

    def set_options(self, options: OffPolicyOptionsT) -> None:
        self.replay.check(options)
        self.replay.flush()
        if self.goal_reward:
            self.goal_reward.set_parameters(options.parameters)
        super().set_options(options)

    def reward_divisor(self) -> float:
        return float(self.replay.reward_scale())

    def start_from(self, gamma: float | None, reward_divisor: float | None) -> None:
        if reward_divisor:
            sizes = {"count": STORED_REWARDS, "mean": reward_divisor, "variance": 0.0}
            self.replay.reward_sizes.restore(sizes)

    def sampling(self, clock: Clock) -> Sampling:
        return Sampling(rollout_steps(self.options), random=self.warms_up(clock))

    def warms_up(self, clock: Clock) -> bool:
        """Whether actions are random. Weights that have been trained fill the buffer themselves."""
        options: Any = self.options
        if clock.steps >= options.learning_starts or options.init_from:
            return False
        return not ("bc" in (getattr(options, "imitation", None) or "") and options.bc_steps)

    def fill_replay(self, dataset: Batch) -> None:
        for batch in as_rollouts(dataset, self.n_envs, self.policy.trunk.state_shape):
            if CONTROLS in batch.actions and self.policy.head.is_bounded:
                batch.actions[CONTROLS] = batch.actions[CONTROLS].clip(-1, 1)
            self.replay.fill(batch)

    def update(self, batch: Batch, clock: Clock) -> None:
        options, replay = self.options, self.replay
        replay.add(batch)
        steps = batch.steps if options.train_freq_unit == "step" else self._after_episodes(batch)
        if steps is None or clock.steps + batch.steps <= options.learning_starts:
            return
        if batch.present is not None and replay.is_empty():
            return
        updates = batch.updates if options.train_freq_unit == "step" else 1
        count = steps if options.gradient_steps < 0 else options.gradient_steps * updates
        self.learn_from_replay(count, clock)

    def learn_from_replay(self, gradient_steps: int, clock: Clock) -> None:
        options, replay = self.options, self.replay
        for _ in range(gradient_steps):
            sample = replay.sample(options, self.rng, clock.progress)
            (errors,) = self.gradient_steps([sample], self.hyperparameters(clock))
            self.after_gradient_step()
            if options.prioritized_replay:
                replay.update_priorities(sample, errors, options.prioritized_replay_alpha)

    def _after_episodes(self, batch: Batch) -> int | None:
        """The steps since the last update, once `train_freq` episodes have ended in them."""
        steps, episodes = self._since_update
        steps, episodes = steps + batch.steps, episodes + int(batch.unpadded(batch.ended).sum())
        is_due = episodes >= self.options.train_freq
        self._since_update = (0, 0) if is_due else (steps, episodes)
        if not is_due:
            return None
        self.replay.flush()
        return steps

    def request(self, sample: ReplaySample) -> Request:
        return self.replay.request(sample, self.options)

    @abstractmethod
    def td_targets(self, batch: dict[str, Any], hyper: Hyperparameters) -> Tensor:
        """Return the [B] targets, which `loss` finds as "targets". No gradient is taken."""

    @torch.no_grad()
    def add_targets(self, batch: dict[str, Any], hyper: Hyperparameters) -> None:
        if self.goal_reward:
            self.replay.relabel(*batch.values())
        for transform in self.transforms:
            batch["rewards"] = transform.revise_rewards(batch, hyper)
        batch["targets"] = self.td_targets(batch, hyper)

    def after_gradient_step(self) -> None:
        """The place for what cannot be captured, such as counting."""

    def end_iteration(self, batches: list[Batch]) -> dict[str, float]:
        if batches:
            self.replay.end_iteration(batches)
        return super().end_iteration(batches)

    def state(self) -> dict[str, Any]:
        own = {"replay": self.replay.state(), "reward_sizes": self.replay.reward_sizes.state()}
        return super().state() | own | {"since_update": self._since_update}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.replay.restore(state["replay"])
        self.replay.reward_sizes.restore(state["reward_sizes"])
        steps, episodes = map(int, state["since_update"])
        self._since_update = steps, episodes
