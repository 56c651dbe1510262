"""Locks between processes, which the system releases when their holder dies.

Every checked process imports this, also where `filelock` is not installed.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


class Lock:
    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._is_held = False

    def acquire(self, wait: bool = True) -> bool:
        try:
            if sys.platform == "win32":
                while not self._try_on_windows():  # its own wait lasts whole seconds
                    if not wait:
                        return False
                    time.sleep(0.001)
            else:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        self._is_held = True
        return True

    if sys.platform == "win32":

        def _try_on_windows(self) -> bool:
            try:
                msvcrt.locking(self._descriptor, msvcrt.LK_NBLCK, 1)
            except PermissionError:
                return False
            return True

    def release(self) -> None:
        # Closing is not enough, since a forked child may have the descriptor too.
        if self._is_held and sys.platform == "win32":
            msvcrt.locking(self._descriptor, msvcrt.LK_UNLCK, 1)
        elif self._is_held:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        self.forget()

    def forget(self) -> None:
        """In a forked child, leave the lock to the parent."""
        os.close(self._descriptor)


@contextmanager
def holding(path: str) -> Iterator[None]:
    lock = Lock(path)
    try:
        lock.acquire()
        yield
    finally:
        lock.release()


def is_held(path: str) -> bool:
    """Whether the process that took this lock is still alive."""
    lock = Lock(path)
    try:
        return not lock.acquire(wait=False)
    finally:
        lock.release()
