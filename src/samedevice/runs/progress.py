"""Showing a run's progress: a live bar in a terminal or a notebook, and plain lines elsewhere."""

import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from samedevice.nn.plain import kernels, obstacle
from samedevice.runs.callbacks import Callback, Metrics

if TYPE_CHECKING:
    from samedevice.trainer import Trainer

SECONDS_BETWEEN_LINES = 5.0


class ProgressDisplay(Callback):
    def __init__(self, total: int) -> None:
        self._total = total
        self._status = ""
        self._evaluation = ""
        console = Console(stderr=True)
        self._bar = None
        if console.is_interactive or console.is_jupyter:
            columns = BarColumn(), TextColumn("{task.description}", markup=False)
            # Redirected output would otherwise follow the bar to standard error.
            self._bar = Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty())

    def on_start(self, trainer: "Trainer") -> None:
        print(trainer, file=sys.stderr, flush=True)
        self._endings = ExitStack()
        acting = getattr(trainer._engine.collector, "policy", trainer.agent.policy)
        if trainer.options.fused and not all(map(obstacle, acting.members)):
            say = partial(print, file=sys.stderr, flush=True)
            self._endings.enter_context(kernels("compiling").announced(say))
        self._first_steps = trainer.steps
        self._began = self._last_line = time.perf_counter()
        if self._bar is not None:
            self._task = self._bar.add_task("", total=self._total, completed=trainer.steps)
            self._bar.start()

    def on_iteration(self, trainer: "Trainer", metrics: Metrics) -> None:
        now = time.perf_counter()
        speed = (trainer.steps - self._first_steps) / (now - self._began)
        left = timedelta(seconds=round(max(self._total - trainer.steps, 0) / speed))
        mean_return = f"{metrics['mean_return']:.4g}" if "mean_return" in metrics else "-"
        if "eval_return" in metrics:
            self._evaluation = f"  eval {metrics['eval_return']:.4g}"
        self._status = (
            f"{trainer.steps:,}/{self._total:,}  return {mean_return}{self._evaluation}  "
            f"{speed:,.0f} steps/s  {left} left"
        )
        if self._bar is not None:
            self._bar.update(self._task, completed=trainer.steps, description=self._status)
        elif now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._print_status()

    def on_end(self, trainer: "Trainer") -> None:
        self._endings.close()
        if self._bar is not None:
            self._bar.stop()
        elif self._status:
            self._print_status()

    def _print_status(self) -> None:
        print(self._status, file=sys.stderr, flush=True)
        self._status, self._last_line = "", time.perf_counter()
