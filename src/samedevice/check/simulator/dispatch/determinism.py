"""What `torch.use_deterministic_algorithms(True)` forbids on a GPU."""

from __future__ import annotations

import os
import warnings
from typing import Any

import torch
from torch import Tensor

from samedevice.check.simulator import rules
from samedevice.check.simulator.faults import refuse
from samedevice.check.simulator.registry import Call
from samedevice.check.simulator.state import machine
from samedevice.check.simulator.tags import tensors_in
from samedevice.check.simulator.versions import TORCH

_NODES_SEARCHED = 4  # a function's result may be a view or a reduction of its kernel's
_FIXED_IN = {
    "reflection_pad2d_backward_cuda": (2, 7),
    "upsample_bicubic2d_backward_out_cuda": (2, 15),
    "ctc_loss_backward_gpu": (2, 16),
    "median CUDA with indices output": (2, 16),
    "kthvalue CUDA": (2, 10),
}
_NO_WORKSPACE = (
    "Deterministic behavior was enabled with either `torch.use_deterministic_algorithms(True)` or "
    "`at::Context::setDeterministicAlgorithms(true)`, but this operation is not deterministic "
    "because it uses CuBLAS and you have CUDA >= 10.2. To enable deterministic behavior in this "
    "case, you must set an environment variable before running your PyTorch application: "
    "CUBLAS_WORKSPACE_CONFIG=:4096:8 or CUBLAS_WORKSPACE_CONFIG=:16:8."
)
_ALWAYS_THROUGH_BLAS = ("mm", "mv", "bmm", "baddbmm", "matmul", "linalg_matmul")


def require(call: Call, result: Any) -> None:
    """After a call with deterministic algorithms on."""
    if kernel := rules.NONDETERMINISTIC.get(call.name) or _with_these_arguments(call, result):
        _alert(kernel)
    if TORCH < (2, 10) and os.environ.get("CUBLAS_WORKSPACE_CONFIG") not in (":4096:8", ":16:8"):
        _require_workspace(call, result)
    if not torch.is_grad_enabled():  # and asking for the grad_fn of a view written now would raise
        return
    node: Any = next((tensor.grad_fn for tensor in tensors_in([result]) if tensor.grad_fn), None)
    for _ in range(_NODES_SEARCHED):
        if node is None or "samedevice" in node.metadata:
            return
        node.metadata["samedevice"] = True
        kernel = rules.NONDETERMINISTIC_BACKWARD.get(node.name())
        if kernel := kernel or _backward_with_these_arguments(node):
            node.register_prehook(lambda _, kernel=kernel: _alert(kernel))
        node = node.next_functions[0][0] if node.next_functions else None


def _with_these_arguments(call: Call, result: Any) -> str | None:
    name = call.name.removesuffix("_")
    if name in ("nll_loss_nd", "nll_loss2d", "cross_entropy_loss"):
        has_classes = not call.get(1, "target").is_floating_point()
        is_reduced = call.input.dim() > 2 and result.dim() == 0
        return "nll_loss2d_forward_out_cuda_template" if has_classes and is_reduced else None
    if name in ("median", "nanmedian") and not isinstance(result, Tensor):
        return "median CUDA with indices output"
    if name == "kthvalue":
        return "kthvalue CUDA"
    if name == "bincount" and call.get(1, "weights") is not None:
        return "_bincount_cuda"
    if name == "histc" and call.input.is_floating_point():
        return "_histc_cuda with floating point input"
    if name == "scatter_reduce" and call.get(4, "reduce") == "prod":
        return "scatter_reduce_cuda_prod_"
    if name == "scatter" and call.kwargs.get("reduce") == "multiply":
        return "scatter_reduce_cuda_kernel" if isinstance(call.get(3, "src"), Tensor) else None
    return None


def _backward_with_these_arguments(node: Any) -> str | None:
    is_maximum = node.name() == "EmbeddingBagBackward0" and node._saved_mode == 2
    return "embedding_bag_backward_cuda_max" if is_maximum else None


def _require_workspace(call: Call, result: Any) -> None:
    """Old versions need cuBLAS configured. A layer with a bias fails only in its backward pass."""
    if call.name in _ALWAYS_THROUGH_BLAS or (call.name == "linear" and call.get(2, "bias") is None):
        _refuse_or_warn(_NO_WORKSPACE)
    elif call.name in ("linear", "addmm") and result.grad_fn is not None:
        result.grad_fn.register_prehook(lambda _: _refuse_or_warn(_NO_WORKSPACE))


def _alert(kernel: str) -> None:
    if kernel in _FIXED_IN and _FIXED_IN[kernel] <= TORCH:
        return
    _refuse_or_warn(
        f"{kernel} does not have a deterministic implementation, but you set "
        "'torch.use_deterministic_algorithms(True)'."
    )


def _refuse_or_warn(message: str) -> None:
    if machine.active and torch.are_deterministic_algorithms_enabled():
        if torch.is_deterministic_algorithms_warn_only_enabled():
            warnings.warn(message, stacklevel=2)
        else:
            refuse(RuntimeError(message))
