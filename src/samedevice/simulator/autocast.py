"""CUDA's autocast, which PyTorch applies only to tensors that really are on a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from samedevice.simulator.api import Args, Kwargs
from samedevice.simulator.faults import refuse
from samedevice.simulator.state import CPU
from samedevice.simulator.tags import operands, stamp, tag_of

# The policies of ATen/autocast_mode.h, by the names that Python calls arrive under.
_LOWER = """_convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d prelu addmm addmv addr addbmm baddbmm matmul linalg_matmul mm mv bmm einsum
    linear linalg_vecdot chain_matmul linalg_multi_dot tensordot inner lstm gru rnn_tanh rnn_relu
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention"""
_FLOAT32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow
    softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm norm
    cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d nll_loss_nd
    cross_entropy_loss hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
    margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
    multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
    prod cumprod sum cumsum softmax log_softmax linalg_norm linalg_vector_norm linalg_matrix_norm"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put scatter_add"
_POLICIES = {
    name: policy
    for policy, names in (("lower", _LOWER), ("float32", _FLOAT32), ("widest", _WIDEST))
    for name in names.split()
}
_UNSAFE = (
    "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.\n"
    "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, which are safe to autocast."
)


def cast_arguments(name: str, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    if name == "binary_cross_entropy":
        refuse(RuntimeError(_UNSAFE))
    elif name not in _POLICIES or kwargs.get("out") is not None:
        return args, kwargs
    policy, dtype = _POLICIES.get(name, "float32"), torch.get_autocast_dtype("cuda")
    if policy == "float32" or (
        policy == "widest" and any(t.dtype is torch.float32 for t in operands(args, kwargs))
    ):
        dtype = torch.float32
    return _cast(args, dtype), {key: _cast(value, dtype) for key, value in kwargs.items()}


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_cast(item, dtype) for item in value)
    if isinstance(value, Tensor) and value.is_floating_point() and value.dtype is not torch.float64:
        tag = tag_of(value)
        if tag.device != CPU:
            stamp(value := value.to(dtype), tag)
    return value


@contextmanager
def without_cpu_autocast() -> Iterator[None]:
    """The CPU's autocast must not touch tensors that are meant to be on a GPU."""
    torch.set_autocast_enabled("cpu", False)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", True)
