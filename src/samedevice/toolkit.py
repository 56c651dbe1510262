"""The parts from which to build an algorithm of your own. See docs/your-algorithm.md."""

from samedevice.installation import naming_missing_packages

with naming_missing_packages("samedevice.toolkit"):
    from samedevice.algorithms.actor_critic import ActorCriticAlgorithm
    from samedevice.algorithms.base import Algorithm
    from samedevice.algorithms.crossq import CrossQAlgorithm
    from samedevice.algorithms.dqn import DQNAlgorithm
    from samedevice.algorithms.iql import IQLAlgorithm
    from samedevice.algorithms.off_policy import OffPolicyAlgorithm
    from samedevice.algorithms.offline import OfflineAlgorithm
    from samedevice.algorithms.optimizers import Optimized
    from samedevice.algorithms.ppo import PPOAlgorithm
    from samedevice.algorithms.pqn import PQNAlgorithm
    from samedevice.algorithms.sac import SACAlgorithm
    from samedevice.algorithms.targets import frozen_copy, polyak_update
    from samedevice.algorithms.td3 import TD3Algorithm
    from samedevice.algorithms.tqc import TQCAlgorithm
    from samedevice.config import (
        CrossQOptions,
        DQNOptions,
        IQLOptions,
        OfflineOptions,
        OffPolicyOptions,
        Options,
        PPOOptions,
        PQNOptions,
        SACOptions,
        TD3Options,
        TQCOptions,
    )
    from samedevice.config.markers import Fixed, Needs, Size
    from samedevice.config.off_policy import ActorCriticOptions
    from samedevice.config.schedules import Clock
    from samedevice.config.values import Scheduled
    from samedevice.data.minibatches import Minibatches
    from samedevice.data.replay import ReplayBuffer
    from samedevice.data.rollout import Batch, Sampling, generalised_advantages
    from samedevice.nn.distributions import ActionHead, weighted_mean
    from samedevice.nn.policy import mlp

__all__ = [
    "ActionHead",
    "ActorCriticAlgorithm",
    "ActorCriticOptions",
    "Algorithm",
    "Batch",
    "Clock",
    "CrossQAlgorithm",
    "CrossQOptions",
    "DQNAlgorithm",
    "DQNOptions",
    "Fixed",
    "IQLAlgorithm",
    "IQLOptions",
    "Minibatches",
    "Needs",
    "OffPolicyAlgorithm",
    "OffPolicyOptions",
    "OfflineAlgorithm",
    "OfflineOptions",
    "Optimized",
    "Options",
    "PPOAlgorithm",
    "PPOOptions",
    "PQNAlgorithm",
    "PQNOptions",
    "ReplayBuffer",
    "SACAlgorithm",
    "SACOptions",
    "Sampling",
    "Scheduled",
    "Size",
    "TD3Algorithm",
    "TD3Options",
    "TQCAlgorithm",
    "TQCOptions",
    "frozen_copy",
    "generalised_advantages",
    "mlp",
    "polyak_update",
    "weighted_mean",
]
