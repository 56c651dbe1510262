"""Reinforcement learning with device placement that is right by construction, and a simulated GPU.

Names are imported on first use, so `import samedevice` loads neither torch nor Gymnasium.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samedevice.errors import SamedeviceError
    from samedevice.findings import audit
    from samedevice.placement import to_device
    from samedevice.simulator import simulate

__version__ = "0.1.0"

__all__ = ["SamedeviceError", "audit", "simulate", "to_device"]

_HOMES = {
    "SamedeviceError": "errors",
    "audit": "findings",
    "simulate": "simulator",
    "to_device": "placement",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'samedevice' has no attribute {name!r}")
    return getattr(import_module(f"samedevice.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
