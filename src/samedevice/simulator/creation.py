"""Making tensors, and moving them between devices. Either gives a tensor a new origin."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import TensorBase

from samedevice.findings.frames import call_sites, is_called_by_runtime
from samedevice.simulator import calls, traffic
from samedevice.simulator.api import Api, Args, Kwargs, handles
from samedevice.simulator.devices import (
    HOST,
    another_thread_defaults_to_gpu,
    as_device,
    default_device,
    gpu_index,
    resolve,
)
from samedevice.simulator.patching import Patches
from samedevice.simulator.state import CPU, machine
from samedevice.simulator.tags import (
    PINNED,
    TAG,
    Tag,
    amend,
    begin_at,
    device_of,
    labels,
    operands,
    stamp,
    tag_of,
    tensors_in,
)


def create(api: Api, args: Args, kwargs: Kwargs) -> Any:
    """A factory: `zeros`, `randn_like`, `new_full`."""
    tensors = operands(args, kwargs)
    if api.name == "normal" and tensors_in([*args, kwargs.get("mean"), kwargs.get("std")]):
        return calls.compute(api, args, kwargs)
    follows = api.name.startswith(("new", "_")) or api.name.endswith("_like")
    models = tensors_in([kwargs.get("out"), tensors if follows else None])
    wanted, history = kwargs.get("device"), {}
    if wanted is None and models:
        device: int | None = device_of(models[0])
    else:
        wanted = default_device(api.func) if wanted is None else wanted
        device = CPU if wanted is None else resolve(wanted)
        history = {"missed_default_device": wanted is None and another_thread_defaults_to_gpu()}
        if device is not None and wanted is not None:
            kwargs = kwargs | {"device": HOST}
    if device is None:
        return api.func(*args, **kwargs)
    if not follows:  # sizes and fill values that are tensors
        traffic.count_reads(sum(device_of(t) != CPU and t.dim() == 0 for t in tensors))
    if pinned := kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
        _require_host(device)
    placeholder = Tag(device)
    result = calls.run(api, args, kwargs, placeholder)
    if isinstance(result, Tensor) and labels(result)[TAG] is placeholder:
        begin_at(result, device, api.name, **history)
        if pinned:
            labels(result)[PINNED] = True
    return result


def _require_host(device: int) -> None:
    if device != CPU:
        raise RuntimeError("Only dense CPU tensors can be pinned")


@handles("tensor", "as_tensor", "asarray", "new_tensor")
def _from_data(api: Api, args: Args, kwargs: Kwargs) -> Any:
    """Build the tensor where its data is, then move it."""
    kwargs = dict(kwargs)
    if api.name == "as_tensor" and len(args) == 3:
        kwargs["device"], args = args[-1], args[:-1]
    is_method = api.name == "new_tensor"
    given = args[1:] if is_method else args
    data = given[0] if given else kwargs.get("data", kwargs.get("obj"))
    source = device_of(data) if isinstance(data, Tensor) else CPU
    wanted = kwargs.get("device")
    if wanted is None and not is_method:
        wanted = default_device(api.func, by_type=not isinstance(data, Tensor))
    if wanted is not None:
        device = resolve(wanted)
        kwargs["device"] = wanted if device is None else HOST
    else:
        device = device_of(args[0]) if is_method else source
    if device is None:
        return api.func(*args, **kwargs)

    if isinstance(data, list | tuple) and data and isinstance(data[0], Tensor):
        traffic.count_reads(sum(device_of(item) != CPU for item in tensors_in(data)))
    pinned = kwargs.pop("pin_memory", False)
    requires_grad = source != device and kwargs.pop("requires_grad", False)
    result = api.func(*args, **kwargs)
    if source != device:
        stamp(result, Tag(source))
        result = move(result, device, api.name)
        return result.requires_grad_() if requires_grad else result
    machine.journal.counts[device + 1] += 1
    if TAG not in labels(result):
        missed = wanted is None and another_thread_defaults_to_gpu()
        begin_at(result, device, api.name, missed_default_device=missed)
    if pinned:
        _require_host(device)
        labels(result)[PINNED] = True
    return result


@handles(*(f"sparse_{kind}_tensor" for kind in ("coo", "csr", "csc", "bsr", "bsc", "compressed")))
def _from_parts(api: Api, args: Args, kwargs: Kwargs) -> Any:
    """A sparse tensor shares the memory of its indices and values, so they are moved first."""
    parts = operands(args, kwargs)
    wanted = default_device(api.func) if kwargs.get("device") is None else kwargs["device"]
    if wanted is None and parts:
        return calls.compute(api, args, kwargs)
    device = CPU if wanted is None else resolve(wanted)
    if device is None:
        return api.func(*args, **kwargs)

    def placed(value: Any) -> Any:
        if hasattr(value, "__array_interface__"):
            value = value.copy()  # the result would share a NumPy array's memory
        return move(value, device, api.name) if isinstance(value, Tensor) else value

    kwargs = {key: placed(value) for key, value in kwargs.items()} | {"device": HOST}
    return calls.run(api, tuple(map(placed, args)), kwargs, Tag(device, *call_sites(), api.name))


def move(
    tensor: Tensor, device: int, made_by: str, non_blocking: bool = False, **options: Any
) -> Tensor:
    """`Tensor.to`, between the simulator's devices."""
    source = tag_of(tensor)
    if source.device == device:
        result = TensorBase.to(tensor, **options)
        if result is not tensor:
            machine.journal.counts[device + 1] += 1
            stamp(result, source)
        return result
    calls.require_working_gpu()
    machine.journal.counts[max(device, source.device) + 1] += 1
    options["copy"] = True
    result = begin_at(TensorBase.to(tensor, HOST, **options), device, made_by)
    traffic.count_copy(result, source.device, device, non_blocking)
    if source.device == CPU:
        note_copy(tensor, result)
    elif device == CPU and non_blocking:
        labels(result)[PINNED] = True
    if result.grad_fn is not None:
        result.grad_fn.register_hook(lambda grads, _: _move_back(grads, device, source.device))
    return result


