"""Proximal policy optimisation (Schulman et al., 2017)."""

import math
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from samedevice.algorithms.base import Algorithm
from samedevice.algorithms.learnable import Clock
from samedevice.algorithms.minibatches import ROWS, Minibatches
from samedevice.algorithms.returns import generalised_advantages
from samedevice.config import ClippedOptions, PPOOptions
from samedevice.data.rollout import Batch, Sampling
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.kernels.arrays import NO_REALS, LossSettings, Steps
from samedevice.nn.custom import refreshing, running_norms
from samedevice.nn.network import Policy
from samedevice.nn.normaliser import Tensors
from samedevice.nn.plain import kernels
from samedevice.nn.statistics import RewardScale
from samedevice.placement import download

KL_TOLERANCE = 1.5
# The operator itself: the checks in `F.mse_loss` take longer than it does.
mean_squared_error = torch.ops.aten.mse_loss.default


def clipped_surrogate(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """−mean min(rA, clip(r, 1 − ε, 1 + ε)A), which is −mean min(rA, A + ε|A|)."""
    return -(ratio * advantages).clamp_max(advantages.add(advantages.abs(), alpha=clip)).mean()


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """KL(old ‖ new) as mean (r − 1 − log r), which is unbiased and never negative."""
    return (log_ratio.expm1() - log_ratio).mean()


def adapted_kl_weight(weight: float, kl: float, target: float) -> float:
    if kl > target * KL_TOLERANCE:
        return weight * 2
    return weight / 2 if kl < target / KL_TOLERANCE else weight


def ppo_loss(policy: Policy, rows: Tensors, settings: LossSettings) -> tuple[Tensor, Tensors]:
    """Return the loss, and its parts with the log of each row's probability ratio."""
    features = policy.features(rows)
    outputs = policy.actor.forward(features.policy)
    log_probs, choices = policy.head.log_prob(outputs, rows.get(MASK), rows)
    log_ratio = log_probs - rows["old_log_probs"]

    loss = clipped_surrogate(log_ratio.exp(), rows["advantages"], settings.clip)
    parts = {"policy_loss": loss}
    if "returns" in rows:
        values = policy.critic.forward(features.value).squeeze(1)
        if (reach := settings.value_clip) < math.inf:
            values = rows["old_values"] + (values - rows["old_values"]).clamp(-reach, reach)
        parts["value_loss"] = mean_squared_error(values, rows["returns"])
        loss = loss.add(parts["value_loss"], alpha=settings.vf_coef)
    with torch.set_grad_enabled(settings.ent_coef > 0):
        entropy = policy.head.mean_entropy(choices)
    if settings.ent_coef:
        loss = loss.sub(entropy, alpha=settings.ent_coef)
    if settings.kl_coef:
        loss = loss.add(approximate_kl(log_ratio), alpha=settings.kl_coef)
    return loss, parts | {"entropy": entropy, "log_ratio": log_ratio.detach()}


class PPOAlgorithm(Algorithm[ClippedOptions]):
    name = "ppo"
    options_type: ClassVar[type[ClippedOptions]] = PPOOptions
    head = "gaussian"
    default_n_envs = 8
    adam_eps = 1e-5

    def __init__(
        self, policy: Policy, options: ClippedOptions, n_envs: int, rng: np.random.Generator
    ) -> None:
        super().__init__(policy, options, n_envs, rng)
        policy.initialise_for_policy_gradients(options.log_std_init)
        self.reward_scale = RewardScale(n_envs)
        # A multiple of `kl_coef`, so that a change to that option takes effect.
        self.kl_multiple = 1.0

    def prepare(self) -> None:
        super().prepare()
        self._model = self.use_kernels()

    def sampling(self, clock: Clock) -> Sampling:
        return Sampling(self.options.n_steps, estimates=True)

    def update(self, batch: Batch, clock: Clock) -> None:
        options, policy, settings = self.options, self.policy, self._settings(clock)
        if batch.present is not None and not batch.present[:-1].any():
            return
        minibatches = Minibatches(
            batch,
            self.targets(batch) | {"old_log_probs": batch.estimates["log_probs"]},
            self,
            batch_size=options.batch_size,
            epochs=options.n_epochs,
            standardise="advantages" if options.normalize_advantage else None,
        )
        run_epoch = self._epoch if self.kernel_obstacle else self._fused_epoch
        with policy.learning(repeatable=True):
            for epoch in range(options.n_epochs):
                log_ratio = run_epoch(minibatches, epoch, settings, clock)
                limit = options.target_kl
                if limit is not None and self._kl_on_host(log_ratio) > KL_TOLERANCE * limit:
                    break
        if policy.spec.custom_encoder and (norms := running_norms(policy)):
            with refreshing(norms):
                for minibatch in minibatches.epoch():
                    policy.features(minibatch)

        clipped = (log_ratio.expm1().abs() > settings.clip).float().mean()
        self.log(approx_kl=approximate_kl(log_ratio), clip_fraction=clipped)
        self.log(clip_range=settings.clip, epochs=epoch + 1)

    def _epoch(
        self, minibatches: Minibatches, epoch: int, settings: LossSettings, clock: Clock
    ) -> Tensor:
        """Take a gradient step on each minibatch, and return the log of each row's ratio."""
        log_ratios = []
        for rows in minibatches.epoch(epoch):
            loss, parts = ppo_loss(self.policy, rows, settings)
            self.descend(loss, clock)
            log_ratios.append(parts.pop("log_ratio"))
            self.log(**parts)
        return torch.cat(log_ratios)

    def _fused_epoch(
        self, minibatches: Minibatches, epoch: int, settings: LossSettings, clock: Clock
    ) -> Tensor:
        arrays, log_ratios = minibatches.arrays, []
        returns = arrays.get("returns", NO_REALS.ravel())
        targets = arrays["old_log_probs"], returns, arrays.get("old_values", returns)
        assert self._model is not None
        if self._model.actor.rows < minibatches.most_rows:
            self._model = self._model.with_room(minibatches.most_rows)
        backpropagate = partial(
            kernels("ppo").backpropagate, self._model, Steps.of(arrays), targets
        )
        for plan in minibatches.plans(epoch):
            rows = plan[ROWS]
            advantages = plan["advantages"] if "advantages" in plan else arrays["advantages"][rows]
            log_ratios.append(np.empty(len(rows), np.float32))
            policy_loss, value_loss, entropy = backpropagate(
                rows, advantages, settings, log_ratios[-1]
            )
            self.apply_gradients(clock, fused=True)
            critic = {"value_loss": value_loss} if returns.size else {}
            self.log_samples(policy_loss=policy_loss, **critic, entropy=entropy)
        return torch.from_numpy(np.concatenate(log_ratios))

    def _kl_on_host(self, log_ratio: Tensor) -> float:
        kl = approximate_kl(log_ratio)
        self.peers.average([kl])  # all learners have to stop after the same epoch
        return float(download({"kl": kl})["kl"])

    def _settings(self, clock: Clock) -> LossSettings:
        options = self.options
        return LossSettings(
            clip=clock.read(options.clip_range),
            value_clip=clock.read(
                math.inf if options.clip_range_vf is None else options.clip_range_vf
            ),
            vf_coef=options.vf_coef,
            ent_coef=clock.read(options.ent_coef),
            kl_coef=options.kl_coef * self.kl_multiple,
        )

    def end_iteration(self, batches: list[Batch]) -> dict[str, float]:
        metrics = super().end_iteration(batches)
        # Adapted here, where the divergence has crossed anyway.
        if self.options.kl_coef and "approx_kl" in metrics:
            metrics["kl_coef"] = self.options.kl_coef * self.kl_multiple
            multiple = adapted_kl_weight(
                self.kl_multiple, metrics["approx_kl"], self.options.kl_target
            )
            self.kl_multiple = min(max(multiple, 2.0**-10), 2.0**20)
        return metrics

    def targets(self, batch: Batch) -> Arrays:
        """Return the advantages, and what the critic needs, as [T, N] arrays."""
        options, values = self.options, batch.estimates["values"]
        rewards = batch.rewards
        if options.norm_reward:
            present = None if batch.present is None else batch.present[:-1]
            rewards = self.reward_scale.scaled(rewards, batch.ended, options.gamma, present)
        next_values = batch.estimates["next_values"]
        advantages = generalised_advantages(
            rewards, values, next_values, batch.ended, options.gamma, options.gae_lambda
        )
        returns = advantages + values
        unexplained, spread = (float(batch.without_gaps(a).var()) for a in (advantages, returns))
        self.log(explained_variance=1 - unexplained / max(spread, 1e-12))
        targets = {"advantages": advantages, "returns": returns}
        if options.clip_range_vf is not None:
            targets["old_values"] = values
        return targets

    def state(self) -> dict[str, Any]:
        return {
            **super().state(),
            "kl_multiple": self.kl_multiple,
            "reward_scale": self.reward_scale.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.kl_multiple = state["kl_multiple"]
        self.reward_scale.restore(state["reward_scale"])
