"""Soft actor-critic (Haarnoja et al., 2018), for continuous, discrete and mixed actions."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samedevice.algorithms.base import OffPolicyAlgorithm, frozen_copy, polyak_update
from samedevice.algorithms.trainable import Clock, Hyperparameters, Loss
from samedevice.config import SACOptions
from samedevice.data.minibatches import WEIGHTS
from samedevice.data.replay import ReplaySample
from samedevice.envs.actions import CHOICES, CONTROLS, NORMAL, ActionCodec
from samedevice.envs.masks import MASK
from samedevice.errors import EnvError
from samedevice.nn.distributions import Tensors, weighted_mean
from samedevice.nn.policy import Features, Policy, mlp
from samedevice.placement import Request, device_generator

# The share of the greatest possible entropy that discrete choices aim to keep.
DISCRETE_ENTROPY_SHARE = 0.3


class TwinCritics(nn.Module):
    """Two estimates of Q. Each takes the continuous part of an action, and scores every choice."""

    def __init__(self, policy: Policy, widths: list[int]) -> None:
        super().__init__()
        head = policy.head
        shape = [policy.trunk.widths[-1] + head.reals, *widths, head.scores or 1]
        self.twins: Any = nn.ModuleList(mlp(shape, policy.spec.activation) for _ in range(2))

    def forward(self, features: Tensor, controls: Tensor | None) -> list[Tensor]:
        inputs = features if controls is None else torch.cat([features, controls], 1)
        return [twin(inputs) for twin in self.twins]


@contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """Gradients of what is computed in this block reach the network's inputs, not its weights."""
    trainable = [p.requires_grad_(False) for p in network.parameters() if p.requires_grad]
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


class SACAlgorithm(OffPolicyAlgorithm[SACOptions]):
    name = "sac"
    options_type = SACOptions
    head = "squashed"
    capturable = takes_tensors = True

    def __init__(
        self, policy: Policy, options: SACOptions, n_envs: int, rng: np.random.Generator
    ) -> None:
        super().__init__(policy, options, n_envs, rng)
        assert options.net_arch is not None
        networks = self.networks
        self.critics = networks["critics"] = TwinCritics(policy, options.net_arch.vf)
        self.target_trunk = networks["target_trunk"] = frozen_copy(policy.trunk)
        self.target_critics = networks["target_critics"] = frozen_copy(self.critics)
        first = options.ent_coef.removeprefix("auto_") if isinstance(options.ent_coef, str) else 1
        self.log_temperature = nn.Parameter(torch.tensor(math.log(float(first))))
        networks["temperature"] = nn.ParameterList([self.log_temperature])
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

    def optimized(self) -> dict[str, list[nn.Module]]:
        temperature = self.networks["temperature"]
        return {"policy": [self.policy], "critics": [self.critics], "temperature": [temperature]}

    def hyperparameters(self, clock: Clock) -> Hyperparameters:
        """None stands for "auto"."""
        given = {"ent_coef": self.options.ent_coef, "target_entropy": self.options.target_entropy}
        own = {name: None if isinstance(x, str) else float(x) for name, x in given.items()}
        return super().hyperparameters(clock) | own

    def draw_noise(self, sample: Any) -> Any:
        """[2, B, controls]: for the actions at the next states, and at the current ones."""
        shape = 2, self.options.batch_size, self.policy.head.reals
        if self.on_tensors:
            noise = self.log_temperature.new_empty((2, sample.size, shape[2]))
            return noise.normal_(generator=device_generator(self.rng, self.device))
        return self.rng.standard_normal(shape, np.float32)[:, sample.shard][:, : len(sample.rows)]

    def request(self, sample: ReplaySample) -> Request:
        return super().request(sample) | {NORMAL: self.draw_noise(sample)}

    def td_targets(self, batch: dict[str, Any], hyper: Hyperparameters) -> Tensor:
        after = self.policy.normaliser(batch["next"])
        acting = self.policy.trunk(after, actor_only=True)
        features = Features(acting.policy, self.target_trunk(after).value)
        value, entropy = self._evaluate(features, after, batch[NORMAL][0], self.target_critics)
        soft_value = value + self._temperature(hyper) * entropy
        return batch["rewards"].addcmul(batch["discounts"], soft_value)

    def loss(self, batch: dict[str, Any], hyper: Hyperparameters) -> Loss:
        """One backward pass serves all three losses, since each reaches only its own weights."""
        now, weights, head = batch["now"], batch.get(WEIGHTS), self.policy.head
        features, temperature = self.policy.features(now), self._temperature(hyper)
        scores = self.critics(features.value, now.get(CONTROLS))
        taken = [head.chosen(q, now[CHOICES]) if head.scores else q[:, 0] for q in scores]
        errors = torch.stack(taken) - batch["targets"]
        value_loss = weighted_mean(errors.square().mean(0), weights)

        # Features that the two share are shaped by the critics alone (Yarats et al., 2019).
        fixed = features.value.detach()
        features = Features(fixed if features.policy is features.value else features.policy, fixed)
        with frozen(self.critics):
            value, entropy = self._evaluate(features, now, batch[NORMAL][1], self.critics)
        policy_loss = -weighted_mean(value + temperature * entropy, weights)

        loss, entropy = value_loss + policy_loss, entropy.detach()
        if hyper["ent_coef"] is None:
            surplus = weighted_mean(entropy - self.target_entropy(now.get(MASK), hyper), weights)
            loss = loss + self.log_temperature * surplus
        losses = {"value_loss": value_loss, "policy_loss": policy_loss}
        self.log(**losses, ent_coef=temperature, entropy=weighted_mean(entropy, weights))
        return loss, errors.detach().abs().mean(0)

    def _temperature(self, hyper: Hyperparameters) -> Any:
        fixed = hyper["ent_coef"]
        return self.log_temperature.detach().exp() if fixed is None else fixed

    def _evaluate(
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
        scores = critics(features.value, controls)
        if head.scores:
            log_probs = head.by_branch(outputs, inputs.get(MASK)).log_softmax(2)
            probs = log_probs.exp()
            entropies.append(-(probs * log_probs).sum((1, 2)))
            values = [(probs * head.by_branch(each, None, 0.0)).sum((1, 2)) for each in scores]
        else:
            values = [each[:, 0] for each in scores]
        return torch.minimum(*values), sum(entropies[1:], entropies[0])

    def target_entropy(self, mask: Tensor | None, hyper: Hyperparameters) -> Any:
        if hyper["target_entropy"] is not None:
            return hyper["target_entropy"]
        head = self.policy.head
        if mask is None:
            most: Tensor | float = sum(map(math.log, self.policy.spec.actions.branches))
        else:
            most = head.by_branch(mask.float(), None, 0.0).sum(2).clamp(min=1).log().sum(1)
        return DISCRETE_ENTROPY_SHARE * most - head.reals

    def after_gradient_step(self) -> None:
        self._gradient_steps += 1
        if self._gradient_steps % self.options.target_update_interval == 0:
            polyak_update(self.policy.trunk, self.target_trunk, self.options.tau)
            polyak_update(self.critics, self.target_critics, self.options.tau)

    def state(self) -> dict[str, Any]:
        return super().state() | {"gradient_steps": self._gradient_steps}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._gradient_steps = state["gradient_steps"]
