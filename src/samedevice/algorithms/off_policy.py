"""What DQN and SAC share: a warm-up, a replay buffer and target networks."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from samedevice.algorithms.base import Algorithm
from samedevice.algorithms.draws import Draw, Transitions
from samedevice.algorithms.learnable import Clock
from samedevice.algorithms.replay import Replay
from samedevice.config import ImitationOptions, OffPolicyOptions
from samedevice.data.rollout import Batch, Sampling
from samedevice.envs.spaces import Arrays
from samedevice.nn.normaliser import Tensors
from samedevice.nn.statistics import Moments
from samedevice.placement import download

OptionsT = TypeVar("OptionsT", bound=OffPolicyOptions)
Network = TypeVar("Network", bound=nn.Module)


def frozen_copy(network: Network) -> Network:
    return copy.deepcopy(network).requires_grad_(False).eval()


@cache
def _ones(count: int) -> np.ndarray:
    return np.ones(count, np.float32)


class Follower:
    """Moves a target network towards its source."""

    def __init__(self, source: nn.Module, target: nn.Module) -> None:
        self._source, self._target = source, target
        self._weights: tuple[list[Tensor], list[Tensor]]
        self._weights = list(target.parameters()), list(source.parameters())
        self._has_buffers = any(True for _ in source.buffers())

    @torch.no_grad()
    def follow(self, tau: float) -> None:
        torch._foreach_lerp_(*self._weights, tau)
        if self._has_buffers:  # running statistics are averages already, and are copied whole
            for ours, theirs in zip(self._target.buffers(), self._source.buffers(), strict=True):
                ours.copy_(theirs)


class OffPolicyAlgorithm(Algorithm[OptionsT]):
    iteration_steps = 200
    learned_reward: Callable[[Tensors], Tensor] | None = None
    """Set by GAIL. It is asked when a step is replayed, because it changes as it learns."""

    def prepare(self) -> None:
        super().prepare()
        self.replay = Replay(self.policy, self.options, self.n_envs)
        self.replay.check(self.options)
        # Not PPO's deviation of the return: a random warm-up inflates that for good, and the
        # differences between actions then sink below the noise of the gradient steps.
        self.reward_sizes = Moments()

    def set_options(self, options: OptionsT) -> None:
        self.replay.check(options)
        super().set_options(options)

    def sampling(self, clock: Clock) -> Sampling:
        return Sampling(self.options.train_freq, random=self.is_warming_up(clock))

    def is_warming_up(self, clock: Clock) -> bool:
        return clock.steps < self.options.learning_starts

    def update(self, batch: Batch, clock: Clock) -> None:
        options = self.options
        self.replay.add(batch)
        if clock.steps + batch.steps <= options.learning_starts:
            return
        if batch.present is not None and not self.replay.ring.has_steps():
            return
        for draw in self.draws(self.gradient_steps_for(batch.steps), clock):
            errors = self.learn(draw, clock)
            if options.prioritized_replay:
                self._reprioritise(draw, errors)

    def _reprioritise(self, draw: Draw, errors: Tensor | np.ndarray) -> None:
        assert draw.all_weights is not None
        own = torch.from_numpy(errors) if isinstance(errors, np.ndarray) else errors
        whole = download({"errors": self.peers.assemble(own, draw.own, len(draw.all_weights))})
        self.replay.reprioritise(draw, whole["errors"], self.options.prioritized_replay_alpha)

    def gradient_steps_for(self, steps: int) -> int:
        return steps if self.options.gradient_steps < 0 else self.options.gradient_steps

    def draws(self, count: int, clock: Clock) -> Iterator[Draw]:
        options, sizes = self.options, self.reward_sizes
        scale = float(sizes.mean) if options.norm_reward and sizes.count else 1.0
        if self.learned_reward is not None and isinstance(options, ImitationOptions):
            scale = scale / options.env_reward if options.env_reward else math.inf
        return self.replay.draws(count, options, clock.progress, scale, self.rng, self.peers)

    def transitions(self, draw: Draw, along: Arrays) -> Transitions:
        steps = self.replay.on_device(draw, self.options, along)
        if self.learned_reward is None:
            return steps
        learned = self.replay.summed(self.learned_reward, draw, self.options)
        return steps._replace(rewards=steps.rewards + learned)

    def for_kernels(self, draw: Draw) -> tuple[np.ndarray, ...]:
        """Likewise for a kernel: the rows now and next, the rewards, discounts and weights."""
        rewards, weights = draw.rewards, draw.weights
        if self.learned_reward is not None:
            rewards = rewards + self.replay.summed(self.learned_reward, draw, self.options).numpy()
        weights = _ones(len(rewards)) if weights is None else weights
        return draw.steps, draw.next_rows, rewards, draw.discounts, weights

    @abstractmethod
    def learn(self, draw: Draw, clock: Clock) -> Tensor | np.ndarray:
        """Take a gradient step, and return each step's temporal-difference error."""

    def end_iteration(self, batches: list[Batch]) -> dict[str, float]:
        rewards = np.concatenate([batch.rewards for batch in batches])
        if rewards.any():
            self.reward_sizes.update(np.abs(rewards[rewards != 0]))
        return super().end_iteration(batches)

    def state(self) -> dict[str, Any]:
        return {
            **super().state(),
            "replay": self.replay.state(),
            "reward_sizes": self.reward_sizes.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.replay.restore(state["replay"])
        self.reward_sizes.restore(state["reward_sizes"])
