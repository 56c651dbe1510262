"""Running a call whose tensors are on different devices.

If the function checks devices itself, its rule decides. Otherwise it runs under a dispatch mode,
and each operator that it is made of is judged in turn, as on CUDA.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from samedevice.check.simulator import rules
from samedevice.check.simulator.core import kernels, traffic
from samedevice.check.simulator.core.api import (
    Api,
    Args,
    Kwargs,
    is_composite,
    name_of,
    overloads_of,
)
from samedevice.check.simulator.core.devices import HOST, gpu_index
from samedevice.check.simulator.core.judging import Judge
from samedevice.check.simulator.core.tags import (
    Tag,
    device_of,
    operands,
    stamp,
    tag_of,
    tag_on,
    tensors_in,
)
from samedevice.check.simulator.rules import Rule
from samedevice.check.simulator.state import CPU

_STRICT_LIBRARIES = ("aten", "torch_nn", "torchvision")


def home_tag(tensors: list[Tensor]) -> Tag:
    """The tag for the scratch tensors of a call that mixes devices."""
    sized = [tensor for tensor in tensors if tensor.dim()] or tensors
    tags = [tag_of(tensor) for tensor in sized]
    return next((tag for tag in tags if tag.device != CPU), tags[0])


def run_judged(api: Api, args: Args, kwargs: Kwargs, home: Tag) -> Any:
    judge = Judge(operands(args, kwargs), api.recurrent_state(args))
    if api.rule is not None and api.rule.concerns_only_out:
        judge.device_for(api.name, api.rule, (judge.arguments[0],), {"out": kwargs.get("out")})
    if api.rule is None or api.rule.concerns_only_out:
        return OperatorMode(judge, home).run(api.func, args, kwargs)
    device = judge.device_for(api.name, api.rule, args, kwargs)
    return _placed(api.func(*args, **kwargs), api.rule, device, list(judge.arguments))


def _placed(result: Any, rule: Rule, device: int, tensors: list[Tensor]) -> Any:
    for position in rule.host_results:
        stamp(result[position], tag_on(CPU, tensors))
    stamp(result, tag_on(device, tensors))
    return result


class LightDispatchMode(TorchDispatchMode):
    """A dispatch mode that neither loads dynamo, which takes over a second, nor tells it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def run(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return func(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)


class OperatorMode(LightDispatchMode):
    def __init__(self, judge: Judge | None, home: Tag) -> None:
        """Without a judge, results are placed but nothing is refused."""
        super().__init__()
        self._judge, self._home = judge, home

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunction():
            name, rule, parameters, outputs = _operator(op)
            if rule is None and types:  # a subclass has its own version of it
                rule = rules.FREE
            elif rule is None:  # inference mode hands composite operators over whole
                decomposed = functools.partial(op._op_dk, DispatchKey.CompositeImplicitAutograd)
                return self.run(decomposed, args, kwargs)
            if name == "lift_fresh":  # a Python number or list, which stays on the host
                return _placed(op(*args), rule, CPU, [])
            tensors = operands(args, kwargs)
            if kwargs.get("device") is not None and kwargs["device"].type == "cuda":
                result = op(*args, **kwargs | {"device": HOST})
                return _placed(result, rules.FREE, gpu_index(kwargs["device"]), tensors)
            devices = set(map(device_of, tensors))
            device = max(devices, default=self._home.device)
            if self._judge is not None and (len(devices) > 1 or rule.needs_host):
                if name.startswith("_foreach_"):
                    return _by_row(self._judge, name, rule, op, args, kwargs)
                if name == "convolution" and kernels.is_library_convolution(args):
                    rule = rules.LIBRARY_CONVOLUTION
                named = {key: value for key, value in kwargs.items() if key not in outputs}
                named["out"] = [kwargs[key] for key in outputs]
                device = self._judge.device_for(name, rule, args, named, parameters)
                traffic.count_operator(name, args, kwargs)
            if device != CPU:
                kernels.require_kernel(name, tensors)
            result = op(*args, **kwargs)
            if not tensors and device == self._home.device:
                stamp(result, self._home)
            return _placed(result, rule, device, tensors)


def _by_row(judge: Judge, name: str, rule: Rule, op: Any, args: Args, kwargs: Kwargs) -> Any:
    """A foreach operator that mixes devices falls back to one call for each row of its lists."""
    lists = [value for value in args if isinstance(value, list) and tensors_in(value)]
    shared = [value for value in args if isinstance(value, Tensor)]
    if rule.needs_host:
        judge.device_for(name, rule, (*(None for _ in lists), *shared), {})
        shared = []
    single = name.removeprefix("_foreach_")
    is_own = rules.rule_for(single) and not single.startswith("clamp")
    row_rule = (rules.rule_for(single) if is_own else None) or rules.POINTWISE
    rows = [(*row, *shared) for row in zip(*lists, strict=False)]
    devices = [judge.device_for(single, row_rule, row, {}) for row in rows]
    for row in rows:
        traffic.count_operator(single, row, {})
    results = op(*args, **kwargs)
    for result, device, row in zip(results or (), devices, rows, strict=False):
        stamp(result, tag_on(device, row))
    return results


class _Operator(NamedTuple):
    name: str
    rule: Rule | None
    """None if the operator is judged by those that it is made of."""
    parameters: list[str]
    outputs: list[str]


@functools.cache
def _operator(op: OpOverload) -> _Operator:
    name, arguments = name_of(op), op._schema.arguments
    outputs = [argument.name for argument in arguments if argument.is_out]
    rule = (rules.rule_for(f"{name}.out") if outputs else None) or rules.rule_for(name)
    if op.namespace not in _STRICT_LIBRARIES:
        rule = rules.FREE  # what an extension's kernel accepts is unknown
    elif is_composite(op) and (rule is None or rule.operator_only or rule.concerns_only_out):
        rule = None
    elif rule is None:
        # In-place and `out` overloads do not always carry their operator's tag.
        is_pointwise = any(torch.Tag.pointwise in o.tags for o in overloads_of(name.rstrip("_")))
        inputs = [a for a in arguments if "Tensor" in str(a.type) and not a.is_out]
        pointwise = rules.POINTWISE if len(inputs) > 1 else rules.UNARY
        rule = pointwise if is_pointwise else rules.STRICT
    return _Operator(name, rule, [a.name for a in arguments], outputs)
