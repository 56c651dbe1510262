"""Learning from a dataset alone, and its simplest case: behavioural cloning."""

from typing import Any

from torch import Tensor

from samedevice.algorithms.off_policy import OffPolicyAlgorithm, OffPolicyOptionsT
from samedevice.algorithms.trainable import Hyperparameters, Loss
from samedevice.config import BCOptions
from samedevice.config.schedules import Clock
from samedevice.data.minibatches import WEIGHTS
from samedevice.data.rollout import Batch, Sampling
from samedevice.envs.spaces.masks import MASK
from samedevice.nn.distributions import Tensors, weighted_mean
from samedevice.nn.policy import Features


class OfflineAlgorithm(OffPolicyAlgorithm[OffPolicyOptionsT]):
    """Its replay buffer holds a dataset, and a step of its run is a gradient step."""

    is_offline = True
    head = "stochastic"

    def sampling(self, clock: Clock) -> Sampling:
        return Sampling(1)

    def update(self, batch: Batch, clock: Clock) -> None:
        self.learn_from_replay(batch.steps, clock)

    def log_prob(self, features: Features, steps: Tensors) -> Tensor:
        """[B], of the dataset's actions."""
        outputs = self.policy.actor(features.policy)
        return self.policy.head.log_prob(outputs, steps.get(MASK), steps)[0]


class BCAlgorithm(OfflineAlgorithm[BCOptions]):
    """Behavioural cloning: the policy under which the dataset's actions are likeliest."""

    name = "bc"
    options_type = BCOptions
    capturable = True

    @classmethod
    def has_critic(cls, options: BCOptions) -> bool:
        return False

    def td_targets(self, batch: dict[str, Any], hyper: Hyperparameters) -> Tensor:
        """It has no use for any."""
        return batch["rewards"]

    def loss(self, batch: dict[str, Any], hyper: Hyperparameters) -> Loss:
        losses = -self.log_prob(self.policy.features(batch["now"]), batch["now"])
        self.log(policy_loss=(loss := weighted_mean(losses, batch.get(WEIGHTS))))
        return loss, losses.detach()
