"""Recording the exception that ended a program, a thread or a `with` block."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from types import TracebackType

from samedevice.check.findings import Finding, Location
from samedevice.check.findings.causes import Cause
from samedevice.check.findings.frames import Owner, blamed, locations, owner_of, stack_of
from samedevice.check.simulator.state import machine

FAULT_ATTRIBUTE = "_samedevice_fault"
"""Holds a fault's identity on its exception. As a string, it survives pickling."""


def record_death(error: BaseException) -> None:
    if not hasattr(machine, "journal"):
        return  # a thread has outlived the simulation
    faults = [vars(e)[FAULT_ATTRIBUTE] for e in _chain(error) if FAULT_ATTRIBUTE in vars(e)]
    text = "".join(traceback.format_exception(error))
    machine.journal.add_death(_describe(error), faults[:1], text)


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The exception, and those that led to it."""
    pending, seen = [error], set()
    while pending:
        if id(error := pending.pop(0)) not in seen:
            seen.add(id(error))
            yield error
            members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
            pending += filter(None, [error.__cause__ or error.__context__, *members])


def _describe(error: BaseException) -> Finding:
    if machine.active and FAULT_ATTRIBUTE not in vars(error):
        from samedevice.check.simulator.core.faults import recognise

        if finding := recognise(error):
            return finding
    stack = locations(stack_of(error))
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        stack += (Location(error.filename, error.lineno),)
    return Finding(
        kind=Cause.UNCAUGHT_EXCEPTION.kind,
        message=str(error).strip() or type(error).__name__,
        help=Cause.UNCAUGHT_EXCEPTION.remedy,
        at=blamed(stack),
        exception=type(error).__name__,
        stack=stack,
    )


def without_own_frames(error: BaseException) -> BaseException:
    """Leave in a traceback only the frames that it would have on a real GPU."""
    kept, entry = [], error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        is_detour = code.co_name in ("handle_torch_function", "redispatch_function")
        if not is_detour and owner_of(code.co_filename) is not Owner.CHECKER:
            kept.append(entry)
        entry = entry.tb_next
    for old in reversed(kept):
        entry = TracebackType(entry, old.tb_frame, old.tb_lasti, old.tb_lineno)
    return error.with_traceback(entry)
