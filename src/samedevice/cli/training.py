"""Training a run to its end: in this process, or in a child that is restarted if it dies.

NCCL's watchdog can abort a process, which only another process can recover from.
"""

import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing import resource_tracker
from operator import methodcaller
from typing import Any

import samedevice
from samedevice.check.descendants import Descendants
from samedevice.cli.running import command_line
from samedevice.envs.processes.pickling import Replier, Reply
from samedevice.envs.processes.workers import end_with_parent, has_message, ignore_keyboard
from samedevice.errors import ClusterError, OptionError, Restarts, show_warnings_plainly
from samedevice.runs.folder import RunFolder
from samedevice.training.interrupts import deferred_interrupts

Opener = methodcaller  # of the package, so that it can be pickled without importing torch
POLL_SECONDS = 0.25


def train_to_the_end(start: Opener, resume: Opener, out: str, options: dict[str, Any]) -> None:
    """`start` opens the trainer, and `resume` opens it again from a checkpoint in `out`."""
    if options.get("learners", 1) == 1 or options.get("device") == "cpu":
        return _train(start, out)
    restarts, limit = Restarts(), None
    with deferred_interrupts() as interrupts:
        while True:
            has_saved = limit is not None and RunFolder(out).checkpoints()
            opener = resume if has_saved else start
            with supervising() as descendants:
                messages, status = run_child(opener, out, interrupts, descendants.look)
            if "reply" in messages:
                return messages["reply"].result()
            if interrupts or status == -signal.SIGTERM:
                raise _stop(interrupts[0] if interrupts else signal.SIGTERM)
            cause = f"signal {-status}" if status < 0 else f"exit status {status}"
            death = f"{out}: the training process died ({cause})"
            if (limit := messages.get("max_restarts", limit)) is None:
                raise ClusterError(f"{death}.")
            restarts.count(death, limit, "the run resumes from its last checkpoint")


def supervising() -> Descendants:
    """multiprocessing's tracker starts with the first child, and must not be ended with it."""
    if os.name == "posix":
        resource_tracker.ensure_running()
    return Descendants()


def _stop(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def run_child(
    opener: Opener, out: str, interrupts: list[int], watch: Callable[[], None], label: str = ""
) -> tuple[dict[str, Any], int]:
    """Return the child's messages and exit status. A `label` begins each line of its progress."""
    context, messages = multiprocessing.get_context("spawn"), dict[str, Any]()
    pipe, child_end = context.Pipe()
    child = context.Process(target=_child_main, args=(opener, out, child_end, label))
    child.start()
    try:
        # Before its first message the child has nothing to save, and is not waited for.
        while (child.is_alive() and (messages or not interrupts)) or pipe.poll():
            watch()
            if has_message(pipe, POLL_SECONDS):
                messages |= pipe.recv()
            if interrupts and not child_end.poll():
                # No signal: the child may have had this one too, and a second skips the save.
                pipe.send(_stop(interrupts[0]))
    finally:
        child.kill()
        child.join()
    return messages, child.exitcode or 0


class _Labelled(io.TextIOBase):
    """Standard error for one of several runs. It is no terminal, so progress comes as lines."""

    def __init__(self, label: str) -> None:
        self._label, self._stream, self._rest = label, sys.stderr, ""

    def write(self, text: str) -> int:
        *lines, self._rest = (self._rest + text).split("\n")
        self._stream.write("".join(f"{self._label}: {line}\n" for line in lines))
        self._stream.flush()
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()


def _child_main(opener: Opener, out: str, supervisor: Any, label: str) -> None:
    ignore_keyboard()  # the supervisor passes it on
    threading.Thread(target=end_with_parent, daemon=True).start()
    if label:
        sys.stderr = _Labelled(label)
    replier = Replier("the training process")
    show_warnings_plainly()
    try:
        supervisor.send({"reply": replier(_train, opener, out, supervisor)})
    except KeyboardInterrupt as stop:
        supervisor.send({"reply": Reply(None, pickle.dumps(stop), [])})


def _train(opener: Opener, out: str, supervisor: Any = None) -> None:
    """Train, and then say what to type next. The supervisor sends an exception to stop with."""
    with opener(samedevice) as trainer:
        options, trust = trainer.options, ["--trust-code"] * trainer._run.needs_trust()
        if options.steps is None:
            raise OptionError("the run has no total number of steps. Give one with --steps.")
        if trainer.steps >= options.steps and RunFolder(out).checkpoints():
            print(f"{out} is complete at {trainer.steps:,} steps. A larger --steps trains on.")
            return
        if supervisor:
            on_cuda = trainer.device.type == "cuda"
            supervisor.send({"max_restarts": options.max_restarts if on_cuda else None})
        try:
            trainer.learn(callback=supervisor and (lambda *_: not supervisor.poll()))
            if supervisor and supervisor.poll():
                raise supervisor.recv()
        except KeyboardInterrupt:
            names_code = trust or ["--trust-code"] * bool(options.schedule_functions())
            advice = command_line("resume", out, *names_code)
            print(f"Interrupted. Continue with: {advice}", file=sys.stderr)
            raise
    print(f"Saved in {out} at {trainer.steps:,} steps. Try: {command_line('eval', out, *trust)}")
