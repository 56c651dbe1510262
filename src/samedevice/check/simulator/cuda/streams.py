"""Streams and events. Simulated work is finished when its call returns, so nothing is pending."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any, Self

import torch

from samedevice.check.findings.causes import Cause
from samedevice.check.simulator.core import traffic
from samedevice.check.simulator.core.capture import Capture, check_wait
from samedevice.check.simulator.core.devices import as_device, checked_gpu, gpu_index
from samedevice.check.simulator.core.faults import warn
from samedevice.check.simulator.patching import Patches
from samedevice.check.simulator.state import machine, thread

_CUDA = 1  # c10::DeviceType
_NativeStream: Any = torch.Stream
_stream_ids = itertools.count(1)


class Stream(_NativeStream):
    """Derived from the native class only because `Tensor.record_stream` insists on it."""

    def __new__(cls, device: Any = None, priority: int = 0, **packed: int) -> Self:
        packed = packed or {
            "stream_id": next(_stream_ids),
            "device_index": gpu_index(device),
            "device_type": _CUDA,
        }
        return super().__new__(cls, **packed)

    def __init__(self, device: Any = None, priority: int = 0, **packed: int) -> None:
        self.priority, self.cuda_stream = priority, self.stream_id
        self._outer: list[Stream] = []

    @property
    def packed(self) -> tuple[int, int, int]:
        return self.stream_id, self.device_index, self.device_type

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: Stream) -> None:
        self.wait_event(stream.record_event())

    def query(self) -> bool:
        check_wait()
        return True

    def is_capturing(self) -> bool:
        return any(capture.includes(self) for capture in machine.captures)

    def synchronize(self) -> None:
        traffic.count(syncs=1)

    def __enter__(self) -> Self:
        self._outer.append(current(thread.current_gpu))
        select(self)
        return self

    def __exit__(self, *error: object) -> None:
        select(self._outer.pop())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.packed == other.packed

    def __hash__(self) -> int:
        return hash(self.packed)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class Event:
    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self.enable_timing = enable_timing
        self.device: torch.device | None = None
        self._recorded_at: float | None = None
        self._capture: Capture | None = None

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current(thread.current_gpu)
        self.device, self._recorded_at = stream.device, time.perf_counter()
        self._capture = thread.capture if stream.is_capturing() else None

    def wait(self, stream: Stream | None = None) -> None:
        """There is never anything to wait for, but a capture spreads to the stream that waits."""
        if self._capture in machine.captures:
            self._capture.join(stream or current(thread.current_gpu))

    def query(self) -> bool:
        if self._recorded_at is not None:
            check_wait()
        return True

    def synchronize(self) -> None:
        if self._recorded_at is not None:
            traffic.count_wait()

    def elapsed_time(self, end_event: Event) -> float:
        if not (self.enable_timing and end_event.enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        warn(Cause.NOT_SIMULATED, "timing is not simulated: this is the time that the CPU took")
        return (end_event._recorded_at - self._recorded_at) * 1e3


def default(index: int) -> Stream:
    return Stream(stream_id=0, device_index=checked_gpu(index), device_type=_CUDA)


def current(index: int) -> Stream:
    return thread.streams.get(index) or default(index)


def select(stream: Stream) -> None:
    thread.current_gpu = stream.device_index
    thread.streams[stream.device_index] = stream
    if stream.stream_id == 0:
        del thread.streams[stream.device_index]


def _for_any_device(native: type, simulated: type) -> type:
    """`torch.Stream` and `torch.Event` take a device, and serve the CPU too."""

    class Either(type):
        def __call__(cls, device: Any = None, **kwargs: Any) -> Any:
            if device is not None and as_device(device).type != "cuda":
                return native(device, **kwargs)
            return simulated(device=device, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, native | simulated)

    return Either(native.__name__, (), {"__module__": "torch"})


def _profile_on_cpu(create: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if kwargs.get("use_device") == "cuda" or kwargs.pop("use_cuda", False):
        warn(Cause.NOT_SIMULATED, "timing is not simulated: the profile shows only the CPU")
        kwargs["use_device"] = None
    create(*args, **kwargs)


def install(patches: Patches) -> None:
    for module in (torch.cuda, torch.cuda.streams):
        patches.set(module, Stream=Stream, Event=Event)
    patches.wrap(torch.autograd.profiler.profile, "__init__", _profile_on_cpu)
    patches.set(
        torch,
        Stream=_for_any_device(_NativeStream, Stream),
        Event=_for_any_device(torch.Event, Event),
    )
