"""What the simulator knows of each PyTorch function, worked out on first sight."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from samedevice.simulator import rules

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Api:
    """A function, method, attribute accessor or operator."""

    func: Callable[..., Any]
    name: str
    """`add_`, `device.__get__`; an operator from outside ATen keeps its namespace."""
    rule: rules.Rule | None
    is_random: bool
    takes_device: bool
    is_ordinary: bool
    """Whether, with every operand on one GPU, it simply runs."""


Handler = Callable[[Api, Args, Kwargs], Any]
HANDLERS: dict[str, Handler] = {}


def handles(*names: str) -> Callable[[Handler], Handler]:
    """Register the simulator's own version of the named functions."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def name_of(func: Any) -> str:
    if isinstance(func, torch._ops.OpOverload):
        func = func.overloadpacket
    if isinstance(func, torch._ops.OpOverloadPacket):
        return func._qualified_op_name.removeprefix("aten::")
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        return f"{getattr(func.__self__, '__name__', 'property')}.{name}"
    return rules.ALIASES.get(name, name)


def describe(func: Callable[..., Any]) -> Api:
    name = name_of(func)
    rule = rules.rule_for(name)
    overloads = _overloads(name)
    is_random = any(torch.Tag.nondeterministic_seeded in op.tags for op in overloads)
    takes_device = any(
        argument.name == "device" and argument.kwarg_only
        for op in overloads
        for argument in op._schema.arguments
    )
    is_special = is_random or name in rules.WATCHED or (rule is not None and rule.needs_host)
    return Api(func, name, rule, is_random, takes_device, not is_special)


@functools.cache
def _overloads(name: str) -> list[torch._ops.OpOverload]:
    if not name.isidentifier() or name.startswith("__"):
        return []
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    return [getattr(packet, overload) for overload in packet.overloads()]
