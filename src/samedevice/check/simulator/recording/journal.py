"""What each process saw, kept in files so that it outlives a crash or a kill.

A process appends one JSON line for every new fault, uncaught exception or line that transfers, and
counts in a memory-mapped file. Counting costs no system call, nothing needs flushing, and a long
run takes no more room than a short one. A report is read from all the journals of a folder, at any
time.
"""

from __future__ import annotations

import json
import mmap
import threading
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import TracebackType
from typing import Any, Literal

from samedevice.check.findings import Finding, Location, Report, Transfers
from samedevice.check.findings.causes import Cause, explain
from samedevice.check.findings.frames import Owner, Site, locate, locations, owner_of, stack_of
from samedevice.check.simulator.state import machine

MAX_GPUS = 16
_SLOTS = 1 << 15
_DEVICES = ("cpu", *(f"cuda:{index}" for index in range(MAX_GPUS)))
"""The first slots count the operators that ran on these."""

Level = Literal["finding", "warning", "raised"]
"""A raised fault is a finding if something dies of it, and otherwise a warning."""
FAULT_ATTRIBUTE = "_samedevice_fault"
"""Holds a fault's identity on its exception. As a string, it survives pickling."""


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path = folder / f"{uuid.uuid4().hex}.jsonl"
        with open(self._path.with_suffix(".counts"), "w+b") as file:
            file.truncate(_SLOTS * 8)
            self.counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self._path.touch()
        self._lock = threading.RLock()
        self._next_slot = len(_DEVICES)
        self._finding_slots: dict[tuple[str, Level], int] = {}
        self._line_slots: dict[tuple[int, int], tuple[int, Site]] = {}

    def close(self) -> None:
        """Let go of the mapped file, which Windows could not otherwise delete."""
        self.counts = memoryview(bytearray(_SLOTS * 8)).cast("q")

    def add(self, finding: Finding, level: Level) -> None:
        with self._lock:
            key = finding.identity, level
            if key not in self._finding_slots:
                self._finding_slots[key] = self._declare(2, level=level, finding=finding.to_json())
            slot = self._finding_slots[key]
            self.counts[slot] += 1
            self.counts[slot + 1] = sum(self.counts[: len(_DEVICES)])

    def withdraw(self, warning: Finding) -> None:
        if slot := self._finding_slots.get((warning.identity, "warning")):
            self.counts[slot] = 0

    def add_death(self, finding: Finding, faults: list[str], text: str) -> None:
        """Record that a thread or process died: of known `faults`, or else of `finding`.

        `text` is its traceback, which may quote a fault that another process raised.
        """
        self._declare(0, death=finding.to_json(), faults=faults, text=text)

    def add_operators(self, operators: Counter[str]) -> None:
        for slot, device in enumerate(_DEVICES):
            self.counts[slot] += operators[device]

    def add_transfers(self, site: Site, to_device: int, to_host: int, syncs: int) -> None:
        key = id(site[0]), site[1]  # hashing a code object is slow; the value keeps it alive
        if key not in self._line_slots:
            line = locate(site)
            self._line_slots[key] = self._declare(3, line=line and asdict(line)), site
        slot, counts = self._line_slots[key][0], self.counts
        counts[slot] += to_device
        counts[slot + 1] += to_host
        counts[slot + 2] += syncs

    def _declare(self, width: int, **entry: Any) -> int:
        with self._lock:
            slot = min(self._next_slot, _SLOTS - 3)
            self._next_slot += width
            try:
                with open(self._path, "a", encoding="utf-8") as file:
                    file.write(json.dumps({"slot": slot, "time": time.time(), **entry}) + "\n")
            except FileNotFoundError:
                pass  # this process has outlived the simulation that started it
            return slot


@dataclass
class _Tally:
    finding: Finding
    level: Level


