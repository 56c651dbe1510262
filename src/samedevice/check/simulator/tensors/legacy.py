"""`torch.FloatTensor`, `torch.cuda.FloatTensor`, `Tensor.type` and the default tensor type."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction

from samedevice.check.simulator.core.api import Api, Args, Kwargs, handles, is_above_simulator
from samedevice.check.simulator.core.devices import as_device, current_gpu, resolve
from samedevice.check.simulator.core.faults import refuse
from samedevice.check.simulator.core.tags import TAG, begin_at, device_of, labels, type_name
from samedevice.check.simulator.patching import Patches
from samedevice.check.simulator.state import CPU, machine
from samedevice.check.simulator.tensors import parameters
from samedevice.check.simulator.tensors.moves import move

_KINDS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_NATIVE = {f"{kind}Tensor": getattr(torch, f"{kind}Tensor") for kind in _KINDS}
_C_TYPES = {torch.float32: "float", torch.float64: "double", torch.int64: "long int"}


class TensorType(type):
    """A stand-in for one legacy type. Calls to the real ones pass through no mode."""

    native: Any
    is_cuda: bool

    def __call__(cls, *args: Any, **kwargs: Any) -> Tensor:
        if not machine.active or machine.real:
            tensor = cls.native(*args, **kwargs)
            return begin_at(tensor, CPU, cls.__name__) if machine.active else tensor
        kind = "cuda" if cls.is_cuda else "cpu"
        return _construct(cls.native, cls.__name__, kind, cls.dtype, args, kwargs)

    @property
    def __name__(cls) -> str:  # type: ignore[override]
        return cls.__qualname__

    def __instancecheck__(cls, value: object) -> bool:
        if not isinstance(value, cls.native):
            return False
        return not machine.active or (device_of(value) != CPU) == cls.is_cuda

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.native, name)


def _construct(
    make: Callable[..., Tensor],
    name: str,
    home: Any,
    dtype: torch.dtype,
    args: Args,
    kwargs: Kwargs,
) -> Tensor:
    """Run a legacy constructor, which serves only the kind of device that `home` is."""
    home, options = as_device(home), {k: v for k, v in kwargs.items() if k != "device"}
    wanted = home if kwargs.get("device") is None else as_device(kwargs["device"])
    if wanted.type != home.type:
        message = f"legacy constructor expects device type: {home.type} but device type: "
        refuse(RuntimeError(f"{message}{wanted.type} was passed"))
    if args and isinstance(args[0], Tensor) and (device_of(args[0]) == CPU) != (home.type == "cpu"):
        expected = f"TensorOptions(dtype={_C_TYPES.get(dtype, dtype)}, device={home.type}, "
        message = f"expected {expected}layout=Strided, requires_grad=false (default))"
        refuse(TypeError(f"{message} (got {type_name(args[0])})"), args[0])
    with DisableTorchFunction():
        tensor, device = make(*args, **options), resolve(wanted)
        if TAG in labels(tensor) or device is None:
            return tensor  # an alias of its argument
        if device == CPU or all(isinstance(size, int | torch.Size) for size in args):
            return begin_at(tensor, device, name)
        return move(tensor, device, name)


@handles("new")
def _new(api: Api, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    home = tensor.device if device_of(tensor) == CPU else device_of(tensor)
    return _construct(
        functools.partial(api.func, tensor), "new", home, tensor.dtype, args[1:], kwargs
    )


def _stand_in(module: Any, name: str) -> TensorType:
    is_cuda = module is torch.cuda
    fields = {"__module__": module.__name__, "__qualname__": name, "native": _NATIVE[name]}
    # The native `Tensor.type` reads this name, on a real GPU and once a simulation has ended.
    return TensorType(f"torch.{name}", (), fields | {"is_cuda": is_cuda})


def _qualified(kind: Any) -> str:
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"


@handles("type")
def _type(api: Api, args: Args, kwargs: Kwargs) -> Any:
    def convert(tensor: Tensor, dtype: Any = None, non_blocking: bool = False, **rest: Any) -> Any:
        if dtype is None:
            return type_name(tensor)
        device = device_of(tensor)
        if not isinstance(dtype, torch.dtype):
            module, _, name = _qualified(dtype).rpartition(".")
            if name == "Tensor":
                wants_gpu, dtype = machine.default_type_on_gpu, torch.get_default_dtype()
            elif name in _NATIVE:
                wants_gpu, dtype = ".cuda" in module, _NATIVE[name].dtype
            else:
                return api.func(*args, **kwargs)
            if wants_gpu != (device != CPU):
                device = current_gpu() if wants_gpu else CPU
        return move(tensor, device, "type", non_blocking, dtype=dtype, **rest)

    return convert(*args, **kwargs)


def _set_default_type(set_type: Callable[[Any], None], kind: Any) -> None:
    """Unlike the default device, the default type holds in every thread."""
    is_stand_in = isinstance(kind, TensorType)
    set_type(kind.native if is_stand_in else kind)
    machine.default_type_on_gpu = is_stand_in and kind.is_cuda


def _after_construction(tensor: Tensor, *args: Any, **kwargs: Any) -> None:
    """`torch.Tensor(...)` and `nn.Parameter(...)` pass through no mode either."""
    if not is_above_simulator():
        return
    with DisableTorchFunction():
        if isinstance(tensor, torch.nn.Parameter):
            parameters.note_new(tensor)
        elif TAG not in labels(tensor):
            begin_at(tensor, current_gpu() if machine.default_type_on_gpu else CPU, "Tensor")


def watch_constructors(patches: Patches) -> None:
    patches.set(Tensor, __init__=_after_construction)
    patches.set(torch, **{name: _stand_in(torch, name) for name in _NATIVE})
    patches.wrap(torch._C, "_set_default_tensor_type", _set_default_type)


def install(patches: Patches) -> None:
    patches.set(torch.cuda, **{name: _stand_in(torch.cuda, name) for name in _NATIVE})
