"""Replacements for the GPU's libraries: cuDNN, fused attention, peer copies and NCCL."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda as backends
from torch.backends.cudnn import rnn
from torch.nn.attention import SDPBackend, sdpa_kernel

from samedevice.check.findings.causes import Cause
from samedevice.check.simulator import calls
from samedevice.check.simulator.api import Api, Args, Kwargs, handles
from samedevice.check.simulator.capture import use_library
from samedevice.check.simulator.faults import refuse, warn
from samedevice.check.simulator.patching import Patches
from samedevice.check.simulator.state import CPU, machine
from samedevice.check.simulator.tags import TAG, device_of, labels, operands, tag_of

_NO_SECOND_DERIVATIVE = (
    "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is not "
    "supported for CuDNN RNNs due to limitations in the CuDNN API."
)
_NO_NCCL = "NCCL is not simulated: gloo carries the collectives"


@handles("lstm", "gru", "rnn_tanh", "rnn_relu")
def _recurrent(api: Api, args: Args, kwargs: Kwargs) -> Any:
    is_packed = len(args) > 3 and isinstance(args[3], list | tuple)
    if is_packed:  # its batch sizes stay on the CPU; without them it reads like any other call
        api, args = _with_batch_sizes(api, args[1]), (args[0], *args[2:])
    uses_cudnn = torch.backends.cudnn.enabled and device_of(args[0]) != CPU
    uses_cudnn &= not torch.jit.is_tracing()  # a trace would record the guards below
    if uses_cudnn and torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active():
        training = args[6] if len(args) > 6 else kwargs["train"]
        args = (*_guarded(args[:3], training), *args[3:])
    return calls.compute(api, args, kwargs)


def _with_batch_sizes(api: Api, batch_sizes: Tensor) -> Api:
    if device_of(batch_sizes) != CPU:
        refuse(RuntimeError("Expected batch_sizes to be on CPU"), batch_sizes)
    return replace(api, func=lambda data, *rest, **kw: api.func(data, batch_sizes, *rest, **kw))


def _guarded(values: Any, training: bool) -> Any:
    if isinstance(values, list | tuple):
        return [_guarded(value, training) for value in values]
    return _CudnnOperand.apply(values, training) if values.requires_grad else values


class _CudnnOperand(torch.autograd.Function):
    """The identity, with cuDNN's limits on the way back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, training: bool) -> Tensor:
        ctx.training = training
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        if machine.active and not ctx.training:
            refuse(RuntimeError("cudnn RNN backward can only be called in training mode"))
        return (_CudnnGradient.apply(grad) if grad.requires_grad else grad), None


class _CudnnGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        if machine.active:
            refuse(NotImplementedError(_NO_SECOND_DERIVATIVE))
        return grad


@handles("scaled_dot_product_attention")
def _attention(api: Api, args: Args, kwargs: Kwargs) -> Any:
    query = operands(args, kwargs)[0]
    if device_of(query) == CPU or backends.math_sdp_enabled():
        return calls.compute(api, args, kwargs)
    # Only fused kernels are allowed. Of CUDA's, just the memory-efficient one takes float32.
    is_narrow = query.element_size() == 2 or torch.is_autocast_enabled("cuda")
    takes_float32 = query.dtype is torch.float32 and backends.mem_efficient_sdp_enabled()
    if not (is_narrow or takes_float32):
        refuse(
            RuntimeError("No available kernel. Aborting execution."),
            query,
            cause=Cause.NO_CUDA_KERNEL,
        )
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return calls.compute(api, args, kwargs)


def _flatten_weights(weights: list[Tensor], *layout: Any) -> Tensor:
    """Move a recurrent layer's weights into one new buffer, keeping the tensors that they are."""
    use_library("cudnn", device_of(weights[0]))
    # Each is aligned as an allocation is, so that the CPU's kernels round as they did before.
    sizes = [weight.numel() + -weight.numel() % 64 for weight in weights]
    buffer = weights[0].new_zeros(sum(sizes))
    labels(buffer)[TAG] = tag_of(weights[0])
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        for weight, part in zip(weights, buffer.split(sizes), strict=True):
            weight.set_(part[: weight.numel()].view_as(weight).copy_(weight))
    return buffer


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
            warn(Cause.NOT_SIMULATED, _NO_NCCL)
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
        warn(Cause.NOT_SIMULATED, _NO_NCCL)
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

    cudnn = getattr(torch.backends.cudnn, "m", torch.backends.cudnn)
    patches.set(cudnn, is_available=lambda: True, version=lambda: 90000, _init=lambda: True)
    patches.set(
        torch,
        _use_cudnn_rnn_flatten_weight=lambda: True,
        _cudnn_rnn_flatten_weight=_flatten_weights,
    )
    patches.set(rnn, get_cudnn_mode=lambda mode: mode)