def read_report(folder: Path, until: float | None = None, failed: bool = False) -> Report:
    """Merge the journals of every process.

    After the time `until` the program was being stopped, so only deaths by a fault count.
    If it `failed` with nothing else to show for it, a fault after which it did no more work was
    caught only to be reported, and is a finding.
    """
    operators: Counter[str] = Counter()
    lines: dict[Location, Transfers] = {}
    entries: list[dict[str, Any]] = []
    for path in folder.glob("*.jsonl"):
        counts = memoryview(path.with_suffix(".counts").read_bytes()).cast("q")
        operators.update(dict(zip(_DEVICES, counts, strict=False)))
        total = sum(counts[: len(_DEVICES)])
        for entry in _entries(path):
            slot = entry["slot"]
            if "line" in entry:
                line = Location(**entry["line"])
                lines[line] = lines.get(line, Transfers()) + Transfers(*counts[slot : slot + 3])
            elif "finding" in entry:
                entries.append(
                    entry | {"count": counts[slot], "was_last": counts[slot + 1] == total}
                )
            elif until is None or entry["time"] < until or entry["faults"]:
                entries.append(entry)
    findings, warnings = _classify(sorted(entries, key=lambda entry: entry["time"]), failed)
    return Report(findings, warnings, +operators, lines)


def _entries(path: Path) -> Iterator[dict[str, Any]]:
    for line in path.read_text(encoding="utf-8").splitlines(keepends=True):
        if line.endswith("\n"):  # else its writer is still at it, or was killed
            yield json.loads(line)


def _classify(entries: list[dict[str, Any]], failed: bool) -> tuple[list[Finding], list[Finding]]:
    tallies: dict[str, _Tally] = {}

    def count(finding: Finding, level: Level, times: int) -> None:
        tally = tallies.setdefault(finding.identity, _Tally(replace(finding, count=0), level))
        tally.finding = replace(tally.finding, count=tally.finding.count + times)
        if level == "finding":
            tally.level = level

    for entry in entries:
        if "finding" in entry:
            if entry["count"]:
                count(Finding.from_json(entry["finding"]), entry["level"], entry["count"])
        elif fatal := _causes_of_death(entry, tallies):
            for tally in fatal:
                tally.level = "finding"
        else:
            count(Finding.from_json(entry["death"]), "finding", 1)
    if failed and not any(tally.level == "finding" for tally in tallies.values()):
        for entry in entries:
            if entry.get("level") == "raised" and entry["was_last"]:
                count(Finding.from_json(entry["finding"]), "finding", 0)
    findings = [tally.finding for tally in tallies.values() if tally.level == "finding"]
    return findings, [_as_warning(tally) for tally in tallies.values() if tally.level != "finding"]


def _causes_of_death(death: dict[str, Any], tallies: dict[str, _Tally]) -> list[_Tally]:
    if known := [tallies[identity] for identity in death["faults"] if identity in tallies]:
        return known
    faults = [tally for tally in tallies.values() if tally.level != "warning"]
    text = death["text"]
    quoted = [tally for tally in faults if _is_quoted(tally.finding, text)]
    placed = [t for t in quoted if t.finding.at and f"line {t.finding.at.line}," in text]
    return (placed or quoted)[-1:]


def _is_quoted(fault: Finding, text: str) -> bool:
    headline = fault.message.partition("\n")[0]
    return bool(headline) and f"{fault.exception}: {headline}" in text


def _as_warning(tally: _Tally) -> Finding:
    finding = tally.finding
    if tally.level == "raised":
        caught = "the program caught this error and went on"
        return replace(finding, cause="; ".join(filter(None, [finding.cause, caught])))
    return finding


def record_death(error: BaseException) -> None:
    if not hasattr(machine, "journal"):
        return  # a thread has outlived the simulation
    faults = [vars(e)[FAULT_ATTRIBUTE] for e in _chain(error) if FAULT_ATTRIBUTE in vars(e)]
    text = "".join(traceback.format_exception(error))
    machine.journal.add_death(_describe_death(error), faults[:1], text)


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The exception, and those that led to it."""
    pending, seen = [error], set()
    while pending:
        if id(error := pending.pop(0)) not in seen:
            seen.add(id(error))
            yield error
            is_group = type(error).__name__.endswith("ExceptionGroup")  # a backport on 3.10
            members = getattr(error, "exceptions", ()) if is_group else ()
            pending += filter(None, [error.__cause__ or error.__context__, *members])


def _describe_death(error: BaseException) -> Finding:
    if machine.active and FAULT_ATTRIBUTE not in vars(error):
        from samedevice.check.simulator.faults import recognise

        if finding := recognise(error):
            return finding
    stack = locations(stack_of(error))
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        stack += (Location(error.filename, error.lineno),)
    name = type(error).__name__
    message = str(error).strip() or name
    return explain(Cause.UNCAUGHT_EXCEPTION, message, stack=stack, exception=name)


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
