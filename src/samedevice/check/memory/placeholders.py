"""Running without values, so that a program may be far larger than the host.

A large result is zeros that are never touched, which cost address space and no RAM. Small operators
still run, so that masks, counters and stopping rules work. A placeholder's storage is labelled, and
so is whatever is computed from it, which is how the report can say where one steered the program.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import mmap
import os
import sys
import zipfile
from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from samedevice.check.findings.causes import Cause
from samedevice.check.findings.frames import Owner, Site, call_sites, callers, owner_of
from samedevice.check.memory.claims import storage_of
from samedevice.check.memory.shapes import Layout, layouts_in, predict
from samedevice.check.memory.sizes import GIB, KIB, MIB
from samedevice.check.simulator.api import Args, Kwargs
from samedevice.check.simulator.faults import warn
from samedevice.check.simulator.patching import Patches
from samedevice.check.simulator.state import machine
from samedevice.check.simulator.tags import tensors_in

_UNPREDICTED = object()
_UNKNOWN, _WEIGHED = "_samedevice_unknown", "_samedevice_weighed"

# In elements. Integers and booleans get more, because masks and indices steer programs.
_MOST_FLOATS, _MOST_INTEGERS, _MOST_WHEN_FULL = 1 << 18, 1 << 22, 1 << 12
_MOST_HELD = 384 * MIB
"""The RAM that small results may take together."""

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42

_GATHERS = frozenset(("index", "_unsafe_index", "index_select", "embedding", "gather", "take"))
_EMPTIES = frozenset(("empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"))
_SHAPED_LIKE = frozenset(
    """zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones
    new_full""".split()  # noqa: SIM905
)
_OVERWRITES = frozenset(("copy_", "fill_", "zero_", "normal_", "uniform_", "random_"))
_CHECKS = frozenset(("_assert_async", "_linalg_check_errors"))
_PASS_CHECKS = frozenset(("all", "_is_all_true"))
"""Their placeholder is true, so that a program's checks of its values pass."""


class _Weight:
    """Labels a storage that takes RAM, and keeps the total."""

    total = 0

    def __init__(self, size: int) -> None:
        self._size = size
        _Weight.total += size

    def __del__(self) -> None:
        type(self).total -= self._size


def placeholder(layout: Layout) -> Tensor:
    if layout.nbytes < 64 * KIB:
        tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype).zero_()
    else:
        flags = {"flags": mmap.MAP_PRIVATE | _MAP_NORESERVE} if os.name == "posix" else {}
        pages = mmap.mmap(-1, layout.nbytes, **flags)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        tensor = torch.empty(0, dtype=layout.dtype).set_(storage, 0, layout.shape, layout.strides)
    mark_unknown([tensor])
    return tensor


def placeholders(prediction: Any) -> Any:
    if isinstance(prediction, Layout):
        return placeholder(prediction)
    if isinstance(prediction, tuple | list):
        return type(prediction)(map(placeholders, prediction))
    return prediction


