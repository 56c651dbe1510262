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
    from samedevice.policy.agent import Agent, TeamAgent
    from samedevice.simulator import simulate
    from samedevice.trainers import DQN, POCA, PPO, SAC, load, resume
    from samedevice.trainers.trainer import Trainer
    from samedevice.training.callbacks import Callback
    from samedevice.training.demonstrating import record
    from samedevice.training.evaluation import evaluate
    from samedevice.tuning import resume_tuning, trainable, tune

__version__ = "0.1.0"

__all__ = [
    "DQN",
    "POCA",
    "PPO",
    "SAC",
    "Agent",
    "Callback",
    "SamedeviceError",
    "SamedeviceWarning",
    "TeamAgent",
    "Trainer",
    "audit",
    "evaluate",
    "load",
    "record",
    "resume",
    "resume_tuning",
    "simulate",
    "to_device",
    "trainable",
    "tune",
]

_HOMES = {
    "DQN": "trainers",
    "POCA": "trainers",
    "PPO": "trainers",
    "SAC": "trainers",
    "Agent": "policy.agent",
    "Callback": "training.callbacks",
    "SamedeviceError": "errors",
    "SamedeviceWarning": "errors",
    "TeamAgent": "policy.agent",
    "Trainer": "trainers.trainer",
    "audit": "findings",
    "evaluate": "training.evaluation",
    "load": "trainers",
    "record": "training.demonstrating",
    "resume": "trainers",
    "resume_tuning": "tuning",
    "simulate": "simulator",
    "to_device": "placement",
    "trainable": "tuning",
    "tune": "tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'samedevice' has no attribute {name!r}")
    return getattr(import_module(f"samedevice.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
