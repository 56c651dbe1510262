"""What a run can be told: plain, validated Python values. Nothing here imports torch."""

from samedevice.options.common import Options
from samedevice.options.off_policy import DQNOptions, OffPolicyOptions, SACOptions
from samedevice.options.ppo import PPOOptions
from samedevice.options.values import Count, Fixed, Number, Scheduled, scheduled_value

BY_ALGORITHM: dict[str, type[Options]] = {"ppo": PPOOptions, "dqn": DQNOptions, "sac": SACOptions}

__all__ = [
    "BY_ALGORITHM",
    "Count",
    "DQNOptions",
    "Fixed",
    "Number",
    "OffPolicyOptions",
    "Options",
    "PPOOptions",
    "SACOptions",
    "Scheduled",
    "scheduled_value",
]
