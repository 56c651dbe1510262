"""Soft actor-critic (Haarnoja et al., 2018), for continuous, discrete and mixed actions."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samedevice.algorithms.draws import Draw
from samedevice.algorithms.learnable import Clock
from samedevice.algorithms.off_policy import Follower, OffPolicyAlgorithm, frozen_copy
from samedevice.config import SACOptions
from samedevice.envs.actions import CHOICES, CONTROLS, NORMAL, ActionCodec
from samedevice.envs.masks import MASK
from samedevice.errors import EnvError
from samedevice.nn.layers import MLP
from samedevice.nn.network import Features, Policy
from samedevice.nn.normaliser import Tensors
from samedevice.nn.plain import gather, kernels, net_of

# The share of the greatest possible entropy that discrete choices aim to keep.
DISCRETE_ENTROPY_SHARE = 0.3


class TwinCritics(nn.Module):
    """Two estimates of Q. Each takes the continuous part of an action, and scores every choice."""

    def __init__(self, policy: Policy, widths: list[int]) -> None:
        super().__init__()
        head = policy.head
        shape = [policy.trunk.widths[-1] + head.reals, *widths, head.scores or 1]
        self.twins: Any = nn.ModuleList(MLP(shape, policy.spec.activation) for _ in range(2))

    def forward(
        self, features: Tensor, controls: Tensor | None, frozen: bool = False
    ) -> list[Tensor]:
        inputs = features if controls is None else torch.cat([features, controls], 1)
        return [twin(inputs, frozen=frozen) for twin in self.twins]


class SACAlgorithm(OffPolicyAlgorithm[SACOptions]):
    name = "sac"
    options_type = SACOptions
    head = "squashed"

    def __init__(
        self, policy: Policy, options: SACOptions, n_envs: int, rng: np.random.Generator
    ) -> None:
        super().__init__(policy, options, n_envs, rng)
        assert options.net_arch is not None
        self.critics = TwinCritics(policy, options.net_arch.vf)
        self.target_trunk, self.target_critics = (
            frozen_copy(policy.trunk),
            frozen_copy(self.critics),
        )
        first = options.ent_coef.removeprefix("auto_") if isinstance(options.ent_coef, str) else 1
        self.log_temperature = nn.Parameter(torch.tensor(math.log(float(first))))
        self.networks.update(
            {
                "critics": self.critics,
                "target_trunk": self.target_trunk,
                "target_critics": self.target_critics,
                "temperature": nn.ParameterList([self.log_temperature]),
            }
        )
        self._gradient_steps = 0

    @classmethod
    def has_critic(cls, options: SACOptions) -> bool:
        return False

    @classmethod
    def check_actions(cls, actions: ActionCodec) -> None:
        if not actions.bounded.all():
            raise EnvError(
                f"SAC squashes actions into their bounds, and {actions.space} has none. Give the "
                "Box finite bounds, or use PPO."
            )

    def prepare(self) -> None:
        super().prepare()
        self._model = self.use_kernels()
        if self._model:
            gather(self.target_critics)
        self._follower = Follower(
            nn.ModuleList([self.policy.trunk, self.critics]),
            nn.ModuleList([self.target_trunk, self.target_critics]),
        )

    def learn(self, draw: Draw, clock: Clock) -> Tensor | np.ndarray:
        shape = 2, self.options.batch_size, self.policy.head.reals
        normal = self.rng.standard_normal(shape, np.float32)[:, draw.own]
        errors = (self._learn if self.kernel_obstacle else self._learn_fused)(draw, normal, clock)
        self._gradient_steps += 1
        if self._gradient_steps % self.options.target_update_interval == 0:
            self._follower.follow(self.options.tau)
        return errors

    def _learn(self, draw: Draw, normal: np.ndarray, clock: Clock) -> Tensor:
        """One backward pass serves all three losses, since each reaches only its own weights."""
        steps = self.transitions(draw, {NORMAL: normal})
        policy, options, now = self.policy, self.options, steps.now
        is_learned = isinstance(options.ent_coef, str)
        temperature: Any = self.log_temperature.detach().exp() if is_learned else options.ent_coef
        with torch.no_grad():
            after = policy.normaliser(steps.next)
            features = Features(policy.trunk(after).policy, self.target_trunk(after).value)
            value, entropy = self._appraise(features, after, now[NORMAL][0], self.target_critics)
            targets = steps.rewards.addcmul(steps.discounts, value + temperature * entropy)

        with policy.learning(repeatable=False):
            features = policy.features(now)
            scores = self.critics(features.value, now.get(CONTROLS))
            errors = torch.stack([self._value_of_taken(each, now) for each in scores]) - targets
            value_loss = steps.mean(errors.square().mean(0))

            # Features that the two share are shaped by the critics alone (Yarats et al., 2019).
            fixed = features.value.detach()
            features = Features(
                fixed if features.policy is features.value else features.policy, fixed
            )
            value, entropy = self._appraise(features, now, now[NORMAL][1], self.critics)
            policy_loss = -steps.mean(value + temperature * entropy)

            loss = value_loss + policy_loss
            if is_learned:
                surplus = steps.mean(entropy.detach() - self._target_entropy(now.get(MASK)))
                loss = loss + self.log_temperature * surplus
            self.descend(loss, clock)

        self.log(value_loss=value_loss, policy_loss=policy_loss, ent_coef=temperature)
        self.log(entropy=steps.mean(entropy.detach()))
        return errors.detach().abs().mean(0)

    def _learn_fused(self, draw: Draw, normal: np.ndarray, clock: Clock) -> np.ndarray:
        given, fixed = self.for_kernels(draw), self.options.ent_coef
        temperature = math.exp(self.log_temperature.item()) if isinstance(fixed, str) else fixed
        assert self._model is not None
        if self._model.actor.rows != (rows := len(draw.steps)):
            self._model = self._model.with_room(rows)
            self._twins = tuple(
                tuple(net_of(twin).with_room(rows) for twin in critics.twins)
                for critics in (self.critics, self.target_critics)
            )
        results, normal = np.empty((3, rows), np.float32), np.ascontiguousarray(normal)
        value_loss, policy_loss, entropy = kernels("sac").backpropagate(
            *(self._model, self._twins, self.replay.for_kernels, given),
            *(normal, float(temperature), results),
        )
        surplus = entropy - float(self._target_entropy(None)) * given[-1].mean()
        assert self.log_temperature.grad is not None
        self.log_temperature.grad.fill_(surplus * isinstance(fixed, str))
        self.apply_gradients(clock, fused=True)
        self.log_samples(value_loss=value_loss, policy_loss=policy_loss)
        self.log_samples(ent_coef=temperature, entropy=entropy)
        return results[0]

    def _value_of_taken(self, scores: Tensor, now: Tensors) -> Tensor:
        return self.policy.head.chosen(scores, now[CHOICES]) if CHOICES in now else scores[:, 0]

    def _appraise(
        self, features: Features, inputs: Tensors, normal: Tensor, critics: TwinCritics
    ) -> tuple[Tensor, Tensor]:
        """Return min_i E_π[Q_i] and the policy's entropy, both [B].

        The expectation is exact over discrete choices, and one sample of the continuous part.
        """
        head = self.policy.head
        outputs = self.policy.actor(features.policy)
        controls, entropies = None, []
        if head.reals:
            controls, log_prob = head.squashed_sample(outputs, normal)
            entropies.append(-log_prob)
        scores = critics(features.value, controls, frozen=True)
        if head.scores:
            log_probs = head.by_branch(outputs, inputs.get(MASK)).log_softmax(2)
            probs = log_probs.exp()
            entropies.append(-(probs * log_probs).sum((1, 2)))
            values = [(probs * head.by_branch(each, None, 0.0)).sum((1, 2)) for each in scores]
        else:
            values = [each[:, 0] for each in scores]
        return torch.minimum(*values), sum(entropies[1:], entropies[0])

    def _target_entropy(self, mask: Tensor | None) -> Tensor | float:
        if not isinstance(self.options.target_entropy, str):
            return self.options.target_entropy
        head = self.policy.head
        if mask is None:
            most: Tensor | float = sum(map(math.log, self.policy.spec.actions.branches))
        else:
            most = head.by_branch(mask.float(), None, 0.0).sum(2).clamp(min=1).log().sum(1)
        return DISCRETE_ENTROPY_SHARE * most - head.reals

    def state(self) -> dict[str, Any]:
        return {**super().state(), "gradient_steps": self._gradient_steps}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._gradient_steps = state["gradient_steps"]
