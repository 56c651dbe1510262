"""Recognising a cause from the words of PyTorch's error, simulated or real."""

from __future__ import annotations

import re
from collections.abc import Callable

import torch

from samedevice.check.findings.causes import Cause
from samedevice.check.findings.frames import Stack
from samedevice.check.findings.naming import Path, tensors_under

_SYMPTOMS = {
    Cause.NO_CUDA_KERNEL: (r'cuda\w*" not implemented for',),
    Cause.NOT_SIMULATED: (
        "samedevice cannot simulate",
        "Torch not compiled with CUDA enabled",
        "not linked with support for cuda",
        "without ATen_cuda library",
        "Cannot access accelerator device",
        "Found no NVIDIA driver",
        "CUDA driver version is insufficient",
        r"Could not run '(?!aten::).*' with arguments from the 'CPU' backend",
        r"Could not run 'aten::.*' with arguments from the '\w*CUDA' backend",
        r"lib(cuda|cudart|nvidia-ml)\.so",
        "NVML Shared Library Not Found",
        "0 active drivers",
        r"must be (a CUDA tensor|on (a )?CUDA)|is_cuda\(\) to be true",
    ),
    Cause.NUMPY_ON_GPU: ("device type tensor to numpy", "Unsupported device in DLTensor"),
    Cause.WRONG_GENERATOR: ("device type for generator but found",),
    Cause.PINNING_GPU_TENSOR: ("only dense CPU tensors can be pinned",),
    Cause.MUST_BE_ON_CPU: (
        "should be a 1D CPU int64 tensor",
        "to be on (the )?(CPU|cpu)",
        "RNG state must be a torch.ByteTensor",
        "only implemented on CPU tensors",
    ),
    Cause.GRADIENT_DEVICE: (
        "invalid gradient at index .* expected device",
        "assign a gradient with",
    ),
    Cause.MOVED_LEAF: ("can't optimize a non-leaf Tensor",),
    Cause.OPTIMIZER_OPTION: ("as a Tensor is not supported for capturable=False",),
    Cause.LEGACY_CONSTRUCTOR: ("legacy constructor expects device", r"expected TensorOptions\("),
    Cause.CUDA_AFTER_FORK: ("CUDA in forked subprocess", "CUDA error: initialization error"),
    Cause.NO_SUCH_GPU: (
        "invalid device ordinal",
        "Invalid device id",
        "No CUDA GPUs are available",
        "Attempting to deserialize object on (a )?CUDA device",
    ),
    Cause.NONDETERMINISTIC: ("does not have a deterministic implementation",),
    Cause.UNSAFE_AUTOCAST: ("are unsafe to autocast",),
    Cause.CUDNN_RNN: ("cudnn RNN backward can only", "derivative for '_cudnn_rnn_backward'"),
    Cause.WAIT_DURING_CAPTURE: ("when stream is capturing",),
    Cause.KEPT_AUTOGRAD_GRAPH: ("legacy stream depend on a capturing", "stale reference to the"),
    Cause.NOT_CAPTURABLE: (
        "(during|Attempting) (CUDA graph|stream) capture",
        "must be captured on a non-default stream",
        "generator not in capture mode",
    ),
    Cause.DEVICE_MISMATCH: (
        "(on|at) the same device",
        "module must have its parameters and buffers on device",
        r"Input type \(.*\) and weight type \(.*\) should be the same",
    ),
}
_PATTERNS = {cause: re.compile("|".join(phrases)) for cause, phrases in _SYMPTOMS.items()}


def cause_of(error: BaseException) -> Cause | None:
    lines = str(error).strip().splitlines() or [""]
    message = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    if "Input type (" in message and "cuda" not in message:
        return None  # the same words report a mix of dtypes
    return next((cause for cause, pattern in _PATTERNS.items() if pattern.search(message)), None)


def tensors_behind(
    cause: Cause, stack: Stack, on_gpu: Callable[[torch.Tensor], bool]
) -> list[torch.Tensor]:
    """The tensors that a check written in Python objected to, found among its variables."""
    if not stack:
        return []
    variables = [value for value in stack[-1][0].f_locals.values() if torch.is_tensor(value)]
    if cause is Cause.MOVED_LEAF:
        return [tensor for tensor in variables if not tensor.is_leaf]
    if cause is Cause.OPTIMIZER_OPTION:
        owners = (frame.f_locals.get("self") for frame, _ in stack)
        options = [
            value
            for owner in owners
            if isinstance(owner, torch.optim.Optimizer)
            for group in owner.param_groups
            for key, value in group.items()
            if key != "params"
        ]
        return [tensor for _, tensor in tensors_under((Path(""), options)) if on_gpu(tensor)]
    return variables if cause is Cause.DEVICE_MISMATCH else []
