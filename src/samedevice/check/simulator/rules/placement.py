"""Which mixes of devices CUDA accepts. The rules follow the verdicts in tools/oracle/recorded.

An operator with no rule wants all its tensors on one device, except that a pointwise operator
accepts one 0-dim CPU tensor beside its other inputs. A name covers its in-place and
`out=` variants, unless `name.out` has a rule too.

signature  the leading parameters, then after `*` any keywords; `name:role` gives a role
others     the role of every other tensor
message    CUDA's words; `messages` has them by the stray parameter

scalar_message  for a 0-dim CPU tensor where none is accepted
host_results    which results stay on the CPU
operator_only   the rule is for the kernel, and not for the function of the same name

role       where the tensor may be, other than with the rest
  scalar   on the CPU, if it is 0-dim
  carried  anywhere, if it is 0-dim and an earlier tensor is on a GPU
  number   anywhere, if it is 0-dim: the host reads it
  index    on the CPU
  any      anywhere: it is copied, or only its shape counts
  host     nowhere but on the CPU
"""

# ruff: noqa: E501 (messages stay whole, so that a search finds them)

from typing import Any

MESSAGES = {
    "argument": "Expected all tensors to be on the same device, but got {name} is on {device}, different from other tensors on {home} (when checking argument in method wrapper_CUDA_{op})",
    "iterator": "Expected all tensors to be on the same device, but found at least two devices, {gpu} and {other}!",
    "library_convolution": "Input type ({home_type}) and {name} type ({type}) should be the same",
    "too_many_scalars": "Trying to pass too many CPU scalars to non-CPU kernel!",
    "result": "{dotted}: Expected result and input tensors to be on the same device, but got result on {device} and input on {home}",
}


def _rule(names: str, signature: str = "", **fields: Any) -> tuple[str, dict[str, Any]]:
    return names, {"signature": signature, **fields}


