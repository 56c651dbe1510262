"""Implicit Q-learning (Kostrikov et al., 2022), which values only the actions in its dataset."""

import math
from typing import Any

import torch
from torch import Tensor

from samedevice.algorithms.actor_critic import ActorCriticAlgorithm
from samedevice.algorithms.offline import OfflineAlgorithm
from samedevice.algorithms.trainable import Hyperparameters
from samedevice.config import IQLOptions
from samedevice.config.schedules import Clock
from samedevice.data.minibatches import WEIGHTS
from samedevice.envs.spaces.actions import ActionCodec
from samedevice.nn.distributions import weighted_mean
from samedevice.nn.policy import Features

LARGEST_WEIGHT = 100.0


class IQLAlgorithm(OfflineAlgorithm[IQLOptions], ActorCriticAlgorithm[IQLOptions]):
    """The policy's critic is V: an upper expectile of Q over the dataset's actions."""

    name = "iql"
    options_type = IQLOptions
    capturable = True
    noises = 0

    @classmethod
    def has_critic(cls, options: IQLOptions) -> bool:
        return True

    @classmethod
    def check_actions(cls, actions: ActionCodec) -> None:
        """It takes any."""

    def hyperparameters(self, clock: Clock) -> Hyperparameters:
        own = {"expectile": self.options.expectile, "beta": self.options.beta}
        return super().hyperparameters(clock) | own

    def td_targets(self, batch: dict[str, Any], hyper: Hyperparameters) -> Tensor:
        next_values = self.policy.critic(self.policy.features(batch["next"]).value)[:, 0]
        return batch["rewards"] + batch["discounts"] * next_values

    def actor_loss(
        self, features: Features, batch: dict[str, Any], hyper: Hyperparameters
    ) -> Tensor:
        """Cloning, in which a step weighs exp(β · advantage). With the loss of V."""
        now, weights = batch["now"], batch.get(WEIGHTS)
        with torch.no_grad():
            q = self.taken(self.target_critics, features, now).amin(0)
        advantages = q - self.policy.critic(features.value)[:, 0]
        shares = (hyper["expectile"] - (advantages < 0).float()).abs()
        expectile_loss = weighted_mean(shares * advantages.square(), weights)

        worth = (hyper["beta"] * advantages.detach()).clamp(max=math.log(LARGEST_WEIGHT)).exp()
        policy_loss = -weighted_mean(worth * self.log_prob(features, now), weights)
        self.log(policy_loss=policy_loss, expectile_loss=expectile_loss)
        return policy_loss + expectile_loss