def mark_unknown(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if (storage := storage_of(tensor)) is not None:
            vars(storage)[_UNKNOWN] = True


def is_unknown(tensor: Tensor) -> bool:
    storage = storage_of(tensor)
    return storage is not None and holds_placeholders(storage)


def holds_placeholders(storage: torch.UntypedStorage) -> bool:
    return _UNKNOWN in vars(storage)


def _is_small(count: int, dtype: torch.dtype) -> bool:
    if _Weight.total > _MOST_HELD:
        return count <= (_MOST_WHEN_FULL if dtype.is_floating_point else _MOST_FLOATS)
    return count <= (_MOST_FLOATS if dtype.is_floating_point else _MOST_INTEGERS)


def _is_large_placeholder(tensor: Tensor) -> bool:
    count = tensor.untyped_storage().nbytes() // tensor.itemsize
    return is_unknown(tensor) and not _is_small(count, tensor.dtype)


def run(op: OpOverload, args: Args, kwargs: Kwargs, inputs: list[Tensor]) -> Any:
    """Compute an operator's result if that is cheap, and otherwise make up one of its shape."""
    name, written = op._opname, _written(op, args, kwargs)
    read = inputs[1:] if name in _OVERWRITES or name in _SHAPED_LIKE or name in _EMPTIES else inputs
    unknown = any(map(is_unknown, read))
    if unknown and name in _CHECKS:
        return None
    if name == "resize_":
        return _resize(op, args, kwargs)
    if _returns_a_value(op):
        return _read(op, args, kwargs, inputs) if unknown else op(*args, **kwargs)
    if name == "index":
        args = args[0], _without_masks(args[1])
    costly = inputs[1:] if name in _GATHERS else read + written
    small = all(_is_small(tensor.numel(), tensor.dtype) for tensor in costly)
    small = small and not any(map(_is_large_placeholder, written))  # it would fill up, row by row
    if (
        written
        and "out" not in kwargs
        and (small or name.startswith(("_foreach", "_fused", "_amp")))
    ):
        prediction = None  # nothing new is made
    else:
        try:
            prediction = predict(op, args, kwargs)
        except Exception:
            prediction = _UNPREDICTED
        if prediction is _UNPREDICTED:
            return _run_unpredicted(op, args, kwargs, unknown)
        layouts = layouts_in(prediction)
        if name in _EMPTIES and layouts[0].nbytes < GIB:
            return op(*args, **kwargs)  # untouched too, and its storage can be resized
        small = small and all(_is_small(layout.extent, layout.dtype) for layout in layouts)
    if small:
        try:
            return _compute(op, args, kwargs, unknown, written)
        except (RuntimeError, IndexError):
            if not unknown:
                raise
            prediction = predict(op, args, kwargs)  # which raises unless the values were at fault
    return _skip(op, args, kwargs, prediction, written)


def _compute(
    op: OpOverload, args: Args, kwargs: Kwargs, unknown: bool, written: list[Tensor]
) -> Any:
    result = op(*args, **kwargs)
    outputs = tensors_in([result]) + written
    if unknown:
        mark_unknown(outputs)
        if op._opname in _PASS_CHECKS and not result.dim():
            result.fill_(True)
    for tensor in outputs:
        storage = storage_of(tensor)
        if storage is not None and storage.nbytes() == tensor.nbytes:
            if op._opname in _OVERWRITES and not unknown:
                vars(storage).pop(_UNKNOWN, None)
            if tensor.nbytes > 4 * _MOST_WHEN_FULL and _WEIGHED not in vars(storage):
                vars(storage)[_WEIGHED] = _Weight(tensor.nbytes)
    return result


def _skip(
    op: OpOverload, args: Args, kwargs: Kwargs, prediction: Any, written: list[Tensor]
) -> Any:
    returns = op._schema.returns
    if not written or (returns and returns[0].alias_info is None):
        mark_unknown(written)
        result = placeholders(prediction)
        return result.fill_(True) if op._opname in _PASS_CHECKS and not result.dim() else result
    for tensor, layout in zip(written, layouts_in(prediction), strict=False):
        if tensor.shape != layout.shape:  # an `out` argument is resized
            tensor.set_(placeholder(layout).untyped_storage(), 0, layout.shape, layout.strides)
    mark_unknown(written)
    return None if not returns else written[0] if len(returns) == 1 else tuple(written)


def _resize(op: OpOverload, args: Args, kwargs: Kwargs) -> Tensor:
    tensor, shape = args[:2]
    storage = tensor.untyped_storage()
    if storage.resizable() or prod(shape) * tensor.itemsize <= storage.nbytes():
        return op(*args, **kwargs)
    flat = placeholder(Layout((prod(shape),), (1,), tensor.dtype))
    return op(tensor.set_(flat), *args[1:], **kwargs)


def _written(op: OpOverload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    found = (args[i] if i < len(args) else kwargs.get(name) for i, name in _mutable_arguments(op))
    return tensors_in(found)


@functools.cache
def _returns_a_value(op: OpOverload) -> bool:
    return torch.Tag.data_dependent_output in op.tags


@functools.cache
def _mutable_arguments(op: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info is not None and a.alias_info.is_write]


def _run_unpredicted(op: OpOverload, args: Args, kwargs: Kwargs, unknown: bool) -> Any:
    """The shapes are wrong, or depend on values, or the operator has no meta kernel."""
    name, is_dynamic = op._opname, torch.Tag.dynamic_output_shape in op.tags
    if name == "nonzero" and not kwargs:
        return _nonzero(args[0])
    if name == "masked_select" and is_unknown(args[1]):
        count = len(_nonzero(torch.broadcast_tensors(*args)[1]))
        return placeholder(Layout((count,), (1,), args[0].dtype))
    if is_dynamic and unknown and name not in ("masked_select", "index"):
        _warn_of_shape(name, "zeros")
    result = _compute(op, args, kwargs, unknown, _written(op, args, kwargs))
    if name == "_pack_padded_sequence" and not is_unknown(args[1]):
        vars(result[1].untyped_storage()).pop(_UNKNOWN, None)  # batch sizes follow from lengths
    return result


def _nonzero(mask: Tensor) -> Tensor:
    if not is_unknown(mask):
        return mask.nonzero()
    _warn_of_shape("nonzero", "its largest size")
    return placeholder(Layout((mask.numel(), mask.dim()), (1, mask.numel()), torch.int64))


def _without_masks(indices: list[Tensor | None]) -> list[Tensor | None]:
    """The meta kernel can follow positions, where it cannot follow a mask."""
    positions: list[Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8) and index.dim()
        positions += _nonzero(index).unbind(1) if index is not None and is_mask else [index]
    return positions


def _warn_of_shape(name: str, taken: str) -> None:
    message = f"a shape depends on values that were not computed, in `{name}`; {taken} stood in"
    warn(Cause.VALUE_UNKNOWN, message)


def _read(op: OpOverload, args: Args, kwargs: Kwargs, inputs: list[Tensor]) -> Any:
    """`item`, `equal` and their like, of a placeholder."""
    is_single = op._opname == "_local_scalar_dense"
    note_read(steers=not (is_single and inputs[0].is_floating_point()))
    return op(*args, **kwargs) if is_single else inputs[0].shape == inputs[1].shape


def note_read(steers: bool) -> None:
    """A float is mostly read to be printed. An integer or a truth value is read to be acted on."""
    frames = (f for f in callers(sys._getframe()) if f.f_code.co_name != "__torch_function__")
    owners = (owner_of(frame.f_code.co_filename) for frame in frames)
    if next(filter(None, owners), None) is Owner.RUNTIME:  # PyTorch's checks of its arguments
        return
    site, library = call_sites()
    machine.memory.read_at[site] = None
    if steers or _decides(library or site):
        message = "a branch or a size may depend on a value that was not computed"
        warn(Cause.VALUE_UNKNOWN, message)


@functools.lru_cache(maxsize=1024)
def _decides(site: Site | None) -> bool:
    """Whether the line goes on to compare something, or to branch."""
    if site is None:
        return False
    code, offset = site
    lines = {start: line for start, _, line in code.co_lines()}
    line, own_line = None, None
    for step in dis.get_instructions(code):
        line = lines.get(step.offset, line)
        if step.offset <= offset:
            own_line = line
        elif line != own_line:
            return False
        elif step.opname == "COMPARE_OP" or "_IF_" in step.opname:
            return True
    return False


def _export(export: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`tolist` and `numpy` read memory without any operator."""
    with torch._C.DisableTorchFunction():
        if not machine.memory.options.values and is_unknown(tensor):
            note_read(steers=not tensor.is_floating_point())
    return export(tensor, *args, **kwargs)


def _load(load: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
    """Map the file, so that weights which are never read are never loaded."""
    is_mappable = isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f)
    if is_mappable and not machine.memory.options.values:
        f, kwargs = os.fspath(f), kwargs | {"mmap": True}
    return load(f, *args, **kwargs)


def _note_saving(locate: Callable[[Any], str], storage: Any) -> str:
    if holds_placeholders(getattr(storage, "_untyped_storage", storage)):
        warn(Cause.VALUE_UNKNOWN, "what is saved here holds placeholders, not trained values")
    return locate(storage)


def install(patches: Patches) -> None:
    for name in ("tolist", "numpy"):
        patches.wrap(Tensor, name, _export)
    patches.wrap(torch, "load", _load)
    patches.wrap(torch.serialization, "location_tag", _note_saving)
    if sys.platform == "linux":  # with huge pages, malloc's header would cost each tensor 2 MiB
        prctl = ctypes.CDLL(None).prctl
        patches.callback(
            prctl, _PR_SET_THP_DISABLE, prctl(_PR_GET_THP_DISABLE, 0, 0, 0, 0), 0, 0, 0
        )
        prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
