"""NCCL's process groups: gloo carries the collectives, under NCCL's name and rules."""

from __future__ import annotations

import inspect
import socket
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samedevice.check.findings.causes import Cause
from samedevice.check.patching import Patches
from samedevice.check.simulator.api import is_above_simulator
from samedevice.check.simulator.devices import physical_gpu
from samedevice.check.simulator.faults import recorded, refuse, warn
from samedevice.check.simulator.state import CPU, machine
from samedevice.check.simulator.tags import device_of, operands

_NO_NCCL = "NCCL is not simulated: gloo carries the collectives"
_TIMEOUT = timedelta(minutes=10)
_COLLECTIVES = """allreduce allreduce_coalesced reduce reduce_scatter _reduce_scatter_base
    reduce_scatter_single reduce_scatter_tensor_coalesced reduce_scatter_single_coalesced broadcast
    allgather _allgather_base all_gather_single allgather_coalesced allgather_into_tensor_coalesced
    all_gather_single_coalesced gather scatter alltoall alltoall_base all_to_all_single send recv"""
"""The methods of a process group, under the names of every version."""
_IN_PLACE = ("allreduce", "broadcast", "reduce", "send", "recv")
"""These hand their tensor's memory to NCCL as it is."""


@dataclass
class _Group:
    store: Any
    serves_cpu: bool
    has_claimed_gpu: bool = False


_groups: weakref.WeakKeyDictionary[Any, _Group] = weakref.WeakKeyDictionary()


