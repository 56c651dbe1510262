"""Copies between GPUs for `DataParallel`, and a stand-in for NCCL."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from samedevice.check.findings.causes import Cause
from samedevice.check.simulator.core.faults import warn
from samedevice.check.simulator.patching import Patches

NO_NCCL = "NCCL is not simulated: gloo carries the collectives"


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(device) for device in devices]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], buffer_size: int
) -> list[list[Tensor]]:
    if any(tensor.get_device() != devices[0] for tensor in tensors):
        raise RuntimeError("All tensors must be on devices[0]: " + str(devices[0]))
    return [[tensor.to(device) for tensor in tensors] for device in devices]


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[Tensor]:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    pairs = zip(chunks, devices, strict=False)
    return [chunk.to(device, non_blocking=True) for chunk, device in pairs]


def _gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    device = "cpu" if destination == -1 else destination
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def _on_gloo(position: int) -> Callable[..., Any]:
    def create_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        backend = args[position] if len(args) > position else kwargs.get("backend")
        if "nccl" in str(backend).lower():
            warn(Cause.NOT_SIMULATED, NO_NCCL)
        if "nccl" in str(backend).lower() or (backend is None and position == 0):
            if len(args) > position:
                args = (*args[:position], "gloo", *args[position + 1 :])
            else:
                kwargs["backend"] = "gloo"
            kwargs.pop("pg_options", None)
        kwargs.pop("device_id", None)
        return original(*args, **kwargs)

    return create_group


class _NCCLGroup:
    """A class, because programs also use it in `isinstance`."""

    def __new__(cls, store: Any, rank: int, size: int, options: Any = None) -> Any:
        warn(Cause.NOT_SIMULATED, NO_NCCL)
        timeout = options if isinstance(options, timedelta) else timedelta(minutes=10)
        return torch.distributed.ProcessGroupGloo(store, rank, size, timeout)

    class Options(SimpleNamespace):
        pass


def _barrier(barrier: Callable[..., Any], *args: Any, device_ids: Any = None, **kw: Any) -> Any:
    with torch._C.DisableTorchFunction(), Patches() as patches:
        patches.set(torch._C, _get_accelerator=lambda: torch.device("cpu"))
        return barrier(*args, **kw)


def install(patches: Patches) -> None:
    patches.set(
        torch._C,
        _broadcast=_broadcast,
        _broadcast_coalesced=_broadcast_coalesced,
        _scatter=_scatter,
        _gather=_gather,
    )
    patches.set(torch.cuda.nccl, is_available=lambda tensors: False, version=lambda: (2, 28, 0))
    patches.set(torch.nn.parallel._functions, _streams=None)
    if torch.distributed.is_available():
        for module in (torch.distributed, torch.distributed.distributed_c10d):
            patches.wrap(module, "init_process_group", _on_gloo(0))
            patches.wrap(module, "new_group", _on_gloo(2))
            patches.wrap(module, "barrier", _barrier)
            patches.set(module, is_nccl_available=lambda: True)
        patches.set(torch.distributed, ProcessGroupNCCL=_NCCLGroup)
