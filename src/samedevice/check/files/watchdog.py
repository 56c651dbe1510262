"""A process that outlives a killed check, to end its program and put the files back at once."""

from __future__ import annotations

import os
import sys
import time

_SIGKILL = 9


def main(journals: str) -> None:
    """Each line of input lists the program's processes, until the check is done or dies."""
    pids = b""
    for line in sys.stdin.buffer:
        if line.strip() == b"done":
            return
        pids = line
    for pid in pids.split():
        try:
            os.kill(int(pid), _SIGKILL)
        except OSError:  # `contextlib` would take a third of this process's start
            continue
    import shutil

    from samedevice.check.files.protection import recover

    for seconds in (0.05, 1):  # Windows may take a while to free the files of the dead
        time.sleep(seconds)
        recover(is_at_once=True)
    shutil.rmtree(journals, ignore_errors=True)
