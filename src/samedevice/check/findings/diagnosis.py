"""From a failed call to a finding: which tensor strayed, what it is called, and why."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn

from samedevice.check.findings.causes import Cause
from samedevice.check.findings.finding import Finding, Location, TensorFacts
from samedevice.check.findings.frames import Stack, blamed, locations
from samedevice.check.findings.naming import Namer, Path

_MOVE_IT = "move it with `x = x.to(device)` before this line"
_PLAIN_CONTAINERS = (list, tuple, dict, set)


@dataclass(frozen=True, eq=False)
class Suspect:
    """A tensor that took part in a fault, and what is known of its past."""

    tensor: torch.Tensor
    facts: TensorFacts
    copied_at: Location | None = None
    """Where a copy of it was sent to a GPU."""
    copy_discarded: bool = False
    built_in_forward: bool = False
    missed_default_device: bool = False
    is_recurrent_state: bool = False
    related: Callable[[torch.Tensor], bool] = lambda tensor: False
    """Whether another tensor is an ancestor or a view of this one."""
    on_gpu: Callable[[torch.Tensor], bool] = lambda tensor: tensor.is_cuda


class _Verdict(NamedTuple):
    cause: Cause
    detail: object = ""
    evidence: Path | None = None
    """The path that shows the cause, which may lead to an ancestor of the stray tensor."""


def facts_of(tensor: torch.Tensor, device: str, name: str | None = None) -> TensorFacts:
    sizes = () if nn.parameter.is_lazy(tensor) or tensor.is_nested else tensor.shape
    return TensorFacts(device, tuple(sizes), str(tensor.dtype).removeprefix("torch."), name)


def explain(
    cause: Cause,
    message: str,
    *,
    tensors: Sequence[TensorFacts] = (),
    stack: Sequence[Location] = (),
    exception: str | None = None,
    detail: object = "",
    subject: str = "",
) -> Finding:
    """Fill in a cause's texts. They speak of the first tensor, unless given another `subject`."""
    stray = tensors[0] if tensors else TensorFacts("another device", (), "")
    words = {
        "name": f"`{subject or stray.name}`" if subject or stray.name else "the first tensor",
        "device": stray.device,
        "other": next((t.device for t in tensors if t.device != stray.device), "the GPU"),
        "detail": detail,
    }
    return Finding(
        kind=cause.kind,
        message=message,
        help=cause.remedy.format_map(words),
        cause=cause.explanation.format_map(words),
        at=blamed(stack),
        tensors=tuple(tensors),
        exception=exception,
        stack=tuple(stack),
    )


def diagnose(
    error: BaseException, suspects: Sequence[Suspect], stack: Stack, cause: Cause
) -> Finding:
    """Describe a fault. A `DEVICE_MISMATCH` is narrowed to its cause where the evidence allows."""
    namer = Namer(stack if suspects else ())
    paths = {suspect: _paths_to(suspect, namer) for suspect in suspects}
    verdict = _Verdict(cause, _MOVE_IT)
    if cause is Cause.DEVICE_MISMATCH and suspects:
        suspects = sorted(suspects, key=lambda suspect: _innocence(suspect, paths[suspect]))
        verdict = _why_it_strayed(suspects[0], paths[suspects[0]])
    return explain(
        verdict.cause,
        str(error).strip(),
        tensors=[_named(suspect, paths[suspect]) for suspect in suspects],
        stack=locations(stack),
        exception=type(error).__name__,
        detail=verdict.detail,
        subject=str(verdict.evidence or ""),
    )


def _paths_to(suspect: Suspect, namer: Namer) -> list[Path]:
    """Its own names, and those of the tensor that it came from. The best name is first."""
    own = namer.paths(lambda tensor: tensor is suspect.tensor)
    inherited = namer.paths(lambda t: t is not suspect.tensor and suspect.related(t))
    # A library's variable says little, unless it is an entry of something: `batch['actions']`.
    return sorted(
        own + inherited, key=lambda p: (not p.in_user_code, not (p.in_user_code or p.steps))
    )


def _named(suspect: Suspect, paths: list[Path]) -> TensorFacts:
    return replace(suspect.facts, name=str(paths[0])) if paths else suspect.facts


