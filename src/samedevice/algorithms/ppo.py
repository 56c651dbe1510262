"""Proximal policy optimisation (Schulman et al., 2017)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from samedevice.algorithms.base import Algorithm, Clock
from samedevice.algorithms.batch import Batch, Sampling
from samedevice.algorithms.minibatches import Minibatches
from samedevice.algorithms.returns import generalised_advantages
from samedevice.envs.masks import MASK
from samedevice.envs.observations import ObservationCodec
from samedevice.envs.spaces import Arrays
from samedevice.options import PPOOptions
from samedevice.placement import download
from samedevice.policy.custom import refreshing, running_norms, training_mode
from samedevice.policy.network import Policy
from samedevice.policy.normaliser import Tensors

REWARD_CLIP = 10.0
KL_TOLERANCE = 1.5


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """−mean min(rA, clip(r, 1 − ε, 1 + ε)A)."""
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """KL(old ‖ new) as mean (r − 1 − log r), which is unbiased and never negative."""
    return (log_ratio.expm1() - log_ratio).mean()


def adapted_kl_weight(weight: float, kl: float, target: float) -> float:
    if kl > target * KL_TOLERANCE:
        return weight * 2
    return weight / 2 if kl < target / KL_TOLERANCE else weight


class PPOAlgorithm(Algorithm[PPOOptions]):
    name = "ppo"
    options_type = PPOOptions
    head = "gaussian"
    default_n_envs = 8
    adam_eps = 1e-5

    def __init__(
        self, policy: Policy, options: PPOOptions, n_envs: int, rng: np.random.Generator
    ) -> None:
        super().__init__(policy, options, n_envs, rng)
        policy.initialise_for_policy_gradients(options.log_std_init)
        # A multiple of `kl_coef`, so that a change to that option takes effect.
        self.kl_multiple = 1.0

    @classmethod
    def default_widths(cls, observations: ObservationCodec, options: PPOOptions) -> list[int]:
        # An image's encoder ends in a hidden layer already.
        return [] if len(observations.images) == len(observations.fields) else [64, 64]

    def sampling(self, clock: Clock) -> Sampling:
        return Sampling(self.options.n_steps, estimates=True)

    def update(self, batch: Batch, clock: Clock) -> None:
        options, policy = self.options, self.policy
        minibatches = Minibatches(batch, self._targets(batch), options, policy.device, self.rng)
        log_ratios: list[Tensor] = []
        with training_mode(policy, repeatable=True):
            for epoch in range(options.n_epochs):
                log_ratios = [self._learn(each, clock) for each in minibatches.epoch(epoch)]
                limit = options.target_kl
                if limit is not None and _kl_on_host(log_ratios) > KL_TOLERANCE * limit:
                    break
        if norms := running_norms(policy):
            with refreshing(norms):
                for minibatch in minibatches.epoch(0):
                    policy.features(minibatch)

        log_ratio, clip = torch.cat(log_ratios), clock.read(options.clip_range)
        clipped = (log_ratio.expm1().abs() > clip).float().mean()
        self.log(approx_kl=approximate_kl(log_ratio), clip_fraction=clipped, clip_range=clip)

    def take_metrics(self) -> dict[str, float]:
        metrics = super().take_metrics()
        if self.options.kl_coef:  # adapted here, where the divergence has crossed anyway
            metrics["kl_coef"] = self.options.kl_coef * self.kl_multiple
            multiple = adapted_kl_weight(
                self.kl_multiple, metrics["approx_kl"], self.options.kl_target
            )
            self.kl_multiple = min(max(multiple, 2.0**-10), 2.0**20)
        return metrics

    def _targets(self, batch: Batch) -> Arrays:
        options, values = self.options, batch.estimates["values"]
        rewards = batch.rewards
        if options.norm_reward:
            self.reward_scale.update(rewards, batch.ended, options.gamma)
            rewards = self.scaled(rewards).clip(-REWARD_CLIP, REWARD_CLIP)
        next_values = batch.estimates["next_values"]
        advantages = generalised_advantages(
            rewards, values, next_values, batch.ended, options.gamma, options.gae_lambda
        )
        returns = advantages + values
        self.log(explained_variance=float(1 - advantages.var() / max(returns.var(), 1e-12)))
        targets = {"advantages": advantages, "returns": returns}
        targets["old_log_probs"] = batch.estimates["log_probs"]
        if options.clip_range_vf is not None:
            targets["old_values"] = values
        return {name: array.astype(np.float32) for name, array in targets.items()}

    def _learn(self, minibatch: Tensors, clock: Clock) -> Tensor:
        """Take a gradient step, and return the log of the probability ratios before it."""
        options, policy = self.options, self.policy
        features = policy.features(minibatch)
        outputs = policy.actor(features.policy)
        log_probs, choices = policy.head.log_prob(outputs, minibatch.get(MASK), minibatch)
        log_ratio = log_probs - minibatch["old_log_probs"]

        advantages = minibatch["advantages"]
        if options.normalize_advantage and len(advantages) > 1:
            deviation, mean = torch.std_mean(advantages)
            advantages = (advantages - mean).div_(deviation.add_(1e-8))
        policy_loss = clipped_surrogate(log_ratio.exp(), advantages, clock.read(options.clip_range))

        values = policy.critic(features.value).squeeze(1)
        if options.clip_range_vf is not None:
            old, reach = minibatch["old_values"], clock.read(options.clip_range_vf)
            values = old + (values - old).clamp(-reach, reach)
        value_loss = F.mse_loss(values, minibatch["returns"])

        loss = policy_loss.add(value_loss, alpha=options.vf_coef)
        ent_coef = clock.read(options.ent_coef)
        with torch.set_grad_enabled(ent_coef > 0):
            entropy = policy.head.mean_entropy(choices)
        if ent_coef > 0:
            loss = loss.sub(entropy, alpha=ent_coef)
        if options.kl_coef:
            loss = loss.add(approximate_kl(log_ratio), alpha=options.kl_coef * self.kl_multiple)

        self.descend(loss, clock)
        self.log(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
        return log_ratio.detach()

    def state(self) -> dict[str, Any]:
        return {**super().state(), "kl_multiple": self.kl_multiple}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.kl_multiple = state["kl_multiple"]


def _kl_on_host(log_ratios: list[Tensor]) -> float:
    return float(download({"kl": approximate_kl(torch.cat(log_ratios))})["kl"])
