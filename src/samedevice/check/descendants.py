"""Making sure that no process of the checked program is left running."""

from __future__ import annotations

import ctypes
import sys
from contextlib import suppress
from typing import Any, Self

try:
    import psutil
except ImportError:  # installed beside torch alone: only the program itself is ended
    psutil = None  # type: ignore[assignment]

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 2.0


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
                psutil.wait_procs(list(self._seen), _GRACE_SECONDS)
        _inherit_orphans(False)

    @staticmethod
    def _current() -> set[Any]:
        return set(psutil.Process().children(recursive=True)) if psutil else set()


def _inherit_orphans(enabled: bool) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(enabled), 0, 0, 0)
