"""Following a program through its steps, which tells what memory is for and whether it grows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from samedevice.check.memory import usage
from samedevice.check.memory.ledger import activity
from samedevice.check.simulator.patching import Patches
from samedevice.check.simulator.state import machine
from samedevice.check.simulator.tags import tensors_in

_called: set[int] = set()
"""The models that have been called in this step, by `id`."""


def _call_module(call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    depth = activity.module_depth
    if not depth:
        _note_model(module)
    activity.module_depth = depth + 1
    try:
        return call(module, *args, **kwargs)
    finally:
        activity.module_depth = depth


def _note_model(model: nn.Module) -> None:
    ledger = machine.memory
    if ledger.now.in_backward:  # checkpointing calls parts of it again
        return
    if id(model) in _called:
        _end_step()
    _called.add(id(model))
    # A loss is a module too, and nobody puts it in eval mode.
    if model.training == ledger.now.is_inference and (model._modules or model._parameters):
        ledger.advance(is_inference=not model.training)
    if _is_due(ledger.now.step):
        tensors = (
            t for m in model.modules() for t in (*m._parameters.values(), *m._buffers.values())
        )
        ledger.label(tensors, usage.WEIGHTS)


def _is_due(step: int) -> bool:
    """Ever more rarely, so that the cost vanishes."""
    return step.bit_count() <= 1


def _end_step() -> None:
    _called.clear()
    machine.memory.advance(step=machine.memory.now.step + 1)


def _before_step(*_: Any) -> None:
    activity.in_optimizer = True


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    activity.in_optimizer = False
    if _is_due(machine.memory.now.step):
        for state in optimizer.state.values():
            if isinstance(state, dict):
                machine.memory.label(tensors_in(state.values()), usage.OPTIMIZER_STATE)
    _end_step()


def _run_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    ledger, depth = machine.memory, activity.module_depth
    was_in_backward = ledger.now.in_backward
    ledger.advance(in_backward=True, backward_passes=ledger.now.backward_passes + 1)
    activity.module_depth = 0
    try:
        return run(*args, **kwargs)
    finally:
        activity.module_depth = depth
        ledger.advance(in_backward=was_in_backward)
        if not ledger.options.detailed:  # the engine made the gradients out of sight
            ledger.label_parameters()


def install(patches: Patches) -> None:
    patches.callback(_called.clear)
    patches.wrap(nn.Module, "__call__", _call_module)
    patches.wrap(torch.autograd, "_engine_run_backward", _run_backward)
    patches.callback(register_optimizer_step_pre_hook(_before_step).remove)
    patches.callback(register_optimizer_step_post_hook(_after_step).remove)
