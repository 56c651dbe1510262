"""Judging a call whose tensors are on different devices.

If the call has a rule of its own, that decides. Otherwise it runs under a dispatch mode, and each
operator that it is made of is judged in turn, as on CUDA.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from samedevice.findings.causes import Cause
from samedevice.simulator import rules, traffic
from samedevice.simulator.api import Api, Args, Kwargs, name_of
from samedevice.simulator.devices import HOST, resolve
from samedevice.simulator.faults import refuse, warn
from samedevice.simulator.rules import Role, Rule
from samedevice.simulator.state import CPU, machine
from samedevice.simulator.tags import (
    UNSEEN,
    Tag,
    amend,
    device_name,
    device_of,
    labels,
    operands,
    stamp,
    tag_of,
    tag_on,
    tensors_in,
    type_name,
)


class Operand(NamedTuple):
    name: str
    role: Role
    tensor: Tensor
    device: int
    is_written: bool = False


def home_tag(tensors: list[Tensor]) -> Tag:
    """The tag for the scratch tensors and results of a call that mixes devices."""
    sized = [tensor for tensor in tensors if tensor.dim()] or tensors
    tags = [tag_of(tensor) for tensor in sized]
    return next((tag for tag in tags if tag.device != CPU), tags[0])


def run_checked(api: Api, args: Args, kwargs: Kwargs, home: Tag) -> Any:
    arguments = operands(args, kwargs)
    if api.rule is None:
        return run_by_operator(OperatorJudge(home, arguments), api.func, args, kwargs)
    device = judge(api.name, api.rule, [], args, kwargs, arguments)
    return _finish(api.func(*args, **kwargs), api.rule, device, arguments)


def run_by_operator(mode: TorchDispatchMode, func: Any, args: Args, kwargs: Kwargs) -> Any:
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        return func(*args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _finish(result: Any, rule: Rule, device: int, tensors: list[Tensor]) -> Any:
    for position in rule.host_results:
        stamp(result[position], tag_on(CPU, tensors))
    stamp(result, tag_on(device, tensors))
    return result


class OperatorJudge(TorchDispatchMode):
    def __init__(self, home: Tag, arguments: list[Tensor], strict: bool = True) -> None:
        super().__init__()
        self._home, self._arguments, self._strict = home, arguments, strict

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports dynamo, which takes over a second

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunction():
            name, rule, parameters = _operator(op)
            if rule is None:  # inference mode hands composite operators over whole
                decompose = functools.partial(op._op_dk, DispatchKey.CompositeImplicitAutograd)
                return run_by_operator(self, decompose, args, kwargs)
            tensors = operands(args, kwargs)
            if name == "lift_fresh":  # a Python number or list that was just made a tensor
                tensors = tensors if args[0].dim() else []
                return op(*args, **kwargs)
            wanted = kwargs.get("device")
            if wanted is not None and wanted.type == "cuda":
                result = op(*args, **kwargs | {"device": HOST})
                return _finish(result, rules.FREE, resolve(wanted) or 0, tensors)
            if name.startswith("_foreach_"):
                return self._by_row(op, args, kwargs)
            devices = set(map(device_of, tensors))
            if len(devices) < 2 and not rule.needs_host:
                device = devices.pop() if devices else self._home.device
            elif self._strict:
                device = judge(name, rule, parameters, args, kwargs, self._arguments)
            else:
                device = max(devices)
            return _finish(op(*args, **kwargs), rule, device, tensors or self._arguments)

    def _by_row(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """A foreach operator falls back to one call for each row of its lists."""
        name = name_of(op)
        lists = [value for value in args if isinstance(value, list) and tensors_in(value)]
        shared = [value for value in args if isinstance(value, Tensor)]
        if "addc" in name:
            shared = []  # its scalars, which the call's own rule has judged
        single = name.removeprefix("_foreach_")
        rule = rules.rule_for(single) or rules.POINTWISE
        rows = [(*row, *shared) for row in zip(*lists, strict=False)]
        devices = [judge(single, rule, [], row, {}, self._arguments) for row in rows]
        results = op(*args, **kwargs)
        for result, device, row in zip(results or (), devices, rows, strict=False):
            stamp(result, tag_on(device, row))
        return results


@functools.cache
def _operator(op: OpOverload) -> tuple[str, Rule | None, list[str]]:
    """An operator's name, its rule (None if it must be decomposed), and its parameters."""
    name = name_of(op)
    rule = rules.rule_for(name)
    if op.namespace != "aten":
        rule = rules.FREE  # what an extension's kernel accepts is unknown
    elif rule is None and not _is_composite(op):
        rule = rules.POINTWISE if torch.Tag.pointwise in op.tags else rules.STRICT
    return name, rule, [argument.name for argument in op._schema.arguments]