def _innocence(suspect: Suspect, paths: list[Path]) -> tuple[bool, ...]:
    """Sorts the likeliest stray first: on the CPU, not a scalar, and data rather than a weight."""
    on_gpu = suspect.facts.device != "cpu"
    is_weight = any(path.is_weight for path in paths)
    return on_gpu, not on_gpu and not suspect.facts.shape, on_gpu and is_weight


def _why_it_strayed(stray: Suspect, paths: list[Path]) -> _Verdict:
    for path in paths:
        if cause := _optimizer_cause(path):
            return _Verdict(cause, evidence=path)
    if stray.facts.device != "cpu":
        return _Verdict(Cause.TWO_GPUS)
    if stray.built_in_forward:
        return _Verdict(Cause.LAYER_BUILT_IN_FORWARD)
    if stray.copy_discarded:
        return _Verdict(Cause.TO_RESULT_DISCARDED, stray.copied_at)
    if stray.missed_default_device:
        return _Verdict(Cause.DEFAULT_DEVICE_IN_OTHER_THREAD)
    if stray.is_recurrent_state:
        return _Verdict(Cause.MEMORY_ON_CPU)
    for path in paths:
        if hidden := hiding_place(path, stray.tensor):
            return _Verdict(*hidden, evidence=path)
    if weights := [path for path in paths if _is_weight_of_cpu_module(path, stray)]:
        return _Verdict(Cause.MODULE_NOT_MOVED, evidence=weights[0])
    if stray.copied_at:
        return _Verdict(Cause.ONLY_COPY_MOVED, stray.copied_at)
    if entries := [path for path in paths if _is_in_batch(path)]:
        return _Verdict(Cause.BATCH_NOT_MOVED, evidence=entries[0])
    return _Verdict(Cause.DEVICE_MISMATCH, _how_to_place(stray.facts))


def _is_weight_of_cpu_module(path: Path, stray: Suspect) -> bool:
    """A module with other weights on the GPU was moved, and this one was replaced afterwards."""
    if not path.is_weight:
        return False
    module = path.steps[-1].holder
    return not any(map(stray.on_gpu, (*module.parameters(), *module.buffers())))


def _how_to_place(stray: TensorFacts) -> str:
    """The fix that suits the call which made the tensor."""
    call, place = stray.made_by or "", stray.origin
    if place is None or stray.made_in is not None:
        return _MOVE_IT
    if call in ("cpu", "to", "type", "type_as"):
        return f"keep it on the GPU at {place}, or move it back with `x = x.to(device)`"
    return f"give it a device at {place}, with `device=device` or `.to(device)`"


def _optimizer_cause(path: Path) -> Cause | None:
    """Whether the path leads to an optimizer's state or to one of its options."""
    for position, step in enumerate(path.steps):
        if isinstance(step.holder, torch.optim.Optimizer):
            keys = [later.key for later in path.steps[position:]]
            if keys[0] == "state":
                return Cause.OPTIMIZER_STATE
            if keys[0] in ("param_groups", "defaults") and "params" not in keys:
                return Cause.OPTIMIZER_OPTION
    return None


def hiding_place(path: Path, tensor: torch.Tensor) -> tuple[Cause, str] | None:
    """Whether a module holds the tensor in a way that `Module.to()` cannot see."""
    position = path.unregistered_step
    if position is None:
        return None
    attribute, *inside = path.steps[position:]
    containers = [step.holder for step in inside if not step.registered]
    if not all(isinstance(holder, _PLAIN_CONTAINERS) for holder in containers):
        return None  # some other object's business, such as a replay buffer
    if containers and (inside[-1].registered or isinstance(tensor, nn.Parameter)):
        return Cause.MODULE_IN_PLAIN_CONTAINER, type(containers[0]).__name__
    return Cause.UNREGISTERED_TENSOR, attribute.key


def _is_in_batch(path: Path) -> bool:
    """Whether the tensor is an entry of something that the program itself calls a batch."""
    holder = path.steps[-2].text if len(path.steps) > 1 else ""
    return bool(path.steps) and "batch" in (path.variable + holder).lower()
