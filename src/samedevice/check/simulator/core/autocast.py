"""CUDA's autocast, which PyTorch applies only to tensors that really are on a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from samedevice.check.simulator.core.api import Args, Kwargs
from samedevice.check.simulator.core.faults import refuse
from samedevice.check.simulator.core.tags import operands, stamp, tag_of
from samedevice.check.simulator.rules import AUTOCAST
from samedevice.check.simulator.state import CPU

_UNSAFE = (
    "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.\n"
    "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, which are safe to autocast."
)


def cast_arguments(name: str, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    if name == "binary_cross_entropy":
        refuse(RuntimeError(_UNSAFE))
    elif name not in AUTOCAST or kwargs.get("out") is not None or kwargs.get("dtype") is not None:
        return args, kwargs
    policy, dtype = AUTOCAST.get(name, "float32"), torch.get_autocast_dtype("cuda")
    if policy == "float32" or (
        policy == "widest" and any(t.dtype is torch.float32 for t in operands(args, kwargs))
    ):
        dtype = torch.float32
    return _cast(args, dtype), {key: _cast(value, dtype) for key, value in kwargs.items()}


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_cast(item, dtype) for item in value)
    if isinstance(value, Tensor) and value.is_floating_point() and value.dtype is not torch.float64:
        tag = tag_of(value)
        if tag.device != CPU:
            stamp(value := value.to(dtype), tag)
    return value


@contextmanager
def without_cpu_autocast() -> Iterator[None]:
    """The CPU's autocast must not touch tensors that are meant to be on a GPU."""
    torch.set_autocast_enabled("cpu", False)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", True)
