"""A run's options: plain, validated Python values. Nothing here imports torch."""

from samedevice.config.algorithms import (
    ClippedOptions,
    DQNOptions,
    ImitationOptions,
    OffPolicyOptions,
    POCAOptions,
    PPOOptions,
    SACOptions,
    TD3Options,
    TQCOptions,
)
from samedevice.config.common import Options
from samedevice.config.values import Fixed

BY_ALGORITHM: dict[str, type[Options]] = {
    "ppo": PPOOptions,
    "dqn": DQNOptions,
    "sac": SACOptions,
    "td3": TD3Options,
    "tqc": TQCOptions,
    "poca": POCAOptions,
}
