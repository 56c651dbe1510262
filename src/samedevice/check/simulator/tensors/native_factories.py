"""Functions that make tensors without passing through any mode, and so are wrapped."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samedevice.check.simulator.core.api import is_above_simulator
from samedevice.check.simulator.core.devices import HOST, resolve
from samedevice.check.simulator.core.tags import begin_at, device_of, tensors_in
from samedevice.check.simulator.patching import Patches
from samedevice.check.simulator.state import CPU, machine


def _wrapping_host_memory(make: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    tensor = make(*args, **kwargs)
    return begin_at(tensor, CPU, make.__name__) if is_above_simulator() else tensor


_WRAPPER_PARAMETERS = """strides storage_offset memory_format dtype layout device pin_memory
    requires_grad dispatch_sizes_strides_policy dispatch_device dispatch_layout
    _extra_dispatch_keys storage_size""".split()  # noqa: SIM905


def _make_wrapper(make: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if machine.real or not is_above_simulator():
        return make(*args, **kwargs)
    kwargs = dict(zip(_WRAPPER_PARAMETERS, args[2:], strict=False)) | kwargs
    device = resolve(kwargs.get("device") or HOST)
    with torch._C.DisableTorchFunction():
        if device is None:
            return make(*args[:2], **kwargs)
        return begin_at(make(*args[:2], **kwargs | {"device": HOST}), device, args[0].__name__)


def _make_nested(make: Callable[..., Tensor], *args: Any, device: Any = None, **kw: Any) -> Tensor:
    """A strided nested tensor, which goes where its first part is."""
    parts = tensors_in(args)
    index = resolve(device) if device is not None else device_of(parts[0]) if parts else CPU
    if index is None or machine.real:
        return make(*args, device=device, **kw)
    return begin_at(make(*args, device=HOST, **kw), index, "nested_tensor")


def install(patches: Patches) -> None:
    for name in ("from_numpy", "frombuffer"):
        patches.wrap(torch, name, _wrapping_host_memory)
    patches.wrap(torch.nested._nested, "nested_tensor", _make_nested)
    make = functools.partial(_make_wrapper, Tensor._make_wrapper_subclass)
    patches.set(Tensor, _make_wrapper_subclass=staticmethod(make))
