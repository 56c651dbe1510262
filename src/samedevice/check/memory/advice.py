"""The warnings that follow from a program's use of memory."""

from __future__ import annotations

from collections.abc import Iterator

from samedevice.check.findings.causes import Cause, explain
from samedevice.check.findings.report import Finding, Location
from samedevice.check.memory.sizes import format_size
from samedevice.check.memory.usage import MemoryUse


def memory_warnings(usage: dict[str, MemoryUse]) -> Iterator[Finding]:
    for device, use in usage.items():
        if use.capacity is None and use.peak_allocated > use.total:
            peak, total = format_size(use.peak_allocated), format_size(use.total)
            message = f"memory peaked at {peak} on {device}, which claims to have {total}"
            yield _at(use.peak_at, Cause.OVER_CAPACITY, message)
        if growth := use.growth:
            each = format_size(growth.size // growth.steps)
            message = f"memory on {device} grew by {each} a step, for {growth.steps:,} steps"
            yield _at(growth.at, Cause.MEMORY_GROWS, message)
        elif graph := use.unused_graph:
            size = format_size(graph.size)
            message = f"{size} on {device} was kept for a backward pass that never came"
            yield _at(graph.at, Cause.GRAPH_IN_INFERENCE, message)


def _at(line: Location | None, cause: Cause, message: str) -> Finding:
    return explain(cause, message, stack=[line] if line else [])
