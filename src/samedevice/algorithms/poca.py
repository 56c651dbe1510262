"""MA-POCA (Cohen et al., 2022): PPO's actors, advised by one critic that sees the whole team."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samedevice.algorithms.base import Algorithm, Coach
from samedevice.algorithms.learnable import Clock
from samedevice.algorithms.ppo import PPOAlgorithm
from samedevice.algorithms.returns import generalised_advantages
from samedevice.config import POCAOptions
from samedevice.data.rollout import Batch, Rollout
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.nn.memory import STATE
from samedevice.nn.network import Policy
from samedevice.nn.normaliser import Tensors
from samedevice.nn.statistics import RewardScale
from samedevice.nn.team_critic import PRESENT, TeamCritic
from samedevice.placement import download, upload

BASELINE_WEIGHT = 0.5


class POCAAlgorithm(PPOAlgorithm):
    """The actors of one kind."""

    name = "poca"
    options_type = POCAOptions

    @classmethod
    def has_critic(cls, options: Any) -> bool:
        return False

    @classmethod
    def coach(cls, algorithms: list[Algorithm], slots: list[int]) -> "CentralCritic":
        first, policies = algorithms[0], [algorithm.policy for algorithm in algorithms]
        return CentralCritic(policies, slots, first.n_envs // slots[0], first.options, first.rng)

    def targets(self, batch: Batch) -> Arrays:
        return {"advantages": batch.estimates["advantages"]}


def clipped_errors(new: Tensor, old: Tensor, targets: Tensor, reach: float | None) -> Tensor:
    """Squared errors that do not fall once an estimate has moved `reach` from where it was."""
    errors = (new - targets).square()
    if reach is None:
        return errors
    return torch.maximum(errors, (old + (new - old).clamp(-reach, reach) - targets).square())


class CentralCritic(Coach[POCAOptions]):
    """Gives agent j the advantage G − Q_j, where Q_j knows every action but j's own.

    G is the λ-return of the team, which goes on when an agent leaves. So an agent is credited with
    what its team earns after it has gone.
    """

    adam_eps = PPOAlgorithm.adam_eps

    def __init__(
        self,
        policies: list[Policy],
        slots: list[int],
        n_envs: int,
        options: POCAOptions,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(options, rng)
        assert options.net_arch is not None
        self._policies, self._slots = policies, slots
        self.critic = self.networks["critic"] = TeamCritic(
            policies, sum(slots), options.attention_size, options.net_arch.vf
        )
        self.reward_scale = RewardScale(n_envs)

    def revise(self, rollout: Rollout, clock: Clock) -> list[Batch]:
        shape, count = rollout.ended.shape, rollout.ended.size
        is_cut = rollout.ended & self._by_team([b.truncated for b in rollout.batches]).any(2)
        moments = {
            (kind, name): array
            for kind, (batch, slots) in enumerate(zip(rollout.batches, self._slots, strict=True))
            for name, array in _moments(batch, slots, is_cut).items()
        }
        teams = upload(moments, self.device)
        old = self._estimate(teams, len(moments[0, PRESENT]))

        # The estimates of the steps, then of the newest observations, then of the cut episodes.
        later = np.split(old[:, -1], [count + shape[1]])
        values = later[0].reshape(-1, shape[1])
        next_values = np.where(rollout.ended, np.float32(0), values[1:])
        next_values[is_cut] = later[1]
        returns = values[:-1] + generalised_advantages(
            self._team_rewards(rollout),
            values[:-1],
            next_values,
            rollout.ended,
            self.options.gamma,
            self.options.gae_lambda,
        )
        self.log(explained_variance=1 - (returns - values[:-1]).var() / max(returns.var(), 1e-12))
        self._fit(teams, old[:count], returns.astype(np.float32).reshape(-1, 1), clock)

        advantages = returns[..., None] - old[:count, :-1].reshape(*shape, -1)
        by_kind = np.split(advantages, np.cumsum(self._slots)[:-1], axis=2)
        return [
            replace(batch, estimates=batch.estimates | {"advantages": own.reshape(shape[0], -1)})
            for batch, own in zip(rollout.batches, by_kind, strict=True)
        ]

    def _by_team(self, arrays: list[np.ndarray]) -> np.ndarray:
        """From each kind's [T, N] to [T, environments, agents]."""
        each = zip(arrays, self._slots, strict=True)
        return np.concatenate([array.reshape(len(array), -1, slots) for array, slots in each], 2)

    def _team_rewards(self, rollout: Rollout) -> np.ndarray:
        present = self._by_team([_presence(batch)[:-1] for batch in rollout.batches])
        earned = self._by_team([batch.rewards for batch in rollout.batches])
        rewards = earned.sum(2) / present.sum(2).clip(min=1)
        if not self.options.norm_reward:
            return rewards
        return self.reward_scale.scaled(rewards, rollout.ended, self.options.gamma)

    def _appraise(self, teams: dict[Any, Tensor], rows: Tensor | slice) -> tuple[Tensor, Tensor]:
        groups: list[Tensors] = [{} for _ in self._policies]
        for (kind, name), tensor in teams.items():
            groups[kind][name] = tensor[rows]
        return self.critic(self._policies, groups)

    @torch.no_grad()
    def _estimate(self, teams: dict[Any, Tensor], count: int) -> np.ndarray:
        size = self.options.batch_size
        parts = [self._appraise(teams, slice(at, at + size))[0] for at in range(0, count, size)]
        return download({"estimates": torch.cat(parts)})["estimates"]

    def _fit(
        self, teams: dict[Any, Tensor], old: np.ndarray, returns: np.ndarray, clock: Clock
    ) -> None:
        options = self.options
        orders = np.stack([self.rng.permutation(len(old)) for _ in range(options.n_epochs)])
        sent = upload({"old": old, "returns": returns, "orders": orders}, self.device)
        reach = None if options.clip_range_vf is None else clock.read(options.clip_range_vf)
        for rows in (rows for order in sent["orders"] for rows in order.split(options.batch_size)):
            own, self.peers.share = self.peers.part(np.arange(len(rows)), len(rows))
            rows = rows[own]
            estimates, weights = self._appraise(teams, rows)
            errors = clipped_errors(estimates, sent["old"][rows], sent["returns"][rows], reach)
            value_loss, baseline_loss = (
                errors[:, -1].mean(),
                (errors[:, :-1] * weights).sum(1).mean(),
            )
            self.descend(options.vf_coef * (value_loss + BASELINE_WEIGHT * baseline_loss), clock)
            self.log(value_loss=value_loss, baseline_loss=baseline_loss)

    def state(self) -> dict[str, Any]:
        return {**super().state(), "reward_scale": self.reward_scale.state()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.reward_scale.restore(state["reward_scale"])


def _presence(batch: Batch) -> np.ndarray:
    return np.ones(batch.starts.shape, bool) if batch.present is None else batch.present


def _moments(batch: Batch, slots: int, is_cut: np.ndarray) -> Arrays:
    """Return one kind's part in each moment that needs an estimate, as [moments, seats, ...].

    These are the steps, the newest observations, and the ends of the episodes that were cut.
    """
    agents = batch.rewards.shape[1]
    columns = {k: a for k, a in batch.observations.items() if k != MASK}
    lasts = dict(batch.last_observations)
    columns[PRESENT], lasts[PRESENT] = _presence(batch), np.ones(batch.truncated.sum(), bool)
    if batch.memory is not None and batch.later_memory is not None:
        newest, lasts[STATE] = np.split(batch.later_memory, [agents])
        columns[STATE] = np.concatenate([batch.memory, newest[None]])
    for name, array in batch.actions.items():  # a value does not depend on the padding
        columns[name] = np.concatenate([array, np.zeros_like(array[:1])])

    was_cut = batch.truncated.reshape(*is_cut.shape, slots)
    with_its_team = np.broadcast_to(is_cut[..., None], was_cut.shape)[was_cut]
    moments = {}
    for name, array in columns.items():
        ends = np.zeros((is_cut.sum(), slots, *array.shape[2:]), array.dtype)
        if name in lasts:
            ends[was_cut[is_cut]] = lasts[name][with_its_team]
        moments[name] = np.concatenate([array.reshape(-1, *ends.shape[1:]), ends])
    return moments
