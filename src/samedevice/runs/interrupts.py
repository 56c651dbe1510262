"""Holding back Ctrl-C and SIGTERM until a run is in a state that can be saved."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

NAMES = ("SIGINT", "SIGTERM", "SIGBREAK")


@contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    """Yield a list that a signal is added to. It takes effect when the block ends.

    A second signal takes effect at once. Only the main thread can do this.
    """
    received: list[int] = []
    previous: dict[int, Any] = {}

    def put_back() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def receive(number: int, frame: Any) -> None:
        received.append(number)
        put_back()
        # The terminal may be gone, or in the middle of a write. The save must happen anyway.
        with suppress(OSError, RuntimeError):
            print("\nStopping after this iteration. Interrupt again to stop now.", file=sys.stderr)

    if threading.current_thread() is threading.main_thread():
        for number in (getattr(signal, name) for name in NAMES if hasattr(signal, name)):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, receive)
    try:
        yield received
    finally:
        put_back()
    if received:
        signal.raise_signal(received[0])