def _is_composite(op: OpOverload) -> bool:
    return (
        torch._C._dispatch_has_kernel(op.name())
        and op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
        and not op.has_kernel_for_dispatch_key(DispatchKey.CPU)
    )


def judge(
    name: str, rule: Rule, names: list[str], args: Args, kwargs: Kwargs, arguments: list[Tensor]
) -> int:
    """Refuse the call if CUDA would, and say which device it runs on."""
    bound = list(_bind(name, rule, names, args, kwargs))
    for operand in bound:
        if operand.role is Role.HOST and operand.device != CPU:
            words = _words(name, operand, operand, bound)
            refuse(rule.error(rule.host_message.format_map(words)), operand.tensor)

    scalars = [operand for operand in bound if _is_scalar(operand)]
    placed = [o for o in bound if _is_placed(o) and not any(o is s for s in scalars)]
    placed += scalars[rule.most_scalars :]
    if name in ("copy_", "copy"):
        _note_copy(args, kwargs)
    if not placed:
        return bound[0].device if bound else CPU
    home = placed[0]
    stray = next((operand for operand in placed if operand.device != home.device), None)
    if stray is not None:
        _refuse_mix(name, rule, home, stray, placed, arguments)
    return max(operand.device for operand in placed)


def _bind(name: str, rule: Rule, names: list[str], args: Args, kwargs: Kwargs) -> Iterator[Operand]:
    roles = dict(rule.parameters)
    names = [*roles, *names[len(roles) :]]
    positional = [(names[i] if i < len(names) else "other", value) for i, value in enumerate(args)]
    for position, (key, value) in enumerate([*positional, *kwargs.items()]):
        is_written = key == "out" or (position == 0 and name.endswith("_"))
        role = Role.SAME if key == "out" else roles.get(key, rule.others)
        for tensor in tensors_in([value]):
            if not tensor.is_meta:
                yield Operand(key, role, tensor, device_of(tensor), is_written)


def _is_scalar(operand: Operand) -> bool:
    is_allowed = operand.role is Role.SCALAR and not operand.is_written
    return is_allowed and operand.device == CPU and operand.tensor.dim() == 0


def _is_placed(operand: Operand) -> bool:
    """Whether the operand must share its device with the others."""
    if operand.role is Role.NUMBER:
        return operand.tensor.dim() > 0
    if operand.role is Role.INDEX:
        return operand.device != CPU
    return operand.role not in (Role.ANY, Role.HOST)


def _note_copy(args: Args, kwargs: Kwargs) -> None:
    target, source = operands(args, kwargs)
    non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
    traffic.count_copy(target, device_of(source), device_of(target), non_blocking)


def _refuse_mix(
    name: str,
    rule: Rule,
    home: Operand,
    stray: Operand,
    placed: list[Operand],
    arguments: list[Tensor],
) -> None:
    on_host = [operand.tensor for operand in placed if operand.device == CPU]
    if machine.sees_everything and on_host and all(tag_of(t) is UNSEEN for t in on_host):
        warn(Cause.NOT_SIMULATED, "native code made a tensor; it is taken to be on the GPU")
        for tensor in on_host:
            amend(tensor, device=max(operand.device for operand in placed))
        return
    # Report the caller's own tensors in their order, not the views that an operator was given.
    involved = {id(labels(operand.tensor)): operand.tensor for operand in placed}
    own = {id(labels(t)): t for t in arguments if id(labels(t)) in involved}
    tensors = [*own.values(), *(t for key, t in involved.items() if key not in own)]
    error = rule.error(rule.message.format_map(_words(name, home, stray, placed)))
    refuse(error, *tensors, state=_recurrent_state(name, placed))


def _recurrent_state(name: str, placed: list[Operand]) -> list[Tensor]:
    return [operand.tensor for operand in placed if operand.name == "hx"]


def _words(name: str, home: Operand, stray: Operand, placed: list[Operand]) -> dict[str, str]:
    gpu, other = (stray, home) if home.device == CPU else (home, stray)
    return {
        "op": name,
        "name": stray.name,
        "kind": "hidden" if stray.name == "hx" else "parameter",
        "device": device_name(stray.device),
        "home": device_name(home.device),
        "gpu": device_name(gpu.device),
        "other": device_name(other.device),
        "type": type_name(stray.tensor),
        "home_type": type_name(home.tensor),
    }
