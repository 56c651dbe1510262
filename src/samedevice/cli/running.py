"""Running a command's job, on a simulated GPU if asked, and talking to the person who ran it."""

import math
import os
import re
import shlex
import subprocess
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from samedevice.config import Options
from samedevice.errors import OptionError, SamedeviceError, SamedeviceWarning

if TYPE_CHECKING:
    from samedevice.trainer import Trainer

MAX_SIMULATED_GPUS = 16


def run(
    job: Callable[[], object], options: dict[str, Any], *, simulate: bool, gpus_wanted: int = 1
) -> int:
    """Return the exit status. For a simulation, this sets the device in `options` first."""
    with warnings.catch_warnings():
        warnings.showwarning = _plainly(warnings.showwarning)
        if not simulate:
            job()
            return 0
        if str(options.get("device", "auto")).strip().lower() == "auto":
            options["device"] = "cuda:0"
        named = f"{options['device']} {options.get('actor_device')}"
        gpus = 1 + max(map(int, re.findall(r"\d+", named)), default=0)
        gpus = max(gpus, gpus_wanted)
        if gpus > MAX_SIMULATED_GPUS:
            raise OptionError(f"--simulate offers cuda:0 to cuda:{MAX_SIMULATED_GPUS - 1}.")

        from samedevice.check.job import run_simulated

        return run_simulated(job, gpus=gpus, expected=(SamedeviceError,))


def gpus_for(options: Options) -> int:
    """How many GPUs a simulation of this run needs, for its learners and for its runners."""
    return options.learners + math.ceil(options.runners * options.gpus_per_runner)


def _plainly(show_others: Callable[..., None]) -> Callable[..., None]:
    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if issubclass(category, SamedeviceWarning):
            print(f"warning: {message}", file=sys.stderr)
        else:
            show_others(message, category, *place)

    return show


def train_to_the_end(trainer: "Trainer", folder: str) -> None:
    """Train, and then say what to type next."""
    with trainer:
        trust = ["--trust-code"] if trainer._names_code() else []
        try:
            trainer.learn()
        except KeyboardInterrupt:
            print(
                f"Interrupted. Continue with: {command_line('resume', folder, *trust)}",
                file=sys.stderr,
            )
            raise
    print(
        f"Saved in {folder} at {trainer.steps:,} steps. Try: {command_line('eval', folder, *trust)}"
    )


def command_line(*words: str) -> str:
    quote = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return quote(["samedevice", *words])