def note_copy(original: Tensor, copy: Tensor) -> None:
    """Remember that the program sent the whole of a CPU tensor to a GPU, in case it turns up again.

    `Module.to` is another matter: it puts each copy in the original's place.
    """
    is_whole = original._base is None or original._base.numel() == original.numel()
    if is_whole and not is_called_by_runtime():
        tag = tag_of(copy)
        amend(original, copied_at=tag.library or tag.origin)


def _move_back(grads: tuple[Tensor | None, ...], source: int, device: int) -> tuple[Any, ...]:
    (grad,) = grads
    if grad is None or not machine.active:
        return grads
    traffic.count_copy(grad, source, device)
    with torch._C.DisableTorchFunction():
        return (begin_at(grad.clone(), device, "backward"),)


@handles("to")
def _to(api: Api, args: Args, kwargs: Kwargs) -> Any:
    tensor, *rest = args
    options = dict(kwargs)
    other = options.pop("other", None) if "other" in options else options.pop("tensor", None)
    if other is not None:
        rest.insert(0, other)
    copy = options.pop("copy", False)
    if len(rest) > 2 and isinstance(rest[-1], bool) and isinstance(rest[-2], bool):
        copy = rest.pop()
    wanted, dtype, non_blocking, layout = _parse_to(rest, options)
    if wanted is None:
        device: int | None = device_of(tensor)
    elif rest and isinstance(rest[0], Tensor) and wanted == HOST:
        device = device_of(rest[0])
    else:
        device = resolve(wanted)
    if device is None or (device == CPU and not tensor.is_cpu):
        return api.func(*args, **kwargs)
    return move(tensor, device, "to", non_blocking, dtype=dtype, copy=copy, memory_format=layout)


def _parse_to(args: Any, kwargs: Kwargs) -> Any:
    if args and type(args[0]) is int:
        args = [as_device(args[0]), *args[1:]]
    if type(kwargs.get("device")) is int:
        kwargs = kwargs | {"device": as_device(kwargs["device"])}
    return torch._C._nn._parse_to(*args, **kwargs)


@handles("_parse_to")
def _parse_module_move(api: Api, args: Args, kwargs: Kwargs) -> Any:
    device, *rest = _parse_to(args, kwargs)
    if args and isinstance(args[0], Tensor) and (index := device_of(args[0])) != CPU:
        device = as_device(index)
    return device, *rest


@handles("device")
def _make_device(api: Api, args: Args, kwargs: Kwargs) -> Any:
    if len(args) == 1 and not kwargs and hasattr(args[0], "__index__"):
        return as_device(args[0])
    return api.func(*args, **kwargs)


@handles("cuda")
def _cuda(api: Api, args: Args, kwargs: Kwargs) -> Any:
    def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **rest: Any) -> Tensor:
        return move(tensor, gpu_index(device), "cuda", non_blocking, **rest)

    return cuda(*args, **kwargs)


@handles("cpu")
def _cpu(api: Api, args: Args, kwargs: Kwargs) -> Any:
    return move(args[0], CPU, "cpu", **kwargs) if args[0].is_cpu else api.func(*args, **kwargs)


@handles("type_as")
def _type_as(api: Api, args: Args, kwargs: Kwargs) -> Any:
    tensor, other = operands(args, kwargs)
    if not other.is_cpu:
        return api.func(*args, **kwargs)
    return move(tensor, device_of(other), "type_as", dtype=other.dtype)


def _wrapping_host_memory(make: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return begin_at(make(*args, **kwargs), CPU, make.__name__)


_WRAPPER_PARAMETERS = """strides storage_offset memory_format dtype layout device pin_memory
    requires_grad dispatch_sizes_strides_policy dispatch_device dispatch_layout
    _extra_dispatch_keys storage_size""".split()  # noqa: SIM905


def _make_wrapper(make: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if machine.real or not torch._C._is_torch_function_mode_enabled():
        return make(*args, **kwargs)  # below the simulator, which tags it when the call returns
    kwargs = dict(zip(_WRAPPER_PARAMETERS, args[2:], strict=False)) | kwargs
    device = resolve(kwargs.get("device") or HOST)
    with torch._C.DisableTorchFunction():
        if device is None:
            return make(*args[:2], **kwargs)
        return begin_at(make(*args[:2], **kwargs | {"device": HOST}), device, args[0].__name__)


def install(patches: Patches) -> None:
    """These make tensors without passing through a mode."""
    for name in ("from_numpy", "frombuffer"):
        patches.wrap(torch, name, _wrapping_host_memory)
    make = functools.partial(_make_wrapper, Tensor._make_wrapper_subclass)
    patches.set(Tensor, _make_wrapper_subclass=staticmethod(make))
