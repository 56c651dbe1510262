"""A run's options: plain, validated Python values. Nothing here imports torch."""

from samedevice.config.common import Options
from samedevice.config.imitation import ImitationOptions
from samedevice.config.off_policy import DQNOptions, OffPolicyOptions, SACOptions
from samedevice.config.ppo import ClippedOptions, POCAOptions, PPOOptions
from samedevice.config.values import Count, Fixed, Number, Scheduled, scheduled_value

BY_ALGORITHM: dict[str, type[Options]] = {
    "ppo": PPOOptions,
    "dqn": DQNOptions,
    "sac": SACOptions,
    "poca": POCAOptions,
}

__all__ = [
    "BY_ALGORITHM",
    "ClippedOptions",
    "Count",
    "DQNOptions",
    "Fixed",
    "ImitationOptions",
    "Number",
    "OffPolicyOptions",
    "Options",
    "POCAOptions",
    "PPOOptions",
    "SACOptions",
    "Scheduled",
    "scheduled_value",
]
