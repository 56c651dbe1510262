"""Deep Q-learning (Mnih et al., 2015): double, dueling, n-step, and with branching actions."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, repeat

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from samedevice.algorithms.draws import Draw
from samedevice.algorithms.learnable import Clock
from samedevice.algorithms.off_policy import Follower, OffPolicyAlgorithm, frozen_copy
from samedevice.config import DQNOptions
from samedevice.data.rollout import Batch, Sampling
from samedevice.envs.actions import CHOICES, ActionCodec
from samedevice.envs.masks import MASK
from samedevice.errors import EnvError
from samedevice.nn.network import Policy
from samedevice.nn.normaliser import Tensors
from samedevice.nn.plain import kernels, plain_view

# What exploration_fraction is a part of when the run has no stated length.
ASSUMED_STEPS = 100_000
LEAST_ITERATIONS_HELD = 10
# The operator itself: the checks in `F.smooth_l1_loss` take longer than it does.
mean_huber_loss = torch.ops.aten.smooth_l1_loss.default


def action_values(network: Policy, inputs: Tensors, choices: Tensor | None = None) -> Tensor:
    """Q(s, a) [B] for `choices` [B, branches], or for the best legal action if there are none.

    Q is a sum over the branches, so the best joint action is the best choice on each. With a
    critic, Q(s, a) = V(s) + Σ_k (A_k(s, a_k) − mean A(s, ·)).
    """
    features, head = network.trunk.forward(inputs), network.head
    scores = network.actor.forward(features.policy)
    if choices is None:
        values = head.best_score(scores, inputs.get(MASK))
    else:
        values = head.chosen(scores, choices)
    if network.spec.critic_widths is None:
        return values
    centre = scores.mean(1) * head.grid[0]
    return values - centre + network.critic.forward(features.value).squeeze(1)


class DQNAlgorithm(OffPolicyAlgorithm[DQNOptions]):
    name = "dqn"
    options_type = DQNOptions
    head = "values"
    _learned_until: int | None = None
    _kernel: Callable[..., float]
    _errors = np.empty(0, np.float32)

    def __init__(
        self, policy: Policy, options: DQNOptions, n_envs: int, rng: np.random.Generator
    ) -> None:
        super().__init__(policy, options, n_envs, rng)
        self.target = self.networks["target"] = frozen_copy(policy)

    @classmethod
    def has_critic(cls, options: DQNOptions) -> bool:
        return options.dueling

    @classmethod
    def check_actions(cls, actions: ActionCodec) -> None:
        if actions.real_width:
            raise EnvError(
                f"DQN compares the values of a finite set of actions, and {actions.space} has "
                "continuous ones. Use SAC or PPO."
            )

    def prepare(self) -> None:
        super().prepare()
        self._models = self.use_kernels(), plain_view(self.target)
        self._follower = Follower(self.policy, self.target)

    def sampling(self, clock: Clock) -> Sampling:
        options = self.options
        span = options.exploration_fraction * (clock.total or ASSUMED_STEPS)
        left = max(1 - clock.steps / span, 0.0) if span else 0.0
        epsilon = (
            left * options.exploration_initial_eps + (1 - left) * options.exploration_final_eps
        )
        self.log(exploration_rate=epsilon)
        return Sampling(options.train_freq, random=self.is_warming_up(clock), epsilon=epsilon)

    def interleaved(self, clock: Clock) -> tuple[Sampling, Iterator[bool]] | None:
        """Packing and storing a few steps costs as much as learning from them. So an iteration is
        stored in one piece, once it is too small a part of the buffer for the wait to matter.
        """
        options, period = self.options, self.options.train_freq * self.n_envs
        rounds = -(-self.iteration_steps // period)
        held = min(clock.steps, self.replay.size)
        if rounds < 2 or held < LEAST_ITERATIONS_HELD * rounds * period:
            return None
        if self.is_warming_up(clock) or options.prioritized_replay:
            return None
        order = replace(self.sampling(clock), steps=rounds * options.train_freq)
        return order, self._rounds(rounds, period, clock)

    def _rounds(self, rounds: int, period: int, clock: Clock) -> Iterator[bool]:
        count = self.gradient_steps_for(period)
        draws = self.draws(rounds * count, clock)
        for steps in range(clock.steps, clock.steps + rounds * period, period):
            yield from repeat(False, self.options.train_freq - 1)
            now = Clock(steps, clock.total)
            self._refresh_target(steps, period)
            for draw in islice(draws, count):
                self.learn(draw, now)
            self._learned_until = steps + period
            yield True

    def update(self, batch: Batch, clock: Clock) -> None:
        if self._learned_until == clock.steps + batch.steps:
            self._learned_until = None
            self.replay.add(batch)
        else:
            self._refresh_target(clock.steps, batch.steps)
            super().update(batch, clock)

    def _refresh_target(self, steps: int, further: int) -> None:
        interval = self.options.target_update_interval
        if (steps + further) // interval > steps // interval:
            self._follower.follow(self.options.tau)

    def learn(self, draw: Draw, clock: Clock) -> Tensor | np.ndarray:
        if not self.kernel_obstacle:
            return self._learn_fused(draw, clock)
        policy, steps = self.policy, self.transitions(draw, {})
        with torch.no_grad():
            after, best = policy.normaliser.forward(steps.next), None
            if self.options.double:
                scores = policy.actor.forward(policy.trunk.forward(after).policy)
                best = policy.head.choose(scores, after.get(MASK), {})[CHOICES]
            targets = steps.rewards.addcmul(
                steps.discounts, action_values(self.target, after, best)
            )

        with policy.learning(repeatable=False):
            values = action_values(policy, policy.normaliser.forward(steps.now), steps.now[CHOICES])
            if steps.weights is None:
                loss = mean_huber_loss(values, targets)
            else:
                loss = steps.mean(F.smooth_l1_loss(values, targets, reduction="none"))
            self.descend(loss, clock)
        self.log(value_loss=loss)
        return values.detach() - targets

    def _learn_fused(self, draw: Draw, clock: Clock) -> np.ndarray:
        drawn, double = self.for_kernels(draw), self.options.double
        if len(self._errors) != len(draw.steps):
            self._errors = np.empty(len(draw.steps), np.float32)
            models = (model.with_room(len(draw.steps)) for model in filter(None, self._models))
            given = *models, self.replay.for_kernels, self._errors
            kernel = kernels("compiling").direct(
                kernels("dqn").backpropagate, *given, drawn, double
            )
            self._kernel = partial(kernel, *given)
        loss = self._kernel(drawn, double)
        self.apply_gradients(clock, fused=True)
        self.log_samples(value_loss=loss)
        return self._errors