def _new_group(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(create).bind(*args, **kwargs)
    backend = call.arguments["backend"]
    config = dist.BackendConfig(backend)
    backends = config.get_device_backend_map()
    call.arguments["device_id"] = None
    if backends.get("cuda") != "nccl":
        return create(*call.args, **call.kwargs)
    warn(Cause.NOT_SIMULATED, _NO_NCCL)
    call.arguments |= {"backend": dist.Backend("gloo"), "backend_options": None}
    group, store = create(*call.args, **call.kwargs)
    if isinstance(group, dist.ProcessGroup):  # and not the mark of a rank that is left out
        machine.memory.uses_nccl |= group.size() > 1
        world = dist.distributed_c10d._world
        world.pg_map[group], world.pg_backend_config[group] = (backend, store), str(config)
        _groups[group] = _Group(store, serves_cpu="cpu" in backends)
    return group, store


def _device_types(native: Any) -> property:
    """Collectives of objects ask this, to decide where their bytes go."""

    def get(group: Any) -> list[torch.device]:
        is_gpu_only = group in _groups and not _groups[group].serves_cpu
        return [torch.device("cuda")] if is_gpu_only else native.__get__(group)

    return property(get)


def _collective(name: str) -> Callable[..., Any]:
    def call(run: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        if group not in _groups:
            return run(group, *args, **kwargs)
        # Below the simulator, tensors have not been told their device yet.
        tensors = operands(args, kwargs) if is_above_simulator() else []
        with torch._C.DisableTorchFunction():
            _check(name, group, tensors)
            options = next((a for a in (*args, *kwargs.values()) if hasattr(a, "reduceOp")), None)
            if options is None or options.reduceOp != dist.ReduceOp.AVG:
                return run(group, *args, **kwargs)
            options.reduceOp = dist.ReduceOp.SUM  # gloo cannot average in every version
            if work := run(group, *args, **kwargs):
                work.wait()
            if name != "reduce" or group.rank() == options.rootRank:
                for total in operands(args[:1], {}):
                    mode = None if total.is_floating_point() else "trunc"
                    total.data.div_(group.size(), rounding_mode=mode)
            return work

    return call


def _check(name: str, group: Any, tensors: list[Tensor]) -> None:
    on_host = [tensor for tensor in tensors if device_of(tensor) == CPU]
    on_gpu = [tensor for tensor in tensors if device_of(tensor) != CPU]
    if on_host and on_gpu:
        message = "Tensors must be CUDA and dense"
        refuse(ValueError(message), *on_host, *on_gpu, cause=Cause.CPU_TENSOR_IN_NCCL)
    elif on_host and not _groups[group].serves_cpu:
        refuse(RuntimeError("No backend type associated with device type cpu"), *on_host)
    elif on_gpu and name in _IN_PLACE and not _is_dense(on_gpu[0]):
        refuse(ValueError("Tensors must be contiguous"), on_gpu[0], cause=Cause.NCCL_LAYOUT)
    if on_gpu and name not in ("send", "recv"):
        _claim_gpu(group, on_gpu[0])


def _is_dense(tensor: Tensor) -> bool:
    is_strided = tensor.layout is torch.strided
    return not is_strided or torch.ops.aten.is_non_overlapping_and_dense(tensor)


def _claim_gpu(group: Any, tensor: Tensor) -> None:
    """NCCL wants a GPU for each rank. Whichever of two ranks comes second finds that out."""
    state, index = _groups[group], device_of(tensor)
    if state.has_claimed_gpu:
        return
    state.has_claimed_gpu = True
    gpu = physical_gpu(index)
    key, rank = f"samedevice/{socket.gethostname()}/{gpu}", str(group.rank())
    if (first := state.store.compare_set(key, "", rank).decode()) != rank:
        message = (
            "NCCL error: invalid usage. Duplicate GPU detected : "
            f"rank {rank} and rank {first} both on CUDA device {gpu}"
        )
        raise recorded(dist.DistBackendError(message), tensor)


def _verify_parameters(verify: Callable[..., Any], group: Any, tensors: Any, *rest: Any) -> Any:
    """The first collective of `DistributedDataParallel`, whose others are made by native code."""
    if group in _groups:
        with torch._C.DisableTorchFunction():
            _check("verify", group, tensors[:1])
    return verify(group, tensors, *rest)


class _NCCLGroup:
    """A class, because programs also use it in `isinstance`."""

    def __new__(cls, store: Any, rank: int, size: int, options: Any = None) -> Any:
        warn(Cause.NOT_SIMULATED, _NO_NCCL)
        timeout = options if isinstance(options, timedelta) else _TIMEOUT
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    class Options(SimpleNamespace):
        pass


def _barrier(barrier: Callable[..., Any], *args: Any, device_ids: Any = None, **kw: Any) -> Any:
    machine.timeline.host_waits_for_current()
    with torch._C.DisableTorchFunction(), Patches() as patches:
        patches.set(torch._C, _get_accelerator=lambda: torch.device("cpu"))
        patches.set(dist.distributed_c10d, _get_object_coll_device=lambda group=None: "cpu")
        return barrier(*args, **kw)


def _without_device(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Binding a group to a GPU only makes NCCL connect sooner."""
    kwargs.pop("device_id", None)
    return create(*args, **kwargs)


def install(patches: Patches) -> None:
    patches.set(torch.cuda.nccl, is_available=lambda tensors: False, version=lambda: (2, 28, 0))
    if not dist.is_available():
        return
    for module in (dist, dist.distributed_c10d):
        patches.wrap(module, "init_process_group", _without_device)
        patches.wrap(module, "barrier", _barrier)
        patches.set(module, is_nccl_available=lambda: True, ProcessGroupNCCL=_NCCLGroup)
    patches.set(dist.distributed_c10d, default_pg_nccl_timeout=_TIMEOUT)
    patches.wrap(dist.distributed_c10d, "_new_process_group_helper", _new_group)
    patches.wrap(dist, "_verify_params_across_processes", _verify_parameters)
    patches.set(dist.ProcessGroup, _device_types=_device_types(dist.ProcessGroup._device_types))
    for name in _COLLECTIVES.split():
        if hasattr(dist.ProcessGroup, name):
            patches.wrap(dist.ProcessGroup, name, _collective(name))
