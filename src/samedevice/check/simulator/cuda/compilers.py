"""Compilers, and code that is built for a GPU: run eagerly where that is faithful, else refused."""

from __future__ import annotations

import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.utils._pytree import tree_leaves

from samedevice.check.simulator.api import Api, Args, Kwargs, handles
from samedevice.check.simulator.calls import DeviceCheck, OperatorMode, home_tag
from samedevice.check.simulator.devices import as_device
from samedevice.check.simulator.faults import not_simulated
from samedevice.check.simulator.interception import intercepting, stepping_aside
from samedevice.check.simulator.patching import Patches
from samedevice.check.simulator.state import CPU, machine
from samedevice.check.simulator.tags import Tag, device_of, operands, stamp

_ASKS_ABOUT_DEVICES = re.compile(r"prim::(device|is_cuda)|aten::(to|cuda|cpu|type_as)\b|Device =")


def _run_eagerly(patches: Patches, eval_frame: ModuleType) -> None:
    """`torch.compile` returns what it always does, but runs the original code."""
    patches.set(eval_frame, _stance=eval_frame.DynamoStance("force_eager"))


@handles("cond")
def _cond(api: Api, args: Args, kwargs: Kwargs) -> Any:
    predicate, if_true, if_false, inputs = args
    with intercepting():
        return (if_true if predicate else if_false)(*inputs)


def _export(export: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Tracing takes a simulated device for a real one. A model on the CPU can still be traced."""
    leaves = tree_leaves((args, kwargs))
    weights = (
        t for leaf in leaves if isinstance(leaf, nn.Module) for t in leaf.state_dict().values()
    )
    if any(isinstance(t, Tensor) and device_of(t) != CPU for t in (*leaves, *weights)):
        raise not_simulated(
            "exporting a model that is on the GPU; a copy on the CPU can be exported"
        )
    with stepping_aside(), Patches() as patches:
        from torch._dynamo import eval_frame

        patches.set(eval_frame, _stance=eval_frame.DynamoStance())  # compile as usual
        return export(*args, **kwargs)


def _run_script(call: Callable[..., Any], script: Any, *args: Any, **kwargs: Any) -> Any:
    """TorchScript runs below the simulator, so only its operators can be checked."""
    tensors = operands(args, kwargs) + _weights_of(getattr(script, "owner", None))
    with DisableTorchFunction(), torch.jit.optimized_execution(False):
        home = home_tag(tensors) if tensors else Tag(CPU)
        machine.journal.counts[home.device + 1] += 1
        # A script that asks for a tensor's device hears "cpu", so it cannot be held to its answer.
        asks = _ASKS_ABOUT_DEVICES.search(str(script.inlined_graph))
        mode = _ScriptMode(None if asks else DeviceCheck(tensors), home)
        try:
            result = mode.run(call, (script, *args), kwargs)
        except RuntimeError as error:
            if mode.error is None:
                raise
            raise RuntimeError(f"{error}{mode.error}") from mode.error
        stamp(tree_leaves(result), home)
        return result


class _ScriptMode(OperatorMode):
    """Keeps the exception, of which the TorchScript interpreter passes on nothing."""

    error: Exception | None = None

    def __torch_dispatch__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__torch_dispatch__(*args, **kwargs)
        except Exception as error:
            self.error = error
            raise


def _weights_of(module: Any) -> list[Tensor]:
    if module is None:
        return []
    parameters: Any = torch._C.ParameterDict(module)
    own = [tensor for _, tensor in parameters.items() if tensor is not None]
    return own + [t for _, child in torch._C.ModuleDict(module).items() for t in _weights_of(child)]


def _load_script(
    load: Callable[..., Any], f: Any, map_location: Any = None, *a: Any, **k: Any
) -> Any:
    if map_location is None or as_device(map_location).type != "cuda":
        return load(f, map_location, *a, **k)
    return load(f, "cpu", *a, **k).to(map_location)


def _build_extension(build: Callable[..., Any], name: str, sources: Any, *a: Any, **k: Any) -> Any:
    files = [sources] if isinstance(sources, str) else sources
    if k.get("with_cuda") or any(str(file).endswith((".cu", ".cuh")) for file in files):
        raise not_simulated(f"the CUDA extension {name!r}")
    return build(name, sources, *a, **k)


def _launch_triton(index: Callable[..., Any], kernel: Any, grid: Any) -> Any:
    raise not_simulated("Triton kernels")


def install(patches: Patches) -> None:
    patches.when_imported("torch._dynamo.eval_frame", lambda module: _run_eagerly(patches, module))
    patches.wrap_when_imported("torch.export", "export", _export)
    patches.wrap_when_imported("torch.onnx", "export", _export)
    for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        patches.wrap(kind, "__call__", _run_script)
    patches.wrap(torch.jit, "load", _load_script)
    patches.wrap_when_imported("torch.utils.cpp_extension", "_jit_compile", _build_extension)
    patches.wrap_when_imported("triton.runtime.jit", "KernelInterface.__getitem__", _launch_triton)
