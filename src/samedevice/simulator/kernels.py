"""Where CUDA's kernels differ from the CPU's, even with every tensor on one GPU."""

from __future__ import annotations

import re
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from samedevice.findings.causes import Cause
from samedevice.simulator import rules
from samedevice.simulator.api import Api, Args, Kwargs
from samedevice.simulator.faults import refuse, warn
from samedevice.simulator.state import CPU, machine
from samedevice.simulator.tags import device_of, operands, tensors_in, type_name

_HALVES = (torch.float16, torch.bfloat16)
_MISSING_ON_CPU = re.compile("not implemented for '(Half|BFloat16)'|Unsupported dtype Half")
_NODES_SEARCHED = 4  # a function's result may be a view or a reduction of its kernel's


def may_lack_kernel(name: str, args: Args, kwargs: Kwargs) -> bool:
    """A quick test. `require_kernel` decides, for each operator that the function is made of."""
    if name not in rules.MAY_LACK_KERNEL:
        return False
    is_integer = any(_is_integer(tensor) for tensor in operands(args, kwargs)[:1])
    return is_integer or name in rules.NO_HALF_KERNEL or name in rules.NO_KERNEL


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def require_kernel(name: str, tensors: list[Tensor]) -> None:
    if name in rules.NO_KERNEL or name.startswith("_histogramdd"):
        message = f"Could not run 'aten::{name}' with arguments from the 'CUDA' backend."
        refuse(NotImplementedError(message), *tensors)
    elif name in rules.NO_INTEGER_KERNEL and all(map(_is_integer, tensors)):
        _refuse_type(rules.NO_INTEGER_KERNEL[name], tensors)
    elif name in rules.NO_HALF_KERNEL and tensors[0].dtype in _HALVES:
        _refuse_type(rules.NO_HALF_KERNEL[name], tensors)


def _refuse_type(kernel: str, tensors: list[Tensor]) -> None:
    kind = type_name(tensors[0]).rpartition(".")[2].removesuffix("Tensor")
    refuse(NotImplementedError(f"\"{kernel}\" not implemented for '{kind}'"), *tensors)


def is_library_convolution(args: Args) -> bool:
    """Whether cuDNN or oneDNN would be asked. Their checks have words of their own."""
    if len({device_of(tensor) == CPU for tensor in tensors_in(args[:3])}) == 1:
        return False
    if device_of(args[0]) != CPU:
        return torch.backends.cudnn.enabled
    return "Mkldnn" in str(torch._C._select_conv_backend(*args))


def is_missing_on_cpu(error: Exception) -> bool:
    return bool(_MISSING_ON_CPU.search(str(error))) and "_cuda" not in str(error)


def run_widened(api: Api, args: Args, kwargs: Kwargs, error: Exception) -> Any:
    """Compute in float32 what only CUDA can compute in half precision."""
    half = next((t.dtype for t in operands(args, kwargs) if t.dtype in _HALVES), None)
    if half is None or api.name.endswith("_") or "out" in kwargs:
        raise error
    warn(Cause.NOT_SIMULATED, f"the CPU has no {half} kernel for `{api.name}`; float32 stands in")

    def convert(values: Any, types: tuple[torch.dtype, ...], dtype: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda t: t.to(dtype) if t.dtype in types else t, values)

    args, kwargs = convert((args, kwargs), _HALVES, torch.float32)
    return convert(api.func(*args, **kwargs), (torch.float32,), half)


def require_determinism(name: str, result: Any) -> None:
    """After a call under `torch.use_deterministic_algorithms(True)`."""
    if name in rules.NONDETERMINISTIC:
        _object_to(rules.NONDETERMINISTIC[name])
    node = next((tensor.grad_fn for tensor in tensors_in([result]) if tensor.grad_fn), None)
    for _ in range(_NODES_SEARCHED):
        if node is None or "samedevice" in node.metadata:
            return
        node.metadata["samedevice"] = True
        if kernel := rules.NONDETERMINISTIC_BACKWARD.get(node.name()):
            node.register_prehook(lambda _, kernel=kernel: _object_to(kernel))
        node = node.next_functions[0][0] if node.next_functions else None


def _object_to(kernel: str) -> None:
    if machine.active and torch.are_deterministic_algorithms_enabled():
        message = (
            f"{kernel} does not have a deterministic implementation, but you set "
            "'torch.use_deterministic_algorithms(True)'."
        )
        if torch.is_deterministic_algorithms_warn_only_enabled():
            warnings.warn(message, stacklevel=2)
        else:
            refuse(RuntimeError(message))
