"""Running a call on simulated tensors.

Nearly every call has all its operands on one device. It runs at once, and its result takes their
tag. Only a call that mixes devices is followed down to its operators, in `mixing`.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from samedevice.simulator import autocast, generators, kernels, mixing, traffic
from samedevice.simulator.api import Api, Args, Kwargs, handles
from samedevice.simulator.faults import recorded
from samedevice.simulator.state import CPU, machine
from samedevice.simulator.tags import Tag, operands, shared_tag, stamp

_MISSING_ON_CPU = re.compile("not implemented for '(Half|BFloat16)'|Unsupported dtype Half")


def compute(api: Api, args: Args, kwargs: Kwargs) -> Any:
    tensors = operands(args, kwargs)
    if not tensors:
        return api.func(*args, **kwargs)
    tag = shared_tag(tensors)
    if tag is None:
        return run(api, args, kwargs, mixing.home_tag(tensors), mixed=True)
    return run(api, args, kwargs, tag)


def run(api: Api, args: Args, kwargs: Kwargs, tag: Tag, mixed: bool = False) -> Any:
    """Run a call whose results belong to `tag`."""
    machine.journal.counts[tag.device + 1] += 1
    try:
        if api.is_ordinary and not (mixed or machine.bad_fork or _is_any_autocast_enabled()):
            result = api.func(*args, **kwargs)
        else:
            result = _run_with_care(api, args, kwargs, tag, mixed)
    except RuntimeError as error:
        if tag.device == CPU or not _MISSING_ON_CPU.search(str(error)):
            raise
        result = kernels.run_widened(api, args, kwargs, error)
    stamp(result, tag)
    return result


def _run_with_care(api: Api, args: Args, kwargs: Kwargs, tag: Tag, mixed: bool) -> Any:
    on_gpu = tag.device != CPU
    if on_gpu:
        require_working_gpu()
        if torch.is_autocast_enabled("cpu"):
            with autocast.without_cpu_autocast():
                return _run_with_care(api, args, kwargs, tag, mixed)
        if torch.is_autocast_enabled("cuda"):
            args, kwargs = autocast.cast_arguments(api.name, args, kwargs)
        kernels.check(api.name, args, kwargs)
        traffic.count_hidden(api.name, args, kwargs)
    with generators.drawing(tag.device, kwargs, api.is_random) as kwargs:
        if mixed or (on_gpu and api.rule is not None and api.rule.needs_host):
            return mixing.run_checked(api, args, kwargs, tag)
        return api.func(*args, **kwargs)


def require_working_gpu() -> None:
    if machine.bad_fork:
        raise recorded(torch.AcceleratorError("CUDA error: initialization error"))


@handles("__getitem__", "__setitem__")
def _index(api: Api, args: Args, kwargs: Kwargs) -> Any:
    tensor: Tensor = args[0]
    if type(args[1]) is not int or len(args) > 2:
        traffic.count_indexing(*args)
    tensors = operands(args, kwargs)
    tag = shared_tag(tensors)
    return run(api, args, kwargs, tag or mixing.home_tag([tensor]), mixed=tag is None)
