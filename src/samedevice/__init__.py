"""Reinforcement learning with device placement that is right by construction, and a simulated GPU.

Names are imported on first use, so `import samedevice` loads neither torch nor Gymnasium.

PYTEST_DONT_REWRITE: under `check`, this package is imported before pytest is.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samedevice.agents.agent import Agent, TeamAgent
    from samedevice.check.findings import audit
    from samedevice.check.simulator import simulate
    from samedevice.diagnosis import diagnose
    from samedevice.errors import SamedeviceError, SamedeviceWarning
    from samedevice.evaluation.evaluate import evaluate, record
    from samedevice.placement import to_device
    from samedevice.training.callbacks import Callback
    from samedevice.training.constructors import *  # noqa: F403  (the algorithms)
    from samedevice.training.importing import import_sb3
    from samedevice.training.loading import load
    from samedevice.training.resuming import resume
    from samedevice.training.trainer import Trainer
    from samedevice.tuning import resume_tuning, trainable, tune

__version__ = "0.2.0"

ALGORITHMS = {
    "PPO": "on_policy",
    "DQN": "off_policy",
    "SAC": "off_policy",
    "TD3": "off_policy",
    "TQC": "off_policy",
    "CrossQ": "off_policy",
    "PQN": "on_policy",
    "POCA": "on_policy",
    "IQL": "offline",
    "BC": "offline",
}
"""The built-in trainers of `training.built_in`, and the module of `config` that has NAMEOptions."""

__all__ = [
    *ALGORITHMS,
    "Agent",
    "Callback",
    "SamedeviceError",
    "SamedeviceWarning",
    "TeamAgent",
    "Trainer",
    "audit",
    "diagnose",
    "evaluate",
    "import_sb3",
    "load",
    "record",
    "resume",
    "resume_tuning",
    "simulate",
    "to_device",
    "trainable",
    "tune",
]

_MODULES = {
    "check.findings": ["audit"],
    "check.simulator": ["simulate"],
    "diagnosis": ["diagnose"],
    "errors": ["SamedeviceError", "SamedeviceWarning"],
    "evaluation.evaluate": ["evaluate", "record"],
    "training.loading": ["load"],
    "training.resuming": ["resume"],
    "agents.agent": ["Agent", "TeamAgent"],
    "placement": ["to_device"],
    "training.callbacks": ["Callback"],
    "training.importing": ["import_sb3"],
    "training.built_in": [*ALGORITHMS, "Trainer"],
    "tuning": ["resume_tuning", "trainable", "tune"],
}

# Stable-Baselines3's algorithms that are options here.
_ELSEWHERE = {
    "MaskablePPO": "PPO finds an environment's action masks by itself.",
    "RecurrentPPO": "Write PPO(env, memory='lstm').",
    "DDPG": "Write TD3(env, n_critics=1, policy_delay=1, target_policy_noise=0).",
    "A2C": "Use PPO, into which import_sb3 also turns an A2C model.",
    "HerReplayBuffer": "Give DQN, SAC, TD3, TQC or CrossQ her=True.",
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            from samedevice.installation import naming_missing_packages

            with naming_missing_packages(f"samedevice.{name}"):
                return getattr(import_module(f"samedevice.{module}"), name)
    remedy = f". {_ELSEWHERE[name]}" if name in _ELSEWHERE else ""
    raise AttributeError(f"module 'samedevice' has no attribute {name!r}{remedy}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
