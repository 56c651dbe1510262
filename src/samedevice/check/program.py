"""Checking a program in a process of its own.

The program is started with its own arguments and streams, so it behaves as it does without `check`.
This process only watches: whatever happens to the program, the report is written and none of its
processes is left running.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from samedevice.check.descendants import Descendants
from samedevice.check.findings import Report
from samedevice.check.findings.causes import Cause, explain
from samedevice.check.findings.grouping import grouped_by_origin
from samedevice.check.memory.options import NO_OPTIONS, MemoryOptions
from samedevice.check.output import noting_unused_gpu
from samedevice.check.simulator.recording.journal import has_deaths, journal_sizes, read_report
from samedevice.check.simulator.recording.settings import Settings
from samedevice.check.status import Status, status_of
from samedevice.check.target import TargetError

_GRACE_SECONDS = 5.0
"""How long a program that was told to stop may take over it."""
_OWN_SIGNAL_SECONDS = 1.0
_LAST_WORDS_SECONDS = 1.0
"""How long `fail_fast` lets a program print its traceback, or end by itself."""
_HINT_SECONDS = 10.0
_POLL_SECONDS = 0.25
_HINT = "samedevice: part of the program has failed, and the rest goes on; --fail-fast would end it"
_NEVER_JOINED = "the command started no Python 3.10 or later that reads PYTHONPATH"


@dataclass(frozen=True)
class Outcome:
    report: Report
    status: int
    """What `check` exits with."""
    timed_out: bool
    failed_fast: bool


def check_program(
    command: Sequence[str],
    *,
    gpus: int = 1,
    keep_going: bool = False,
    real: bool = False,
    max_seconds: float | None = None,
    strict: bool = False,
    fail_fast: bool = False,
    memory: MemoryOptions = NO_OPTIONS,
    output: IO[bytes] | None = None,
) -> Outcome:
    """With `output`, the program writes to that file and has no input."""
    with tempfile.TemporaryDirectory(prefix="samedevice-", ignore_cleanup_errors=True) as name:
        deadline = None if max_seconds is None else time.time() + max_seconds
        settings = Settings(
            name, gpus, keep_going, real, is_program=True, deadline=deadline, memory=memory
        )
        run = _Run(list(command), settings, fail_fast)
        run.finish(output)
        failed = run.status != 0 and run.stopped_at is None
        report = read_report(Path(name), until=run.stopped_at or run.ended_at, failed=failed)
        has_joined = bool(journal_sizes(Path(name)))

    crash = describe_crash(run.status)
    if failed and crash:
        report.findings.append(explain(Cause.CRASH, crash))
    if keep_going:
        report = replace(report, findings=grouped_by_origin(report.findings))
    timed_out = run.signal is None and run.stopped_at is not None and not run.failed_fast
    unused = "time ran out first" if timed_out else "" if has_joined else _NEVER_JOINED

    if run.signal is not None and crash:
        status = 128 + run.signal
    elif report.findings:
        status = status_of(report)
    elif run.status != 0 and not timed_out:
        status = exit_status(run.status)
    elif not report.gpu_operators and (strict or unused):
        status = Status.NOTHING_CHECKED
    else:
        status = Status.CLEAN
    return Outcome(noting_unused_gpu(report, unused), int(status), timed_out, run.failed_fast)


class _Run:
    def __init__(self, command: list[str], settings: Settings, fail_fast: bool) -> None:
        self._command, self._settings, self._fail_fast = command, settings, fail_fast
        self._journal_sizes: list[int] = []
        self._went_wrong_at: float | None = None
        self._has_hinted = False
        self.failed_fast = False
        self.status = 0
        self.ended_at = 0.0
        self.signal: int | None = None
        self.stopped_at: float | None = None
        """When the program was told to stop, by a signal, the clock or a finding."""

    def finish(self, output: IO[bytes] | None) -> None:
        streams: dict[str, Any] = {"stdout": output, "stderr": output}
        streams["stdin"] = output and subprocess.DEVNULL
        environment = os.environ | self._settings.environment()
        with self._noting_signals(), Descendants() as descendants:
            try:
                program = subprocess.Popen(
                    self._command, env=environment, close_fds=False, **streams
                )
            except OSError as error:
                raise TargetError(f"can't run {self._command[0]!r}: {error.strerror}") from None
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
            if self.stopped_at is None and program.returncode is None:
                self._look_for_findings(program)
            waited = 0 if self.stopped_at is None else time.time() - self.stopped_at
            # A signal to the whole group has reached the program too, so give it time to act.
            if self.signal is not None and not passed_on and waited > _OWN_SIGNAL_SECONDS:
                passed_on = True
                if not (self.signal == signal.SIGINT and _shares_keyboard()):
                    program.send_signal(self.signal)
            # After Ctrl-C a program may take its time, to save a checkpoint or to carry on.
            if waited > _GRACE_SECONDS and self.signal != signal.SIGINT:
                return

    def _look_for_findings(self, program: subprocess.Popen[bytes]) -> None:
        """A program whose worker has died often waits for it for ever."""
        if self._went_wrong_at is None:
            self._went_wrong_at = time.time() if self._has_gone_wrong() else None
            return
        waited = time.time() - self._went_wrong_at
        if self._fail_fast and waited > _LAST_WORDS_SECONDS:
            self.failed_fast, self.stopped_at = True, time.time()
            program.terminate()
        elif waited > _HINT_SECONDS and not self._has_hinted:
            self._has_hinted = True
            print(_HINT, file=sys.stderr)

    def _has_gone_wrong(self) -> bool:
        folder = Path(self._settings.folder)
        before, self._journal_sizes = self._journal_sizes, journal_sizes(folder)
        if before == self._journal_sizes:
            return False
        if self._fail_fast and not self._settings.keep_going:
            return bool(read_report(folder).findings)
        return has_deaths(folder)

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


def exit_status(returncode: int) -> int:
    """What the program gave to `sys.exit`. Windows hands -1 over as 0xFFFFFFFF."""
    return returncode - (1 << 32) if returncode >= 1 << 31 else returncode


def describe_crash(returncode: int) -> str | None:
    if returncode < 0:
        return f"the program was killed by signal {-returncode} ({signal.strsignal(-returncode)})"
    if returncode >> 28 in (0xC, 0xE):  # Windows' codes for faults and for native exceptions
        return f"the program crashed with status {returncode:#x}"
    return None
