"""Copies to and from pinned memory, which the host does not wait for.

NumPy reaches that memory without passing through PyTorch, so its arrays need watching of their own.
"""

from __future__ import annotations

import functools
import weakref
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samedevice.check.findings.causes import Cause
from samedevice.check.findings.frames import call_sites, locate
from samedevice.check.patching import Patches
from samedevice.check.simulator.faults import describe_silent
from samedevice.check.simulator.ordering import accesses
from samedevice.check.simulator.ordering.accesses import Access
from samedevice.check.simulator.ordering.regions import region_of
from samedevice.check.simulator.ordering.timeline import Clock
from samedevice.check.simulator.state import machine
from samedevice.check.simulator.tags import labels

_HAS_ARRAY = "_samedevice_has_array"
_MOST_UPLOADS = 16
_READERS = """__getitem__ __iter__ __repr__ __str__ __format__ __bool__ __int__ __float__
    __reduce__ __reduce_ex__ astype copy flatten item tobytes tolist argmax argmin argsort"""


class _Upload(NamedTuple):
    memory: Tensor
    access: Access
    checksum: int


_uploads: deque[_Upload] = deque(maxlen=_MOST_UPLOADS)
"""Pending uploads from memory that has a NumPy array on it."""
_unready: list[weakref.finalize] = []


def copy(host: Tensor, device: int, is_download: bool, is_async: bool = True) -> None:
    timeline, found = machine.timeline, labels(host)
    if (region := region_of(host)) is None:
        return
    queue = timeline.current(device)
    access = Access(queue, is_download, region, timeline.now, call_sites()[0], "copy")
    accesses.use_on_queue(host, access)
    timeline.expect_copy(queue)
    if _HAS_ARRAY in found:
        _verify(lambda upload: labels(upload.memory) is found and upload.access.region == region)
        if is_download:
            forget_uploads(host)
        elif is_async and host.is_contiguous():
            _uploads.append(_Upload(host.data, access, _checksum(host.data)))


def forget_uploads(tensor: Tensor) -> None:
    """PyTorch itself has written to the memory, and that was judged on its own line."""
    _take(lambda upload: labels(upload.memory) is labels(tensor))


def _take(is_chosen: Callable[[_Upload], bool]) -> list[_Upload]:
    with machine.timeline.lock:
        taken = [_uploads.popleft() for _ in range(len(_uploads))]
        _uploads.extend(upload for upload in taken if not is_chosen(upload))
    return [upload for upload in taken if is_chosen(upload)]


def _verify(is_chosen: Callable[[_Upload], bool]) -> None:
    for upload in _take(is_chosen):
        if _checksum(upload.memory) != upload.checksum:
            message = "before this line, NumPy overwrote memory that may not have been sent"
            accesses.report(Cause.UPLOAD_RACE, message, upload.memory, upload.access)


def _checksum(memory: Tensor) -> int:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return zlib.crc32(memory.reshape(-1).view(torch.uint8).numpy().data)


def as_array(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    """Taking an array of a pending download is no fault yet, since a wait may come first."""
    labels(tensor)[_HAS_ARRAY] = True
    region = region_of(tensor)
    if not (region and (download := accesses.conflict(tensor, None, False, region))):
        return array
    message, site = "NumPy reads a copy that may not have arrived", download.site
    finding = describe_silent(
        Cause.DOWNLOAD_RACE, message, tensor, since=(site, download.call), detail=locate(site)
    )
    watched, journal = array.view(_UnreadyArray), machine.journal

    def report_if_pending() -> None:
        if download.is_pending:
            journal.add(finding, "finding")

    # An array that is dropped before any wait was read by native code, out of sight.
    watched.report = weakref.finalize(watched, report_if_pending)
    _unready[:] = [*(report for report in _unready if report.alive), watched.report]
    return watched


class _UnreadyArray(np.ndarray):
    report: Any = staticmethod(lambda: None)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_read, kwargs["out"]))
        return getattr(ufunc, method)(*map(_read, inputs), **kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        self.report()
        return super().__array_function__(func, types, args, kwargs)


def _read(value: Any) -> Any:
    if isinstance(value, _UnreadyArray):
        value.report()
        return value.view(np.ndarray)
    return value


def _call_reader(array: _UnreadyArray, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(_read(array), name)(*args, **kwargs)


for _name in _READERS.split():
    setattr(_UnreadyArray, _name, functools.partialmethod(_call_reader, _name))


def _before_wait(clock: Clock) -> None:
    if _uploads:
        _verify(lambda upload: upload.access.time <= clock.get(upload.access.queue, -1))


def _conclude() -> None:
    _uploads.clear()
    while _unready:
        _unready.pop()()


def watch(patches: Patches) -> None:
    machine.timeline.before_wait.append(_before_wait)
    patches.callback(_conclude)
