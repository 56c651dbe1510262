"""Reinforcement learning with device placement that is right by construction, and a simulated GPU.

Names are imported on first use, so `import samedevice` loads neither torch nor Gymnasium.

PYTEST_DONT_REWRITE: under `check`, this package is imported before pytest is.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samedevice.errors import SamedeviceError, SamedeviceWarning
    from samedevice.findings import audit
    from samedevice.placement import to_device
    from samedevice.policy.agent import Agent
    from samedevice.simulator import simulate
    from samedevice.trainers import DQN, PPO, SAC, load, resume
    from samedevice.training.callbacks import Callback
    from samedevice.training.evaluation import evaluate
    from samedevice.training.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "DQN",
    "PPO",
    "SAC",
    "Agent",
    "Callback",
    "SamedeviceError",
    "SamedeviceWarning",
    "Trainer",
    "audit",
    "evaluate",
    "load",
    "resume",
    "simulate",
    "to_device",
]

_HOMES = {
    "DQN": "trainers",
    "PPO": "trainers",
    "SAC": "trainers",
    "Agent": "policy.agent",
    "Callback": "training.callbacks",
    "SamedeviceError": "errors",
    "SamedeviceWarning": "errors",
    "Trainer": "training.trainer",
    "audit": "findings",
    "evaluate": "training.evaluation",
    "load": "trainers",
    "resume": "trainers",
    "simulate": "simulator",
    "to_device": "placement",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'samedevice' has no attribute {name!r}")
    return getattr(import_module(f"samedevice.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
