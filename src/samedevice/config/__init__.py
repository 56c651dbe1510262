"""A run's options: plain, validated Python values. Nothing here imports torch.

Names and meanings are Stable-Baselines3's wherever it has them.
"""

from samedevice.config.algorithms import ImitationOptions
from samedevice.config.common import Options
from samedevice.config.off_policy import (
    DQNOptions,
    OffPolicyOptions,
    SACOptions,
    TD3Options,
    TQCOptions,
)
from samedevice.config.on_policy import ClippedOptions, POCAOptions, PPOOptions
from samedevice.config.values import Fixed

BY_ALGORITHM: dict[str, type[Options]] = {
    "ppo": PPOOptions,
    "dqn": DQNOptions,
    "sac": SACOptions,
    "td3": TD3Options,
    "tqc": TQCOptions,
    "poca": POCAOptions,
}
