"""Reinforcement learning with device placement that is right by construction, and a simulated GPU.

Names are imported on first use, so `import samedevice` loads neither torch nor Gymnasium.

PYTEST_DONT_REWRITE: under `check`, this package is imported before pytest is.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samedevice.check.findings import audit
    from samedevice.check.simulator import simulate
    from samedevice.errors import SamedeviceError, SamedeviceWarning
    from samedevice.evaluation.evaluate import evaluate
    from samedevice.evaluation.record import record
    from samedevice.loading import load, resume
    from samedevice.nn.agent import Agent, TeamAgent
    from samedevice.placement import to_device
    from samedevice.runs.callbacks import Callback
    from samedevice.trainer import DQN, POCA, PPO, SAC, Trainer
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
    "DQN": "trainer",
    "POCA": "trainer",
    "PPO": "trainer",
    "SAC": "trainer",
    "Agent": "nn.agent",
    "Callback": "runs.callbacks",
    "SamedeviceError": "errors",
    "SamedeviceWarning": "errors",
    "TeamAgent": "nn.agent",
    "Trainer": "trainer",
    "audit": "check.findings",
    "evaluate": "evaluation.evaluate",
    "load": "loading",
    "record": "evaluation.record",
    "resume": "loading",
    "resume_tuning": "tuning",
    "simulate": "check.simulator",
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
