"""Reading the data that says what CUDA accepts: placement.toml and kernels.toml."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum
from importlib import resources
from typing import Any

import tomllib


def _load(name: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _by_name(table: dict[str, str]) -> dict[str, str]:
    """Turn `{value: "name name"}` round."""
    return {name: value for value, names in table.items() for name in names.split()}


_PLACEMENT, _KERNELS = _load("placement.toml"), _load("kernels.toml")
MESSAGES: dict[str, str] = _PLACEMENT["messages"]


class Role(Enum):
    """Where an argument may be. placement.toml explains each."""

    SAME = ""
    SCALAR = "scalar"
    CARRIED = "carried"
    NUMBER = "number"
    INDEX = "index"
    ANY = "any"
    HOST = "host"


@dataclass(frozen=True)
class Rule:
    positional: tuple[str, ...] = ()
    roles: dict[str, Role] = field(default_factory=dict)
    others: Role = Role.SAME
    message: str = "argument"
    messages: dict[str, str] = field(default_factory=dict)
    scalar_message: str | None = None
    """For a 0-dim CPU tensor in a place that takes none."""
    host_results: tuple[int, ...] = ()
    """Which of the results stay on the CPU."""
    operator_only: bool = False
    """Whether the function of the same name is judged by the operators that it is made of."""

    @staticmethod
    def parse(signature: str = "", others: str = "", **rest: Any) -> Rule:
        parameters = [word.partition(":") for word in signature.replace("*", "").split()]
        positional = tuple(word.partition(":")[0] for word in signature.partition("*")[0].split())
        return Rule(
            positional, {name: Role(role) for name, _, role in parameters}, Role(others), **rest
        )

    @property
    def concerns_only_out(self) -> bool:
        return self.messages.keys() == {"out"} and replace(self, messages={}) == Rule()

    @property
    def needs_host(self) -> bool:
        """Whether the rule matters even when every tensor is on one GPU."""
        return Role.HOST in self.roles.values()


STRICT = Rule()
UNARY = Rule(message="iterator")
POINTWISE = Rule(others=Role.SCALAR, message="iterator")
FREE = Rule(others=Role.ANY)
LIBRARY_CONVOLUTION = Rule(("Input", "weight", "bias"), message="library_convolution")

_RULES = {
    name: Rule.parse(**{key: value for key, value in entry.items() if key != "names"})
    for entry in _PLACEMENT["rule"]
    for name in entry["names"].split()
}


def rule_for(name: str) -> Rule | None:
    return _RULES.get(name) or _RULES.get(name.removesuffix("_"))


ALIASES: dict[str, str] = _KERNELS["aliases"]
AUTOCAST = _by_name(_KERNELS["autocast"])
READS = {name: int(count) for name, count in _by_name(_KERNELS["reads"]).items()}
LIBRARIES = _by_name(_KERNELS["capture"]["libraries"])
CAPTURE_READS = frozenset(_KERNELS["capture"]["reads"].split())
PAGEABLE_READS = frozenset(_KERNELS["capture"]["pageable_reads"].split())
BACKWARD_READS = frozenset(_KERNELS["capture"]["backward_reads"].split())
NUMBERS: dict[str, list[int]] = _KERNELS["numbers"]
NO_INTEGER_KERNEL = _by_name(_KERNELS["missing"]["integers"])
NO_HALF_KERNEL = _by_name(_KERNELS["missing"]["halves"])
NO_BFLOAT16_KERNEL = _by_name(_KERNELS["missing"]["bfloat16"])
NO_KERNEL = frozenset(_by_name(_KERNELS["missing"]["everything"]))
MAY_LACK_KERNEL = frozenset(
    name for table in _KERNELS["missing"].values() for name in _by_name(table)
)
MATCHING_TYPES = frozenset(_KERNELS["types"]["must_match"].split())
WIDENED = frozenset(_KERNELS["types"]["widened"].split())
NONDETERMINISTIC = _by_name(_KERNELS["nondeterministic"]["forward"])
NONDETERMINISTIC_BACKWARD = _by_name(_KERNELS["nondeterministic"]["backward"])
