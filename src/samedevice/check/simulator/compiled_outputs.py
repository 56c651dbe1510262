"""The outputs of code that `torch.compile` would replay as CUDA graphs, and when they expire.

This follows `torch._inductor.cudagraph_trees`. A call begins a new step unless a backward pass is
outstanding, or the program marks its steps itself. A new step frees the outputs of functions that
are still being warmed up or recorded, and using one then raises. Those of a replay are overwritten
in silence by the next replay.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from samedevice.check.findings.causes import Cause
from samedevice.check.findings.frames import callers
from samedevice.check.simulator.api import Api, Args, Kwargs
from samedevice.check.simulator.faults import refuse, warn
from samedevice.check.simulator.state import CPU, machine
from samedevice.check.simulator.tags import begin_at, device_of, labels, operands, tensors_in

_RUN = "_samedevice_run"
_RUNS_BEFORE_REPLAY = 2
_DYNAMO_FRAMES = "torch._dynamo.eval_frame"
_FREED = (
    "Error: accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run."
)
_OVERWRITTEN = "a later replay has overwritten this output of CUDAGraphs; CUDA raises no error"
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")


@dataclass
class _Output:
    storage: weakref.ref[torch.UntypedStorage]
    function: GraphedFunction
    is_replayed: bool


@dataclass
class _Tree:
    """What one thread has run on one GPU."""

    outputs: list[_Output] = field(default_factory=list)
    """Of the current step."""
    overwritable: list[_Output] = field(default_factory=list)
    """Of replays in earlier steps."""
    awaits_backward: bool = False
    mark: int = 0

    def begin_call(self) -> None:
        last_mark, self.mark = self.mark, machine.marked_steps
        if self.mark != last_mark if self.mark else not self.awaits_backward:
            for output in self.outputs:
                if output.is_replayed:
                    self.overwritable.append(output)
                else:
                    _expire(output)
            self.outputs = []

    def overwrite(self, function: GraphedFunction) -> None:
        for output in self.overwritable:
            if output.function is function:
                _expire(output)
        self.overwritable = [o for o in self.overwritable if o.function is not function]


class Steps(threading.local):
    """Where each thread is, in one simulation."""

    def __init__(self) -> None:
        self.is_inside = False
        self.trees: dict[int, _Tree] = {}


class GraphedFunction:
    def __init__(self, compiled: Callable[..., Any], original: Any, here: Steps) -> None:
        self._compiled, self._here = compiled, here
        self._module = getattr(original, "__self__", None)
        self._runs = 0
        self._gpu: int | None = None
        """Where its last call would have been a graph."""

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        if self._here.is_inside:  # it is compiled as a part of its caller
            return self._compiled(*args, **kwargs)
        inputs = tensors_in(tree_leaves((args, kwargs)))
        gpu = max(map(device_of, inputs), default=CPU)
        gpu = self._gpu if gpu == CPU and self._gpu is not None else gpu
        tree = self._here.trees.setdefault(gpu, _Tree())
        if self._gpu is not None or not self._runs:
            tree.begin_call()
        run = _Run(self._module)
        self._here.is_inside = True
        try:
            with run:
                result = self._compiled(*args, **kwargs)
        finally:
            self._here.is_inside = False
        self._runs += 1
        with DisableTorchFunction():
            made = [t for t in tensors_in(tree_leaves(result)) if labels(t).get(_RUN) is run.name]
            self._gpu = run.gpu if run.is_one_graph else None
            if self._gpu is not None:
                self._note_outputs(self._here.trees.setdefault(self._gpu, _Tree()), made)
        return result

    def _note_outputs(self, tree: _Tree, outputs: list[Tensor]) -> None:
        def note_backward(gradients: Any) -> None:
            tree.awaits_backward = False

        tree.overwrite(self)
        tree.outputs = [output for output in tree.outputs if output.storage() is not None]
        for tensor in outputs:
            if type(tensor) is Tensor and tensor.layout is torch.strided:
                begin_at(tensor, device_of(tensor), "torch.compile")
                storage = weakref.ref(tensor.untyped_storage())
                tree.outputs.append(_Output(storage, self, self._runs > _RUNS_BEFORE_REPLAY))
            if tensor.grad_fn is not None:
                tree.awaits_backward = True
                tensor.grad_fn.register_prehook(note_backward)


class _Run(TorchFunctionMode):
    """Notes the memory that one call makes, and whether Inductor would surely make it a graph.

    Where it might skip CUDA graphs or break the graph, nothing is claimed about the outputs.
    """

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.name = object()
        self.gpu: int | None = None
        self._is_regular = True
        self._transfers = machine.journal.transfer_events
        buffers = module.buffers() if isinstance(module, nn.Module) else ()
        self._buffers = {id(labels(buffer)) for buffer in buffers}

    @property
    def is_one_graph(self) -> bool:
        return self._is_regular and machine.journal.transfer_events == self._transfers

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if not self._is_regular or name == "__get__":
            return result
        if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
            self._is_regular = all(map(self._may_change, tensors_in(args[:1])))
        given = {id(labels(tensor)) for tensor in operands(args, kwargs or {})}
        for tensor in tensors_in([result]):
            if id(labels(tensor)) not in given:
                labels(tensor)[_RUN] = self.name
                self.gpu = device_of(tensor) if self.gpu is None else self.gpu
                if device_of(tensor) != self.gpu or self.gpu == CPU or _is_compiler_disabled():
                    self._is_regular = False
        return result

    def _may_change(self, tensor: Tensor) -> bool:
        """A graph may write to its own memory and to weights, but not to an input."""
        own = labels(tensor)
        is_weight = isinstance(tensor, nn.Parameter) or id(own) in self._buffers
        return is_weight or own.get(_RUN) is self.name


def _is_compiler_disabled() -> bool:
    """Whether `torch.compiler.disable` has been entered since the compiled function was."""
    inside = takewhile(
        lambda frame: frame.f_code is not GraphedFunction.run.__code__, callers(sys._getframe())
    )
    scopes = (f.f_locals for f in inside if f.f_globals.get("__name__") == _DYNAMO_FRAMES)
    return any(type(scope.get("self")).__name__ == "DisableContext" for scope in scopes)


def _expire(output: _Output) -> None:
    if (storage := output.storage()) is not None:
        expired, key = machine.expired_outputs, id(vars(storage))
        expired[key] = output.is_replayed, weakref.ref(storage, lambda _: expired.pop(key, None))


def refuse_expired(api: Api, args: Args, kwargs: Kwargs) -> None:
    if "." in api.name or api.name.endswith("_like") or api.name.startswith("new_"):
        return  # these ask only for a shape, a type or a device
    for tensor in operands(args, kwargs):
        if entry := machine.expired_outputs.get(id(labels(tensor))):
            if entry[0]:
                warn(Cause.OVERWRITTEN_OUTPUT, _OVERWRITTEN, tensor, level="finding")
            else:
                refuse(RuntimeError(_FREED), tensor, cause=Cause.OVERWRITTEN_OUTPUT)
