"""Running a function's operators again, without its Python and without its allocations."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Call = Callable[[], object]


class Recording(TorchFunctionMode):
    """Notes the operators that run inside it. `replay` has each write over its first result.

    So the inputs, the weights and the results stay the same tensors, and only their values change.
    The code must never read a value, and no gradient may be taken.
    """

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Call] = []

    def replay(self) -> None:
        for call in self._calls:
            call()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        call = partial(func, *args, **kwargs or {})
        result = call()
        given, made = _tensors(args), _tensors([result])
        if any(result is tensor for tensor in given):  # changed in place
            self._calls.append(call)
        elif _memory(made) - _memory(given):  # a view follows its source by itself
            self._calls.append(_writing_into(result, call))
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
