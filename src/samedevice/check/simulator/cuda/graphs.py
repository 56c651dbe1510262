"""CUDA graphs: capture records operators with their very tensors, and replay runs them again."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction

from samedevice.check.simulator.core import generators
from samedevice.check.simulator.core.api import Args, Kwargs
from samedevice.check.simulator.core.mixing import LightDispatchMode
from samedevice.check.simulator.core.tags import TAG, labels, operands, tensors_in
from samedevice.check.simulator.patching import Patches
from samedevice.check.simulator.state import CPU, machine, thread

_pool_ids = itertools.count(1)


class _Recorder(LightDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[Any, Args, Kwargs, list[Tensor]]] = []
        self.overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with DisableTorchFunction():
            tags = [labels(tensor).get(TAG) for tensor in operands(args, kwargs)]
            on_host = tags and all(tag is not None and tag.device == CPU for tag in tags)
            if on_host or op.is_view or op.namespace == "profiler":
                return op(*args, **kwargs)
            self.overwritten += [(t, t.clone()) for t in _written_by(op, args, kwargs)]
            result = op(*args, **kwargs)
            # Aliases, because autograd takes a gradient as it is only if nothing else holds it.
            self.steps.append((op, args, kwargs, [t.detach() for t in tensors_in([result])]))
            return result


def _written_by(op: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    return tensors_in(
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._pool, self._device = graph_pool_handle(), 0
        self._recorder: _Recorder | None = None

    def capture_begin(self, pool: Any = None, **options: Any) -> None:
        self._recorder, self._device = _Recorder(), thread.current_gpu
        torch._C._push_on_torch_dispatch_stack(self._recorder)
        machine.capturing = True

    def capture_end(self) -> None:
        machine.capturing = False
        recorder = torch._C._pop_torch_dispatch_stack(None)
        with DisableTorchFunction():  # on CUDA nothing runs during a capture
            while recorder.overwritten:
                tensor, before = recorder.overwritten.pop()
                tensor.data.copy_(before)

    def replay(self) -> None:
        if self._recorder is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        machine.journal.counts[self._device + 1] += 1
        with DisableTorchFunction(), torch.no_grad(), generators.drawing(self._device, {}):
            for op, args, kwargs, captured in self._recorder.steps:
                for old, new in zip(captured, tensors_in([op(*args, **kwargs)]), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.data.copy_(new)

    def reset(self) -> None:
        self._recorder = None

    def pool(self) -> tuple[int, int]:
        return self._pool


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pool_ids)


@contextmanager
def graph(cuda_graph: CUDAGraph, pool: Any = None, stream: Any = None, **_: Any) -> Iterator[None]:
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        cuda_graph.capture_begin(pool)
        try:
            yield
        finally:
            cuda_graph.capture_end()


def make_graphed_callables(callables: Any, *args: Any, **kwargs: Any) -> Any:
    """They give the same results when they are run eagerly."""
    return callables


def install(patches: Patches) -> None:
    stand_ins = (CUDAGraph, graph, graph_pool_handle, make_graphed_callables)
    for module in (torch.cuda, torch.cuda.graphs):
        patches.set(module, **{stand_in.__name__: stand_in for stand_in in stand_ins})
