"""A run's options: plain, validated Python values. Nothing here imports torch.

Names and meanings are Stable-Baselines3's wherever it has them.
"""

from importlib import import_module

from samedevice import ALGORITHMS
from samedevice.config.algorithms import ImitationOptions
from samedevice.config.common import Options
from samedevice.config.off_policy import (
    CrossQOptions,
    DQNOptions,
    OffPolicyOptions,
    SACOptions,
    TD3Options,
    TQCOptions,
)
from samedevice.config.offline import BCOptions, IQLOptions, OfflineOptions
from samedevice.config.on_policy import (
    ClippedOptions,
    POCAOptions,
    PPOOptions,
    PQNOptions,
    RolloutOptions,
)

BY_ALGORITHM: dict[str, type[Options]] = {
    name.lower(): getattr(import_module(f"{__name__}.{module}"), f"{name}Options")
    for name, module in ALGORITHMS.items()
}
