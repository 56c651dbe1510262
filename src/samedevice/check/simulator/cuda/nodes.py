"""Turning the operators of a capture into a graph's nodes.

A node holds aliases of its tensors, which keep their memory and layout whatever the program does to
the originals, as a kernel keeps addresses. An operator is run once during the capture, for the
layout of its results. It then writes only to the graph's own memory or to copies, so nothing that
another thread can see changes.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._C import DisableTorchFunction, DispatchKey

from samedevice.check.simulator import rules
from samedevice.check.simulator.core import calls
from samedevice.check.simulator.core.api import Args, Kwargs, is_composite, name_of
from samedevice.check.simulator.core.capture import Capture, capturing, use_library
from samedevice.check.simulator.core.mixing import LightDispatchMode
from samedevice.check.simulator.core.tags import (
    PINNED,
    PLAIN_TYPES,
    TAG,
    labels,
    operands,
    tensors_in,
)
from samedevice.check.simulator.state import CPU, thread

IN_POOL = "_samedevice_in_pool"
_ALIASES = "_samedevice_aliases"
_NO_NEW_MEMORY = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_efficientzerotensor")
_UNDECLARED_WRITES = ("running_mean", "running_var")


class Node(NamedTuple):
    op: Any
    args: Args
    kwargs: Kwargs
    results: list[tuple[int, Tensor]]
    """Where each new tensor comes among those that the operator returns, and its memory."""
    grad_mode: bool
    """Recurrent kernels ask, to decide what to save."""
    draw: Any

    def run(self) -> None:
        torch._C._set_grad_enabled(self.grad_mode)
        result = self.op(*self.args, **self.kwargs)
        returned = tensors_in([result])
        for position, memory in self.results:
            memory.copy_(returned[position])


class Recorder(LightDispatchMode):
    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self.capture = capture
        self.nodes: list[Node] = []
        self.made: dict[int, Tensor] = {}
        """A tensor in each storage that the capture allocated, by the storage's key."""
        self.borrowed: dict[int, Tensor] = {}
        """Likewise for the memory that it found, and expects to find at each replay."""
        self._copies: dict[int, UntypedStorage] = {}

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not PLAIN_TYPES.issuperset(types):
            return NotImplemented  # a subclass goes first, and the operators it calls come back
        with DisableTorchFunction():
            if is_composite(op):  # inference mode hands these over whole
                decomposed = functools.partial(op._op_dk, DispatchKey.CompositeImplicitAutograd)
                return self.run(decomposed, args, kwargs)
            if _launches_nothing(op) or not capturing(device := _device_of_work(args, kwargs)):
                return op(*args, **kwargs)
            self.capture.require_valid()
            library = rules.LIBRARIES.get(name_of(op))
            if library and thread.gradient_tag and torch.autograd.is_multithreading_enabled():
                use_library(library, device, "autograd")  # on CUDA, a thread of its own
            return self._record(op, args, kwargs)

    def _record(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        name, inputs = name_of(op), operands(args, kwargs)
        result = self._rehearse(op, args, kwargs)
        known = set(map(_key, inputs))
        returned = enumerate(tensors_in([result]))
        results = [(i, _alias(tensor)) for i, tensor in returned if _key(tensor) not in known]
        for _, tensor in results:
            self.made[_key(tensor)], labels(tensor)[IN_POOL] = tensor, True
        if "empty" in name:
            return result
        if not (name.endswith("_like") or name.startswith("new_")):  # these read only a shape
            found = (tensor for tensor in inputs if IN_POOL not in labels(tensor))
            self.borrowed |= {_key(t): _alias(t) for t in found if not _is_on_host(t)}

        def frozen(tensor: Tensor) -> Tensor:
            """A kernel is given a CPU tensor's value. Only a copy is given its address."""
            is_address = "copy" in name and PINNED in labels(tensor)
            return tensor.data.clone() if _is_on_host(tensor) and not is_address else _alias(tensor)

        args, kwargs = _map(frozen, (args, kwargs))
        self.nodes.append(
            Node(op, args, kwargs, results, torch.is_grad_enabled(), self.capture.draw)
        )
        return result

    def _rehearse(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        for tensor in _written_by(op, args, kwargs):
            if (key := _key(tensor)) not in self.made and key not in self._copies:
                self._copies[key] = tensor.untyped_storage().clone()
        try:
            return _run_on(self._latest, op, args, kwargs)
        except Exception:
            for value in (0, 1):  # no kernel runs on CUDA, so none can object to its values
                with suppress(Exception):
                    return _run_on(functools.partial(_filled, value), op, args, kwargs)
            raise

    def _latest(self, tensor: Tensor) -> Tensor:
        if (copy := self._copies.get(_key(tensor))) is None:
            return tensor
        return tensor.new_empty(0).set_(copy, *_layout(tensor))


def _run_on(substitute: Callable[[Tensor], Tensor], op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run an operator on substitutes. Where it returns one of them, return the original."""
    call = _map(substitute, (args, kwargs))
    originals = dict(zip(map(id, operands(*call)), operands(args, kwargs), strict=True))

    def original(result: Tensor) -> Tensor:
        tensor = originals.get(id(result), result)
        return tensor if tensor is result else tensor.resize_(result.shape)  # as `out=` may

    return _map(original, op(*call[0], **call[1]))


def _filled(value: int, tensor: Tensor) -> Tensor:
    return torch.full_like(tensor, value)


def _map(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


@functools.cache
def _launches_nothing(op: Any) -> bool:
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    return is_view or name_of(op) in _NO_NEW_MEMORY or op.namespace == "profiler"


def _device_of_work(args: Args, kwargs: Kwargs) -> int:
    """What a call or a backward pass has made along the way has no tag yet."""
    tags = [labels(tensor).get(TAG) for tensor in operands(args, kwargs)]
    context = calls.running_tag() or (None if tags and all(tags) else thread.gradient_tag)
    return max((tag.device for tag in (*tags, context) if tag), default=CPU)


def _is_on_host(tensor: Tensor) -> bool:
    found = labels(tensor)
    return TAG in found and found[TAG].device == CPU and IN_POOL not in found


def _written_by(op: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    return tensors_in(
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.is_write or argument.name in _UNDECLARED_WRITES
    )


def _key(tensor: Tensor) -> int:
    return id(labels(tensor))


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _alias(tensor: Tensor) -> Tensor:
    """Autograd knows nothing of it. Its storage counts it, so as to tell who else holds that."""
    alias = tensor.data
    labels(tensor).setdefault(_ALIASES, weakref.WeakValueDictionary())[id(alias)] = alias
    return alias


def is_freed(alias: Tensor) -> bool:
    """Whether nothing holds its memory but graphs, and the Python object that bears the labels."""
    if alias.layout is not torch.strided:
        return False
    holders = torch._C._storage_Use_Count(alias.untyped_storage()._cdata)
    return holders <= len(labels(alias)[_ALIASES]) + 1


def poison(tensor: Tensor) -> None:
    """Fill its whole storage with NaN. Integers are spared, since kernels index with them."""
    if tensor.is_floating_point() and tensor.layout is torch.strided:
        tensor.untyped_storage().fill_(0xFF)  # type: ignore[attr-defined]
