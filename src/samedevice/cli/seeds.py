"""A run for each of several seeds: which are left to train, and training those side by side."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil
import torch

import samedevice
from samedevice.cli.training import POLL_SECONDS, Opener, run_child, supervising, train_to_the_end
from samedevice.config import Options
from samedevice.config.markers import Incidental, Setup
from samedevice.config.variables import SIMULATING, environment
from samedevice.errors import ClusterError, DivergedError, RunError, add_note, warnings_filter
from samedevice.runs.checkpoint import Manifest
from samedevice.runs.folder import RunFolder
from samedevice.runs.migration import upgrade_options
from samedevice.training.interrupts import deferred_interrupts

# A process with PyTorch, and room for a replay buffer of vectors.
BYTES_PER_JOB = 2**30
PLACING = {"device", "actor_device", "runners", "learners", "workers", "threaded"}


class SeedRun(NamedTuple):
    start: Opener
    resume: Opener
    out: str


def require_same_experiment(new_in: Callable[[str], Opener], folders: Sequence[str]) -> None:
    """Refuse to skip, or to add to, runs that were made otherwise. `new_in(out)` opens a trainer.

    Defaults depend on the environment, so only a trainer knows all that a command asks for.
    """
    quiet = warnings_filter("ignore")
    with TemporaryDirectory() as scratch, quiet, new_in(scratch)(samedevice) as trainer:
        kind, wanted = type(trainer.options), trainer._run.manifest()
    free = {"steps", *kind.marked(Incidental), *kind.marked(Setup)} - {"threaded"}

    def settings(manifest: Manifest) -> dict[str, Any]:
        defaults = kind.parse({}).stored()  # for options that are newer than the run
        options = defaults | upgrade_options(kind, manifest.options)
        envs = {"env": manifest.env.task, "eval_env": manifest.eval_env and manifest.eval_env.task}
        named = {"algorithm": manifest.algorithm, **envs, "encoder": manifest.encoder}
        return named | {name: value for name, value in options.items() if name not in free}

    for folder in folders:
        ours, theirs = settings(wanted), settings(RunFolder(folder).newest().manifest)
        if name := next((k for k in ours if ours[k] != theirs.get(k)), None):
            raise RunError(
                f"{folder} already holds a run, whose {name} is {theirs.get(name)!r:.200} and not "
                f"{ours[name]!r:.200}. Give the same options, or choose another folder."
            )


def default_jobs(options: Mapping[str, Any], env: str) -> int:
    """One at a time where runs would share a GPU, a Ray cluster or a game's ports."""
    own = Options.parse({k: options[k] for k in options.keys() & PLACING})
    devices = {own.device, own.actor_device or "cpu"}
    on_gpu = bool(devices - {"cpu", "auto"}) or ("auto" in devices and torch.cuda.is_available())
    if on_gpu or own.runners or own.learners > 1 or env.startswith("unity:"):
        return 1
    processes = max(own.workers, 1) + own.threaded
    return max(min(_cores() // processes, psutil.virtual_memory().available // BYTES_PER_JOB), 1)


def _cores() -> int:
    own = getattr(psutil.Process(), "cpu_affinity", None)  # which macOS lacks
    return len(own()) if own else os.cpu_count() or 1


def train_seeds(runs: Sequence[SeedRun], options: dict[str, Any], jobs: int) -> None:
    """One that diverges does not stop the others."""
    jobs = 1 if os.environ.get(SIMULATING) else min(jobs, len(runs))
    failures = _side_by_side(runs, jobs) if jobs > 1 else _in_turn(runs, options)
    if failures:
        first = failures[0][1]
        for out, error in failures:
            add_note(
                first, f"That was in {out}." if str(error) == str(first) else f"{out}: {error}"
            )
        raise first


def _in_turn(runs: Sequence[SeedRun], options: dict[str, Any]) -> list[tuple[str, BaseException]]:
    failures: list[tuple[str, BaseException]] = []
    for run in runs:
        try:
            train_to_the_end(*run, options)
        except DivergedError as error:
            failures.append((run.out, error))
    return failures


def _side_by_side(runs: Sequence[SeedRun], jobs: int) -> list[tuple[str, BaseException]]:
    failures: list[tuple[str, BaseException]] = []

    def train(run: SeedRun) -> None:
        # A mistake in the command would only be made again.
        if interrupts or not all(isinstance(error, DivergedError) for _, error in failures):
            return
        label = Path(run.out).name
        messages, status = run_child(run.start, run.out, interrupts, descendants.look, label)
        try:
            if "reply" not in messages:
                raise ClusterError(f"the training process died (exit status {status}).")
            messages["reply"].result()
        except BaseException as error:
            failures.append((run.out, error))

    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(_cores() // jobs, 1)))}
    with (
        deferred_interrupts() as interrupts,
        supervising() as descendants,
        environment(threads),
        ThreadPoolExecutor(jobs) as pool,
    ):
        for future in [pool.submit(train, run) for run in runs]:
            while not wait([future], POLL_SECONDS).done:  # so that Windows delivers Ctrl-C
                pass
            future.result()
    return failures
