"""What CUDA accepts, as data. tools/oracle records the verdicts that these are tested against.

A function or operator that is not named here wants all its tensors on one device, except that a
pointwise operator accepts one 0-dim CPU tensor among its inputs.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from functools import cached_property


class Role(Enum):
    """Where an argument may be, beside being on the device of the others."""

    SAME = ""
    SCALAR = "scalar"  # on the CPU, if it is 0-dim
    NUMBER = "number"  # anywhere, if it is 0-dim: the host reads it
    INDEX = "index"  # on the CPU
    ANY = "any"  # anywhere: it is copied, or only its shape counts
    HOST = "host"  # only on the CPU


TWO_DEVICES = (
    "Expected all tensors to be on the same device, but found at least two devices, "
    "{gpu} and {other}!"
)
NAMED_ARGUMENT = (
    "Expected all tensors to be on the same device, but got {name} is on {device}, different from "
    "other tensors on {home} (when checking argument in method wrapper_CUDA_{op})"
)


@dataclass(frozen=True)
class Rule:
    signature: str = ""
    """The leading parameters, each `name` or `name:role`."""
    message: str = NAMED_ARGUMENT
    others: Role = Role.SAME
    most_scalars: int = 99
    error: type[Exception] = RuntimeError
    host_message: str = ""
    host_results: tuple[int, ...] = ()
    """Which of its results stay on the CPU."""

    @cached_property
    def parameters(self) -> list[tuple[str, Role]]:
        parts = (parameter.partition(":") for parameter in self.signature.split())
        return [(name, Role(role)) for name, _, role in parts]

    @cached_property
    def needs_host(self) -> bool:
        """Whether the rule matters even when every tensor is on one GPU."""
        return bool(self.host_results) or any(role is Role.HOST for _, role in self.parameters)


STRICT = Rule()
POINTWISE = Rule(message=TWO_DEVICES, others=Role.SCALAR, most_scalars=1)
FREE = Rule(others=Role.ANY)

_RECURRENT = "Input and {kind} tensors are not at the same device, found input tensor at {home} and {kind} tensor at {device}"
_RULES = {
    "copy is_same_size resize_as is_set_to _foreach_copy": FREE,
    "index _unsafe_index": Rule(
        "input indices:index",
        "indices should be either on cpu or on the same device as the indexed tensor ({home})",
    ),
    "index_put _index_put_impl": Rule("input indices:any values:scalar"),
    "fill": Rule("input value:number"),
    "masked_fill": Rule(
        "input mask value:number",
        "expected self and mask to be on the same device, but got mask on {device} and self on {home}",
    ),
    "where": Rule(message=TWO_DEVICES, others=Role.SCALAR),
    "convolution": Rule(
        "input weight bias",
        "Input type ({home_type}) and {name} type ({type}) should be the same",
    ),
    "lstm gru rnn_tanh rnn_relu": Rule("input hx params", _RECURRENT),
    "_pack_padded_sequence": Rule(
        "input lengths:host",
        host_message="'lengths' argument should be a 1D CPU int64 tensor, but got 1D {device} Long tensor",
        host_results=(1,),
    ),
    "_pad_packed_sequence": Rule("data batch_sizes:host", host_results=(1,)),
}
RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}


def rule_for(name: str) -> Rule | None:
    return RULES.get(name) or RULES.get(name.removesuffix("_"))


ALIASES = {"__matmul__": "matmul"}
READS = dict.fromkeys(
    ["item", "__bool__", "__int__", "__float__", "__index__", "__complex__", "nonzero"], 1
)
NO_INTEGER_KERNEL = {"matmul": "addmm_cuda", "mm": "addmm_cuda"}
WATCHED = READS.keys() | NO_INTEGER_KERNEL.keys()
