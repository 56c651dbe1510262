"""Where CUDA's kernels differ from the CPU's, even with every tensor on one GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from samedevice.simulator import rules
from samedevice.simulator.api import Api, Args, Kwargs
from samedevice.simulator.faults import refuse
from samedevice.simulator.tags import operands, type_name

_NARROW_TYPES = (torch.float16, torch.bfloat16)


def check(name: str, args: Args, kwargs: Kwargs) -> None:
    if name in rules.NO_INTEGER_KERNEL:
        first, *rest = operands(args, kwargs)
        if not (first.is_floating_point() or first.is_complex()):
            kind = type_name(first).rpartition(".")[2].removesuffix("Tensor")
            message = f"\"{rules.NO_INTEGER_KERNEL[name]}\" not implemented for '{kind}'"
            refuse(NotImplementedError(message), first, *rest)


def run_widened(api: Api, args: Args, kwargs: Kwargs, error: Exception) -> Any:
    """Compute in float32 what only CUDA can compute in half precision."""
    narrow = next((t.dtype for t in operands(args, kwargs) if t.dtype in _NARROW_TYPES), None)
    if narrow is None or api.name.endswith("_") or "out" in kwargs:
        raise error

    def convert(values: Any, types: tuple[torch.dtype, ...], dtype: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda t: t.to(dtype) if t.dtype in types else t, values)

    args, kwargs = convert((args, kwargs), _NARROW_TYPES, torch.float32)
    return convert(api.func(*args, **kwargs), (torch.float32,), narrow)
