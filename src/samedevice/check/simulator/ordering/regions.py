"""The part of a storage that a call touches, so that work on separate slices is no race."""

from __future__ import annotations

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from samedevice.check.simulator.tags import PLAIN_TYPES

_MOST_WORK = 10_000
_BASE_ADDRESS = 4096


class Region(NamedTuple):
    """In bytes."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item: int
    is_partial: bool = False
    """Whether indices choose among its elements."""

    @property
    def end(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return self.start + sum((size - 1) * stride for size, stride in steps) + self.item

    def meets(self, other: Region) -> bool:
        """Whether the two certainly share a byte."""
        if self.is_partial or other.is_partial:
            part, whole = (self, other) if self.is_partial else (other, self)
            is_dense = whole.end - whole.start == np.prod(whole.shape) * whole.item
            is_within = whole.start <= part.start and part.end <= whole.end
            return not whole.is_partial and bool(is_dense) and is_within
        try:
            return np.shares_memory(self._as_array(), other._as_array(), _MOST_WORK)  # type: ignore[arg-type]
        except RuntimeError:  # too hard to tell
            return False

    def _as_array(self) -> np.ndarray:
        """An array with this layout, whose memory does not exist and is never read."""
        interface = {
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.item}",
            "data": (_BASE_ADDRESS + self.start, True),
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def region_of(tensor: Tensor, is_partial: bool = False) -> Region | None:
    """None for a tensor that is empty, or is not a plain view of a storage."""
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided
    if not is_plain or tensor.is_nested or not tensor.numel() or torch._C._is_tracing():
        return None
    item = tensor.element_size()
    strides = tuple(stride * item for stride in tensor.stride())
    return Region(int(tensor.storage_offset()) * item, tensor.shape, strides, item, is_partial)
