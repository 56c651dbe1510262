"""Acting on the CPU by replaying recorded operators, which takes a third of the time of a call."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samedevice.envs.spaces import Arrays
from samedevice.nn.policy import Policy
from samedevice.placement import download, upload

Call = Callable[[], object]


def record(policy: Policy, inputs: Arrays, estimates: bool) -> tuple[list[Call], Arrays]:
    """Return calls that do what `Policy.forward` does on the CPU, and the arrays that they fill.

    The policy has to run the same operators whatever the values.
    """
    tensors = upload(inputs, policy.device)
    with torch.inference_mode(), _Recorder() as recorder:
        results = policy(tensors, estimates)
    return recorder.calls, download(results)


class _Recorder(TorchFunctionMode):
    """Notes each operator as a call that writes over its first result."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        call = partial(func, *args, **kwargs or {})
        result = call()
        given, made = _tensors(args), _tensors([result])
        if any(result is tensor for tensor in given):  # changed in place
            self.calls.append(call)
        elif _memory(made) - _memory(given):  # a view follows its source by itself
            self.calls.append(_writing_into(result, call))
        return result


def _writing_into(result: Any, call: partial[Any]) -> Call:
    name = call.func.__name__
    if not isinstance(result, Tensor):
        return lambda: torch._foreach_copy_(result, call())
    if name == "new_zeros":
        return result.zero_
    if name in ("contiguous", "to"):
        return partial(result.copy_, call.args[0])
    args = call.args
    if name == "linear" and args[0].dim() == 2 and args[2] is not None:
        return partial(torch.addmm, args[2], args[0], args[1].t(), out=result)
    if name == "relu":
        return partial(torch.clamp_min, args[0], 0, out=result)
    if name == "where":  # which takes no `out` beside a number
        args = tuple(x if isinstance(x, Tensor) else result.new_full((), x) for x in args)
    # A method takes no `out`, but the function of the same name mostly does.
    with suppress(AttributeError, TypeError):
        in_place = partial(getattr(torch, name), *args, **call.keywords, out=result)
        in_place()
        return in_place
    return lambda: result.copy_(call())


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    groups = [value if isinstance(value, list | tuple) else [value] for value in values]
    return [each for group in groups for each in group if isinstance(each, Tensor)]


def _memory(tensors: list[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}
