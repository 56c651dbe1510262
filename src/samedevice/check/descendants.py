"""Ending every process that a program leaves behind."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

try:
    import psutil
except ImportError:  # the checker is installed alone
    psutil = None  # type: ignore[assignment]

_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.05
_PR_SET_CHILD_SUBREAPER = 36


class Descendants:
    """Ends, on leaving, every process that this one started in the meantime, however deep."""

    def __enter__(self) -> Descendants:
        self._older = _descendants()
        self._seen: set[Any] = set()
        _inherit_orphans(True)
        return self

    def look(self) -> None:
        """Note who is alive. Except on Linux, an orphan can no longer be traced to us."""
        # Only psutil can tell a process from a later one that has been given its id.
        known = {process for process in self._seen if process.is_running()} if psutil else set()
        self._seen = known | (_descendants() - self._older)

    def __exit__(self, *error: object) -> None:
        for forcibly in (False, True):
            self.look()
            if self._seen and psutil:
                _end_processes(self._seen, forcibly)
            elif self._seen:
                self._end_ids(forcibly)
        _inherit_orphans(False)

    def _end_ids(self, forcibly: bool) -> None:
        for pid in self._seen:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL if forcibly else signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._seen and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            for pid in self._seen:
                with suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)
            self.look()


def _end_processes(processes: set[Any], forcibly: bool) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill() if forcibly else process.terminate()
    psutil.wait_procs(list(processes), _GRACE_SECONDS)


def _descendants() -> set[Any]:
    """psutil's processes or, without it, their ids as far as Linux tells them."""
    if psutil:
        return set(psutil.Process().children(recursive=True))
    parents = {}
    for path in Path("/proc").glob("[0-9]*") if sys.platform == "linux" else ():
        with suppress(OSError, IndexError):  # it has just ended
            parents[int(path.name)] = int(
                (path / "stat").read_bytes().rpartition(b")")[2].split()[1]
            )
    family = {os.getpid()}
    while children := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= children
    return family - {os.getpid()}


def _inherit_orphans(enabled: bool) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(enabled), 0, 0, 0)
