"""Counting a call's copies and waits, on the stub runtime or on the simulator."""

from collections.abc import Callable
from dataclasses import astuple

import torch

import samedevice as sd
from samedevice.check.simulator.state import machine
from tools.oracle import stub


def traffic_of(call: Callable[[], object]) -> tuple[int, ...]:
    """Copies to the device, copies to the host, and waits."""
    if stub.is_loaded():
        before = stub.traffic()
        call()
        return tuple(now - then for now, then in zip(stub.traffic(), before, strict=True))
    if not machine.active:
        raise NotImplementedError("a real runtime does not report its copies")
    with sd.simulate(torch.cuda.device_count()) as inner:
        call()
    return astuple(inner.transfers)
