"""Running a call on simulated tensors.

Nearly every call has all its operands on one device. It runs at once, and its result takes their
tag. Only a call that mixes devices is followed down to its operators, in `mixing`.
"""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_deterministic_algorithms, _is_any_autocast_enabled

from samedevice.check.findings.frames import callers
from samedevice.check.simulator.core import autocast, generators, kernels, mixing, traffic
from samedevice.check.simulator.core.api import Api, Args, Kwargs, handles
from samedevice.check.simulator.core.capture import use_library
from samedevice.check.simulator.core.faults import recorded
from samedevice.check.simulator.core.tags import Tag, operands, shared_tag, stamp, tensors_in
from samedevice.check.simulator.state import CPU, machine


def compute(api: Api, args: Args, kwargs: Kwargs) -> Any:
    tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
    if not tensors:
        return api.func(*args, **kwargs)
    tag = shared_tag(tensors)
    if tag is None:
        return run(api, args, kwargs, mixing.home_tag(tensors), mixed=True)
    return run(api, args, kwargs, tag)


def run(api: Api, args: Args, kwargs: Kwargs, tag: Tag, mixed: bool = False) -> Any:
    """Run a call whose results belong to `tag`."""
    machine.journal.counts[tag.device + 1] += 1
    if api.library and tag.device != CPU:
        use_library(api.library, tag.device)
    try:
        if mixed or api.is_random or (tag.device != CPU and _needs_care(api, args, kwargs)):
            result = _run_with_care(api, args, kwargs, tag, mixed)
        else:
            result = api.func(*args, **kwargs)
    except RuntimeError as error:
        if tag.device == CPU or not kernels.is_missing_on_cpu(api.name, error):
            raise
        result = kernels.run_widened(api, args, kwargs, error)
    stamp(result, tag)
    return result


def _needs_care(api: Api, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call with every operand on one GPU could go otherwise than on the CPU."""
    return (
        api.is_special
        or (api.depends_on_types and not _is_float32(args))
        or (bool(kwargs) and not traffic.NUMBER_KEYWORDS.isdisjoint(kwargs))
        or _is_any_autocast_enabled()
        or _get_deterministic_algorithms()
        or machine.bad_fork
    )


def _is_float32(args: Args) -> bool:
    return bool(args) and getattr(args[0], "dtype", None) is torch.float32


def running_tag() -> Tag | None:
    """The tag of the innermost call in progress, looked up so that calls need not record it."""
    frames = (frame for frame in callers(sys._getframe()) if frame.f_code is run.__code__)
    return next((frame.f_locals["tag"] for frame in frames), None)


def _run_with_care(api: Api, args: Args, kwargs: Kwargs, tag: Tag, judged: bool) -> Any:
    on_gpu = tag.device != CPU
    if on_gpu:
        require_working_gpu()
        if torch.is_autocast_enabled("cpu"):
            with autocast.without_cpu_autocast():
                return _run_with_care(api, args, kwargs, tag, judged)
        if torch.is_autocast_enabled("cuda"):
            args, kwargs = autocast.cast_arguments(api.name, args, kwargs)
        traffic.count_hidden(api.name, args, kwargs)
        judged = judged or kernels.may_lack_kernel(api.name, args, kwargs)
        if api.needs_host:  # a foreach call is given only lists, as a rule
            judged = judged or any(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
    with generators.drawing(tag.device, kwargs) if api.is_random else nullcontext(kwargs) as kwargs:
        result = mixing.run_judged(api, args, kwargs, tag) if judged else api.func(*args, **kwargs)
    if on_gpu and _get_deterministic_algorithms():
        kernels.require_determinism(api.name, result)
    return result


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
