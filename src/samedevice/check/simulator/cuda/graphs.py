"""CUDA graphs. `torch.cuda.graph` is PyTorch's own code, on this `CUDAGraph`."""

from __future__ import annotations

import itertools
import warnings
import weakref
from contextlib import nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction

from samedevice.check.findings.causes import Cause
from samedevice.check.simulator.core.capture import Capture, require_no_capture
from samedevice.check.simulator.core.devices import current_gpu
from samedevice.check.simulator.core.faults import not_simulated, recorded, report
from samedevice.check.simulator.core.tags import TAG, labels
from samedevice.check.simulator.cuda import streams
from samedevice.check.simulator.cuda.nodes import Node, Recorder, is_freed, poison
from samedevice.check.simulator.patching import Patches
from samedevice.check.simulator.state import machine, thread

_MODES = ("global", "thread_local", "relaxed")
_DEFAULT_STREAM = (
    "CUDA graphs must be captured on a non-default stream. "
    "(However, after capture, it's ok to replay them on the default stream.)"
)
_pool_ids = itertools.count(1)
_graphs: weakref.WeakKeyDictionary[CUDAGraph, None] = weakref.WeakKeyDictionary()


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self.reset()

    def reset(self) -> None:
        self._capture: Capture | None = None
        self._recorder: Recorder | None = None
        self._pool = graph_pool_handle()
        self._generators: list[Any] = []
        self._runs: list[tuple[Any, list[Node]]] = []
        """The nodes, in runs that belong to one random call or to none."""
        self._borrowed: list[Tensor] = []
        self._made: list[Tensor] = []
        self._overwritten: list[Tensor] = []
        """The results of later captures, which may lie in memory that this one has freed."""

    def register_generator_state(self, generator: Any) -> None:
        require_no_capture("Cannot register the state")
        self._generators.append(generator)

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global", **_: Any) -> None:
        stream = streams.current(current_gpu())
        if capture_error_mode not in _MODES:
            raise RuntimeError(f"Unknown capture error mode. Expected one of {_MODES}")
        if self._capture is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if stream.stream_id == 0:
            raise recorded(RuntimeError(_DEFAULT_STREAM))
        if thread.capture is not None:
            raise not_simulated("two captures at once in one thread")
        registered = (torch.cuda.default_generators[stream.device_index], *self._generators)
        thread.capture = capture = Capture(stream, capture_error_mode, dict.fromkeys(registered, 0))
        self._pool, self._recorder = pool or self._pool, Recorder(capture)
        machine.captures.append(capture)
        torch._C._push_on_torch_dispatch_stack(self._recorder)

    def capture_end(self) -> None:
        recorder = self._recorder
        if recorder is None:
            raise RuntimeError("capture_end() called before capture_begin().")
        capture = recorder.capture
        if streams.current(current_gpu()) != capture.stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        _stop_recording()
        self._recorder = None
        with DisableTorchFunction():
            for tensor in recorder.made.values():
                poison(tensor)
            capture.require_valid()
            self._capture, self._borrowed = capture, list(recorder.borrowed.values())
            self._made = list(recorder.made.values())
            self._share_pool(capture.stream)
        runs = itertools.groupby(recorder.nodes, attrgetter("draw"))
        self._runs = [(draw, list(nodes)) for draw, nodes in runs]
        if not self._runs:
            warnings.warn(
                "The CUDA Graph is empty. This usually means that the graph was attempted to be "
                "captured on wrong device or stream.",
                stacklevel=2,
            )

    def _share_pool(self, stream: streams.Stream) -> None:
        """The allocator hands a freed block out again, but only for the same stream."""
        kept = [tensor for tensor in self._made if not is_freed(tensor)]
        for other in [*_graphs]:
            is_shared = other is not self and other._pool == self._pool
            if is_shared and other._captured("pool()").stream == stream:
                other._overwritten += kept if any(map(is_freed, other._made)) else []
        _graphs[self] = None

    def _captured(self, call: str) -> Capture:
        if self._capture is None:
            raise RuntimeError(f"Called CUDAGraph::{call} without a preceding successful capture.")
        return self._capture

    def pool(self) -> tuple[int, int]:
        self._captured("pool()")
        return self._pool

    def instantiate(self) -> None:
        self._captured("instantiate")

    def replay(self) -> None:
        capture = self._captured("replay")
        require_no_capture("Cannot prepare for replay")
        if machine.active:
            machine.journal.counts[capture.stream.device_index + 1] += 1
            for site, to_device, to_host in capture.copies:
                machine.journal.add_transfers(site, to_device, to_host, 0)
        starts = {generator: generator.advance(by) for generator, by in capture.offsets.items()}
        with (
            DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch._C._AutoDispatchBelowADInplaceOrView(),  # versions do not move
            torch.no_grad(),  # restores the mode, which each node sets
        ):
            self._check_memory()
            for draw, nodes in self._runs:
                with _drawing(starts, *draw) if draw else nullcontext():
                    for node in nodes:
                        node.run()
            for tensor in self._overwritten:
                poison(tensor)

    def _check_memory(self) -> None:
        for tensor in self._borrowed:
            if machine.active and TAG in labels(tensor) and is_freed(tensor):
                poison(tensor)
                report(Cause.FREED_GRAPH_MEMORY, "a CUDA graph uses memory that was freed", tensor)


def _drawing(starts: dict[Any, int], generator: Any, offset: int, engine: torch.Generator) -> Any:
    return generator.lent(engine, starts[generator] + offset)


def _stop_recording() -> None:
    if thread.capture is not None:
        machine.captures.remove(thread.capture)
        thread.capture = None
        torch._C._pop_torch_dispatch_stack(None)


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pool_ids)


def make_graphed_callables(callables: Any, *args: Any, **kwargs: Any) -> Any:
    """They give the same results when they are run eagerly."""
    return callables


def install(patches: Patches) -> None:
    stand_ins = (CUDAGraph, graph_pool_handle, make_graphed_callables)
    for module in (torch.cuda, torch.cuda.graphs):
        patches.set(module, **{stand_in.__name__: stand_in for stand_in in stand_ins})
    patches.callback(_stop_recording)
