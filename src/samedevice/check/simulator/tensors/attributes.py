"""What a simulated tensor says about itself, and what it refuses to show the host."""

from __future__ import annotations

from typing import Any

from samedevice.check.simulator.core import calls, traffic
from samedevice.check.simulator.core.api import Api, Args, Kwargs, handles
from samedevice.check.simulator.core.devices import GPUS
from samedevice.check.simulator.core.faults import refuse
from samedevice.check.simulator.core.tags import (
    PINNED,
    begin_at,
    device_name,
    device_of,
    labels,
    tag_of,
    type_name,
)
from samedevice.check.simulator.state import CPU
from samedevice.check.simulator.tensors.moves import move


@handles("device.__get__")
def _device(api: Api, args: Args, kwargs: Kwargs) -> Any:
    index = tag_of(args[0]).device
    return api.func(*args) if index == CPU else GPUS[index]


@handles("is_cuda.__get__")
def _is_cuda(api: Api, args: Args, kwargs: Kwargs) -> Any:
    return device_of(args[0]) != CPU or api.func(*args)


@handles("is_cpu.__get__")
def _is_cpu(api: Api, args: Args, kwargs: Kwargs) -> Any:
    return device_of(args[0]) == CPU and api.func(*args)


@handles("get_device")
def _get_device(api: Api, args: Args, kwargs: Kwargs) -> Any:
    return max(device_of(args[0]), api.func(*args))


@handles("numpy")
def _numpy(api: Api, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if (index := device_of(tensor)) != CPU:
        if not kwargs.get("force"):
            advice = "Use Tensor.cpu() to copy the tensor to host memory first."
            message = f"can't convert {device_name(index)} device type tensor to numpy. {advice}"
            refuse(TypeError(message), tensor)
        return move(tensor.detach(), CPU, "numpy").numpy(force=True)
    return api.func(*args, **kwargs)


@handles("tolist")
def _tolist(api: Api, args: Args, kwargs: Kwargs) -> Any:
    traffic.count_copy(args[0], device_of(args[0]), CPU)
    return api.func(*args)


@handles("apply_", "map_", "map2_")
def _python_loop(api: Api, args: Args, kwargs: Kwargs) -> Any:
    if device_of(args[0]) != CPU:
        refuse(TypeError(f"{api.name} is only implemented on CPU tensors"), args[0])
    return api.func(*args, **kwargs)


@handles("pin_memory")
def _pin_memory(api: Api, args: Args, kwargs: Kwargs) -> Any:
    tensor = args[0]
    if device_of(tensor) != CPU:
        message = f"cannot pin '{type_name(tensor)}' only dense CPU tensors can be pinned"
        refuse(RuntimeError(message), tensor)
        return tensor
    if PINNED in labels(tensor):
        return tensor
    calls.require_working_gpu()
    pinned = begin_at(tensor.clone(), CPU, "pin_memory")
    labels(pinned)[PINNED] = True
    return pinned


@handles("is_pinned")
def _is_pinned(api: Api, args: Args, kwargs: Kwargs) -> Any:
    return PINNED in labels(args[0])


@handles("record_stream")
def _record_stream(api: Api, args: Args, kwargs: Kwargs) -> Any:
    if device_of(args[0]) == CPU:
        message = "Could not run 'aten::record_stream' with arguments from the 'CPU' backend."
        refuse(NotImplementedError(message), args[0])