RULES = [
    # ---- Copies, and operators that read only shapes
    _rule(
        """copy is_same_size resize_as is_set_to pad_sequence diagonal_scatter select_scatter
        as_strided_scatter ctc_loss _nested_view_from_jagged _nested_view_from_buffer
        _nested_from_padded _nested_from_padded_tensor _nested_tensor_from_tensor_list""",
        others="any",
    ),
    _rule(
        "slice_scatter",
        "input src:any",
        messages={"out": "Expected out tensor to have device {home}, but got {device} instead"},
    ),
    _rule("bernoulli", "input p:any * out:any"),
    # ---- Indexing
    _rule(
        "index _unsafe_index",
        "input indices:index",
        message="indices should be either on cpu or on the same device as the indexed tensor ({home})",
    ),
    _rule(
        "_unsafe_masked_index",
        "input mask indices:index",
        message="indices should be either on cpu or on the same device as the indexed tensor ({home})",
        messages={
            "mask": "expected self and mask to be on the same device, but got mask on {device} and self on {home}"
        },
    ),
    _rule("index_put _index_put_impl", "input indices:any values:number"),
    _rule("_unsafe_masked_index_put_accumulate", "input mask indices:any values:number"),
    _rule("fill", "input value:number"),
    _rule("index_fill", "input dim index value:number"),
    _rule(
        "masked_fill",
        "input mask value:carried",
        message="expected self and mask to be on the same device, but got mask on {device} and self on {home}",
        messages={"value": "masked_fill_: Expected inputs to be on same device"},
    ),
    _rule("where", "condition:carried input:carried other:carried", message="iterator"),
    # ---- Exceptions to the rule for pointwise operators
    _rule(
        "clamp clamp_min clamp_max logaddexp logaddexp2 gcd lcm nextafter igamma igammac equal native_dropout_backward frexp"
    ),
    _rule("addcdiv special_ndtr", message="iterator"),
    _rule(
        "addcmul",
        "self tensor1 tensor2:scalar",
        message="iterator",
        scalar_message="CPU Scalar support for {name} argument is not supported when calling addcmul on CUDA tensors.",
    ),
    _rule("lerp", "input end weight:scalar", message="iterator"),
    _rule(
        "logical_and logical_or logical_xor soft_margin_loss",
        "input other:scalar",
        message="iterator",
    ),
    _rule(
        """floor_divide rsub dist allclose __lshift__ __rshift__ __ilshift__ __irshift__
        clamp_min.out clamp_max.out logical_and.out logical_or.out logical_xor.out""",
        others="scalar",
        message="iterator",
    ),
    _rule(
        "binary_cross_entropy_with_logits",
        "input:scalar target weight:scalar pos_weight:scalar",
        message="iterator",
    ),
    _rule("linear", "input weight bias:scalar", operator_only=True),
    # ---- Arguments that belong on the CPU
    _rule(
        "_pack_padded_sequence",
        "input lengths:host",
        message="'lengths' argument should be a 1D CPU int64 tensor, but got 1D {device} Long tensor",
        host_results=(1,),
    ),
    _rule(
        "_pad_packed_sequence",
        "data batch_sizes:host",
        message="Expected batch_sizes to be on CPU, but got {device}",
        host_results=(1,),
    ),
    _rule(
        "tensor_split",
        "input tensor_indices_or_sections:host",
        message="tensor_split expected tensor_indices_or_sections to be on cpu, but it's on {device}",
    ),
    _rule(
        "_foreach_addcdiv _foreach_addcmul",
        "input tensor1 tensor2 scalars:host",
        message="Expected scalars to be on CPU, got {device} instead.",
    ),
    _rule("_fused_adam _fused_adamw _fused_adagrad _fused_sgd", "* lr:scalar"),
    # ---- Operators that check for themselves, in their own words
    _rule(
        "lstm gru rnn_tanh rnn_relu",
        "input hx params",
        message="Input and parameter tensors are not at the same device, found input tensor at {home} and parameter tensor at {device}",
        messages={
            "hx": "Input and hidden tensors are not at the same device, found input tensor at {home} and hidden tensor at {device}"
        },
    ),
    _rule(
        "scaled_dot_product_attention",
        "query key value attn_mask",
        message="Expected query, key, and value to have the same device type, but got {name}.device: {device} and query.device: {home} instead.",
        messages={"attn_mask": "iterator"},
    ),
    _rule(
        "meshgrid cartesian_prod", message="meshgrid expects all tensors to have the same device"
    ),
    _rule(
        "block_diag",
        message="torch.block_diag: input tensors must all be on the same device. One is on device {home} and another is on device {device}",
    ),
    _rule(
        "stft istft",
        message="{op} input and window must be on the same device but got self on {home} and window on {device}",
    ),
    _rule(
        "gradient",
        message="torch.gradient expected each tensor to be on the same device, but got devices {home} and {device}!",
    ),
    _rule(
        "quantile nanquantile",
        "input q",
        message="quantile() {name} tensor must be on the same device as the input tensor",
    ),
    _rule(
        "inner",
        message="Expected tensor to have {home_kind} DeviceType, but got tensor with {kind} DeviceType (while checking arguments for inner())",
    ),
    _rule(
        "take_along_dim",
        message="Expected tensor to have {home} Device, but got tensor with {device} Device (while checking arguments for torch.take_along_dim():)",
    ),
    _rule(
        "linalg_multi_dot",
        message="multi_dot(): all tensors must be on the same device but one is on {home} and another on {device}",
        messages={
            "out": "multi_dot(): expected out tensor to be on device {home} but got {device}"
        },
    ),
    _rule(
        "cholesky_solve",
        message="Expected b and A to be on the same device, but found b on {home} and A on {device} instead.",
        messages={"out": "result"},
    ),
    _rule(
        "linalg_matrix_rank",
        "input tol",
        message="torch.linalg.matrix_rank: Expected {name} and input tensors to be on the same device, but got {name} on {device} and input on {home}",
        messages={
            "out": "torch.linalg.matrix_rank: Expected result and input tensors to be on the same device, but got result on {device} and input on {home}"
        },
    ),
    # ---- Operators with their own words for a misplaced `out`
    _rule(
        "linalg_norm linalg_matrix_norm nuclear_norm linalg_cond linalg_pinv linalg_vecdot",
        messages={"out": "result"},
    ),
    _rule(
        "linalg_matrix_power linalg_tensorinv linalg_tensorsolve",
        messages={
            "out": "{short}: Expected result and input tensors to be on the same device, but got result on {device} and input on {home}"
        },
    ),
    _rule(
        "dot vdot tensordot",
        messages={
            "out": "{op}: Expected the output and input tensors to be on the same device, but got the output tensor on {device} and the input on {home}"
        },
    ),
    _rule(
        "cummax cummin logcumsumexp diff",
        messages={"out": "expected device {home} but found {device}"},
    ),
    _rule(
        """cumsum cumprod max min aminmax renorm logsumexp all any mean diag_embed alias_copy
        as_strided_copy diagonal_copy expand_copy permute_copy squeeze_copy t_copy transpose_copy
        unbind_copy unfold_copy unsqueeze_copy view_copy""",
        messages={"out": "Expected out tensor to have device {home}, but got {device} instead"},
    ),
]
