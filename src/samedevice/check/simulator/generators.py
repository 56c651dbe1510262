"""Random numbers on a simulated GPU.

As on CUDA, a GPU's generator is a seed and an offset, 16 bytes in all, and is independent of the
CPU's. Each call seeds a CPU generator from the two, and moves the offset on.
"""

from __future__ import annotations

import os
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch._C import Generator as NativeGenerator
from typing_extensions import Self

from samedevice.check.simulator.api import Kwargs
from samedevice.check.simulator.capture import capturing, require_no_capture
from samedevice.check.simulator.devices import GPUS, as_device
from samedevice.check.simulator.faults import recorded, refuse
from samedevice.check.simulator.patching import Patches
from samedevice.check.simulator.state import CPU, machine
from samedevice.check.simulator.tags import begin_at, device_of

_DEFAULT_SEED = 67280421310721
_STATE = struct.Struct("<Qq")
_STRIDE = 0x9E3779B9  # odd, so that offsets give distinct seeds in the 32 bits that count
_UNREGISTERED = "Attempt to increase offset for a CUDA generator not in capture mode."
_RESEEDED = (
    "CUDAGeneratorImpl::set_current_seed can be called during stream capture only if new seed is "
    "the same as the original seed."
)

# Many functions take no generator, so the CPU's default one is borrowed for the call.
_borrowing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_borrowing._at_fork_reinit)  # type: ignore[attr-defined]


class _AnyGenerator(type(NativeGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, NativeGenerator) if cls is Generator else type(value) is cls


class Generator(NativeGenerator, metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`."""

    __module__ = "torch"  # pickles name the real class

    def __new__(cls, device: Any = "cpu") -> Any:
        if as_device(device).type == "cuda":
            return NativeGenerator.__new__(CudaGenerator)
        return NativeGenerator.__new__(cls, device)  # type: ignore[call-arg]

    def __init__(self, device: Any = "cpu") -> None:
        pass

    def set_state(self, state: Tensor) -> Self:
        _require_host_state(state)
        super().set_state(state)
        return self

    def get_state(self) -> Tensor:
        return begin_at(super().get_state(), CPU, "get_state")

    def __reduce__(self) -> Any:
        return NativeGenerator, *super().__reduce__()[1:]


class CudaGenerator(Generator):
    def __init__(self, device: Any = "cuda") -> None:
        require_no_capture("Cannot construct a new CUDAGeneratorImpl")
        self._device = as_device(device)
        self.manual_seed(_DEFAULT_SEED)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def manual_seed(self, seed: int) -> Self:
        if not capturing():
            self._seed, self._offset = super().manual_seed(seed).initial_seed(), 0
        elif seed % 2**64 != self._seed:
            raise recorded(RuntimeError(_RESEEDED))
        return self

    def seed(self) -> int:
        return self.manual_seed(NativeGenerator().seed())._seed

    def get_offset(self) -> int:
        require_no_capture("Cannot call CUDAGeneratorImpl::get_offset")
        return self._offset

    def set_offset(self, offset: int) -> Self:
        require_no_capture("Cannot call CUDAGeneratorImpl::set_offset")
        self._offset = offset
        return self

    def advance(self, by: int) -> int:
        """Move the offset on, and return what it was. A capture counts its own, from zero."""
        if (capture := capturing()) is None:
            with _borrowing:
                self._offset += by
                return self._offset - by
        if by and self not in capture.offsets:
            raise recorded(RuntimeError(_UNREGISTERED))
        if by:
            capture.offsets[self] += by
        return capture.offsets.get(self, 0) - by

    def get_state(self) -> Tensor:
        state = bytearray(_STATE.pack(self._seed, self.advance(0)))
        return torch.frombuffer(state, dtype=torch.uint8).clone()

    def set_state(self, state: Tensor) -> Self:
        _require_host_state(state)
        if state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        with DisableTorchFunction():
            seed, offset = _STATE.unpack(bytes(state.tolist()))
        self.manual_seed(seed).advance(offset - self.advance(0))
        return self

    def clone_state(self) -> CudaGenerator:
        return CudaGenerator(self._device).set_state(self.get_state())

    def __reduce__(self) -> Any:
        return Generator, (self._device,), (self._seed, self._offset, None)

    def __setstate__(self, state: tuple[int, int, Any]) -> None:  # type: ignore[override]
        self.manual_seed(state[0]).set_offset(state[1])

    @contextmanager
    def lent(self, engine: NativeGenerator, offset: int) -> Iterator[None]:
        """For a while, make a CPU generator give this one's numbers from `offset` on."""
        with _borrowing:
            state = engine.get_state()
            engine.manual_seed((self._seed + offset // 4 * _STRIDE) % 2**64)
            try:
                yield
            finally:
                engine.set_state(state)

    @contextmanager
    def drawn_through(self, engine: NativeGenerator) -> Iterator[None]:
        capture = capturing()
        with _borrowing, self.lent(engine, offset := self.advance(0)):
            before = engine.get_state()
            if capture:
                capture.draw = (self, offset, engine) if self in capture.offsets else None
            try:
                yield
            finally:
                if capture:
                    capture.draw = None
            if not torch.equal(before, engine.get_state()):  # dropout in eval mode draws nothing
                self.advance(4)


def _require_host_state(state: Tensor) -> None:
    if machine.active and isinstance(state, Tensor) and device_of(state) != CPU:
        refuse(TypeError("RNG state must be a torch.ByteTensor"), state)


@contextmanager
def drawing(device: int, kwargs: Kwargs) -> Iterator[Kwargs]:
    """Make a call on `device` draw from that device's stream."""
    given = kwargs.get("generator")
    if given is not None and isinstance(given, CudaGenerator) != (device != CPU):
        wanted, found = ("cpu", "cuda") if device == CPU else ("cuda", "cpu")
        refuse(RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'"))
    if isinstance(given, CudaGenerator):
        with given.drawn_through(engine := NativeGenerator()):
            yield kwargs | {"generator": engine}
    elif given is not None:
        yield kwargs
    elif device == CPU:
        with _borrowing:
            yield kwargs
    else:
        torch.cuda._lazy_init()
        stream: Any = torch.cuda.default_generators[device]
        with stream.drawn_through(torch.default_generator):
            yield kwargs


def default_generators(gpus: int) -> tuple[CudaGenerator, ...]:
    """Seeded like the CPU's, in case `torch.manual_seed` came before the simulation."""
    return tuple(CudaGenerator(GPUS[i]).manual_seed(torch.initial_seed()) for i in range(gpus))


def _set_rng_state(set_state: Callable[[Tensor], None], new_state: Tensor) -> None:
    _require_host_state(new_state)
    set_state(new_state)


def _get_rng_state(get_state: Callable[[], Tensor]) -> Tensor:
    return begin_at(get_state(), CPU, "get_rng_state")


def install(patches: Patches) -> None:
    patches.set(torch, Generator=Generator)
    for module in (torch, torch.random):
        patches.wrap(module, "set_rng_state", _set_rng_state)
        patches.wrap(module, "get_rng_state", _get_rng_state)
