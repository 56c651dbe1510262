"""`sd.to_device`: move whatever a structure holds."""

import copy
import dataclasses
from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from samedevice.placement.choice import resolve


def to_device(nested: Any, device: str | torch.device, *, non_blocking: bool = False) -> Any:
    """Return `nested` with every tensor and numeric NumPy array as a tensor on `device`.

    Dicts, lists, tuples, named tuples, deques and dataclasses are rebuilt with their own types,
    and the originals are left as they were. Dtypes are kept, except that MPS has no float64.
    Modules and other objects with a `to` method are moved by it. The rest is passed through.
    """
    if device == "auto":  # with no network to judge by, any GPU is taken
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return _move(nested, resolve(device), non_blocking)


def _move(value: Any, device: torch.device, non_blocking: bool) -> Any:
    def move(item: Any) -> Any:
        return _move(item, device, non_blocking)

    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufc":
            return value
        # Torch cannot share an array that is read-only, reversed or of foreign byte order.
        value = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    if isinstance(value, torch.Tensor):
        if device.type == "mps" and value.dtype == torch.float64:
            value = value.float()
        return value.to(device, non_blocking=non_blocking)
    if isinstance(value, tuple) and hasattr(value, "to"):
        return value.to(device)  # a PackedSequence, whose batch sizes have to stay on the CPU
    if isinstance(value, MutableMapping):
        moved = copy.copy(value)
        for key, item in value.items():
            moved[key] = move(item)
        return moved
    if isinstance(value, Mapping):
        return {key: move(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(move, value))
    if isinstance(value, deque):
        return deque(map(move, value), value.maxlen)
    if isinstance(value, list | tuple):
        return type(value)([move(item) for item in value])
    if isinstance(value, type):
        return value
    if dataclasses.is_dataclass(value):
        rebuilt = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(rebuilt, field.name, move(getattr(value, field.name)))
        return rebuilt
    return value.to(device) if callable(getattr(value, "to", None)) else value
