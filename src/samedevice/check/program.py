"""Checking a program in a process of its own.

The program is started by the same interpreter with the same arguments, so it behaves as it does
under `python`. This process only watches: whatever happens to the program, the report is written
and none of its processes is left running.
"""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from typing_extensions import Self

from samedevice.check.findings import Report
from samedevice.check.findings.causes import Cause, explain
from samedevice.check.output import noting_unused_gpu
from samedevice.check.simulator.recording.journal import read_report
from samedevice.check.simulator.recording.settings import Settings

try:
    import psutil
except ImportError:  # installed beside torch alone: only the program itself is ended
    psutil = None  # type: ignore[assignment]

_GRACE_SECONDS = 5.0
"""How long a program that was told to stop may take over it."""
_DESCENDANT_GRACE_SECONDS = 2.0
_OWN_SIGNAL_SECONDS = 1.0
_POLL_SECONDS = 0.25
_WINDOWS_CRASH = 0xC0000000
_PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Outcome:
    report: Report
    status: int
    """What `check` exits with."""
    timed_out: bool


def check_program(
    python_arguments: Sequence[str],
    *,
    gpus: int = 1,
    keep_going: bool = False,
    real: bool = False,
    max_seconds: float | None = None,
) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="samedevice-", ignore_cleanup_errors=True) as name:
        deadline = None if max_seconds is None else time.time() + max_seconds
        settings = Settings(name, gpus, keep_going, real, is_program=True, deadline=deadline)
        run = _Run([sys.executable, *python_arguments], settings)
        run.finish()
        failed = run.status != 0 and run.stopped_at is None
        report = read_report(Path(name), until=run.stopped_at or run.ended_at, failed=failed)

    has_exited = 0 <= run.status < _WINDOWS_CRASH
    timed_out = run.signal is None and run.stopped_at is not None
    if failed and not has_exited:
        report.findings.append(explain(Cause.CRASH, _describe_crash(run.status)))
    if run.signal is not None and not has_exited:
        status = 128 + run.signal
    else:
        status = 1 if report.findings else 0 if timed_out else run.status
    return Outcome(noting_unused_gpu(report), status, timed_out)


class _Run:
    def __init__(self, command: list[str], settings: Settings) -> None:
        self._command, self._settings = command, settings
        self.status = 0
        self.ended_at = 0.0
        self.signal: int | None = None
        self.stopped_at: float | None = None
        """When the program was told to stop, by a signal or by the clock."""

    def finish(self) -> None:
        environment = os.environ | self._settings.environment()
        with self._noting_signals(), Descendants() as descendants:
            program = subprocess.Popen(self._command, env=environment, close_fds=False)
            try:
                self._wait(program, descendants)
            finally:
                program.kill()
                self.status, self.ended_at = program.wait(), time.time()
        if self.status == -signal.SIGINT and self.stopped_at is None:
            self._note_signal(signal.SIGINT)

    def _wait(self, program: subprocess.Popen[bytes], descendants: Descendants) -> None:
        deadline, passed_on = self._settings.deadline, False
        while program.returncode is None:
            descendants.look()
            with suppress(subprocess.TimeoutExpired):
                program.wait(_POLL_SECONDS)
            if self.stopped_at is None and deadline is not None and time.time() >= deadline:
                self.stopped_at = deadline  # the program interrupts itself
            waited = 0 if self.stopped_at is None else time.time() - self.stopped_at
            # A signal to the whole group has reached the program too, so give it time to act.
            if self.signal is not None and not passed_on and waited > _OWN_SIGNAL_SECONDS:
                passed_on = True
                if not (self.signal == signal.SIGINT and _shares_keyboard()):
                    program.send_signal(self.signal)
            # After Ctrl-C a program may take its time, to save a checkpoint or to carry on.
            if waited > _GRACE_SECONDS and self.signal != signal.SIGINT:
                return

    def _note_signal(self, number: int, frame: object = None) -> None:
        self.signal = number
        self.stopped_at = self.stopped_at or time.time()

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        names = ("SIGINT", "SIGTERM", "SIGHUP")
        numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
        heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
        before = {number: signal.signal(number, self._note_signal) for number in heeded}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _shares_keyboard() -> bool:
    """Whether Ctrl-C reaches the program by itself."""
    if sys.platform == "win32":
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _describe_crash(status: int) -> str:
    if status < 0:
        return f"the program was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"the program crashed with status {status:#x}"


class Descendants:
    """Ends, on leaving, every process that this one started in the meantime, however deep."""

    def __enter__(self) -> Self:
        self._older = self._current()
        self._seen: set[Any] = set()
        _inherit_orphans(True)
        return self

    def look(self) -> None:
        """Note who is alive. Except on Linux, an orphan can no longer be traced to us."""
        self._seen = {p for p in self._seen if p.is_running()} | (self._current() - self._older)

    def __exit__(self, *error: object) -> None:
        for ending in ("terminate", "kill"):
            self.look()
            for process in self._seen:
                with suppress(psutil.Error):
                    getattr(process, ending)()
            if self._seen:
                psutil.wait_procs(list(self._seen), _DESCENDANT_GRACE_SECONDS)
        _inherit_orphans(False)

    @staticmethod
    def _current() -> set[Any]:
        return set(psutil.Process().children(recursive=True)) if psutil else set()


def _inherit_orphans(enabled: bool) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(enabled), 0, 0, 0)
