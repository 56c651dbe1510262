"""Making tensors: on which device they go, and the line where they begin."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from samedevice.check.findings.frames import call_sites
from samedevice.check.simulator.core import calls, traffic
from samedevice.check.simulator.core.api import Api, Args, Kwargs, handles
from samedevice.check.simulator.core.devices import (
    HOST,
    another_thread_defaults_to_gpu,
    default_device,
    resolve,
)
from samedevice.check.simulator.core.tags import (
    PINNED,
    TAG,
    Tag,
    begin_at,
    device_of,
    labels,
    operands,
    stamp,
    tensors_in,
)
from samedevice.check.simulator.state import CPU, machine
from samedevice.check.simulator.tensors.moves import move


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
