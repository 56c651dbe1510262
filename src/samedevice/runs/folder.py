"""A run's folder: its checkpoints, and the lock that allows one writer."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from samedevice.config.variables import SIMULATING
from samedevice.envs.spaces.nested import Arrays
from samedevice.errors import RunError, warn
from samedevice.runs.agent_file import AgentFile
from samedevice.runs.checkpoint import AGENT, MANIFEST, Checkpoint, Manifest, write_checkpoint
from samedevice.runs.trial_history import HISTORY_FILE
from samedevice.storage.files import writing
from samedevice.storage.paths import given_path
from samedevice.trust import DamagedError, require_inside

OPTIONS = "options.yaml"
TABLES = ("progress.csv", "episodes.csv")
WRITTEN = (".lock", ".best", "best", "checkpoints", "tensorboard", "trials", *TABLES)
# A folder has this file for as long as only `--simulate` has written in it.
SIMULATED = ".simulated"
CHECKPOINT_NAME = re.compile(r"(\d+)-step-(\d+)")
SEED_NAME = re.compile(r"seed-([0-9]{1,19})")


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = given_path(path).absolute()
        try:
            self.path.exists()
        except OSError as error:
            raise RunError(f"cannot use {self.path!s:.300}: {error.strerror}.") from None
        self._lock: FileLock | None = None
        # The newest checkpoint that this object wrote or read. A newer one is another writer's.
        self._serial = 0

    @property
    def is_one_checkpoint(self) -> bool:
        is_listed = self.path.parent.name == "checkpoints" and self.path.is_dir()
        is_named = is_listed and CHECKPOINT_NAME.fullmatch(self.path.name)
        has_weights = all((self.path / name).is_file() for name in (MANIFEST, AGENT))
        return bool(is_named or has_weights) and not self.checkpoints()

    @property
    def is_simulated(self) -> bool:
        return (self.path / SIMULATED).is_file()

    @property
    def is_tuning(self) -> bool:
        return (self.path / HISTORY_FILE).is_file()

    def checkpoints(self) -> list[tuple[int, Path]]:
        """Return each checkpoint's serial number and folder, oldest first."""
        names = ((CHECKPOINT_NAME.fullmatch(p.name), p) for p in self.path.glob("checkpoints/*"))
        found = sorted((int(match[1]), int(match[2]), path) for match, path in names if match)
        return [(serial, path) for serial, _, path in found]

    @property
    def is_failed_seed(self) -> bool:
        """Whether `--seeds` began it, and it ended before it had a checkpoint to keep."""
        is_begun = SEED_NAME.fullmatch(self.path.name) and (self.path / ".lock").exists()
        return bool(is_begun) and not self.checkpoints()

    def seeds(self, *, warn_of_failed: bool = False) -> list[Path]:
        """The runs in it that `--seeds` has begun, unless it is a run itself."""
        names = ((SEED_NAME.fullmatch(p.name), p) for p in self.path.glob("seed-*"))
        found = sorted((int(match[1]), path) for match, path in names if match)
        for path in (p for _, p in found if warn_of_failed and RunFolder(p).is_failed_seed):
            warn(f"{path} has no checkpoint, and is left out.")
        return [] if self.checkpoints() else [p for _, p in found if RunFolder(p).checkpoints()]

    def newest(self, *, whole: bool = False) -> Checkpoint:
        """Open the newest intact checkpoint. With `whole`, its training state counts too."""
        if self.path.is_file():
            try:
                return AgentFile(self.path)
            except (DamagedError, OSError) as error:
                raise RunError(f"the agent in {self.path} cannot be read: {error}.") from None
        if self.is_one_checkpoint:
            try:
                return Checkpoint(self.path, self.path, whole=whole)
            except DamagedError as error:
                raise RunError(f"checkpoint {self.path} is damaged: {error}.") from None
        found = self.checkpoints()
        if self.is_tuning:
            raise RunError(
                f"{self.path} holds a tuning run. Its best agent is in {self.path / 'best'} once "
                "it has ended; `samedevice resume` (sd.resume_tuning in Python) continues it."
            )
        if seeds := self.seeds():
            names = ", ".join(path.name for path in seeds)
            raise RunError(f"{self.path} holds a run for each seed. Name one of {names:.200}.")
        if not found:
            raise RunError(
                f"{self.path} {'holds no run' if self.path.exists() else 'does not exist'}. Give "
                "the folder that was passed as --out, or to save()."
            )
        self._serial = found[-1][0]
        problems = []
        for _, folder in reversed(found):
            try:
                checkpoint = Checkpoint(folder, self.path, whole=whole)
            except (DamagedError, OSError) as error:
                problems.append(f"checkpoint {folder.name} is damaged: {error}")
                continue
            if problems:
                warn(f"{'; '.join(problems)}. Using the one from step {checkpoint.manifest.steps}.")
            return checkpoint
        raise RunError(f"{self.path} has no sound checkpoint: {'; '.join(problems)}.")

    def require_unused(self) -> None:
        """Refuse, before any work is done, a folder that a new run could not have to itself."""
        if self.checkpoints() or self.is_tuning or self.is_one_checkpoint:
            raise RunError(
                f"{self.path} already holds a run. Choose another folder, continue that run with "
                "`samedevice resume` (sd.resume in Python), or move it aside with --rerun "
                "(rerun=True)."
            )
        for name in (*TABLES, OPTIONS, "best"):
            if (self.path / name).exists():
                raise RunError(f"{self.path} already holds {name}. Choose another folder.")
        nearest = next((path for path in (self.path, *self.path.parents) if path.exists()), None)
        if nearest is None:
            raise RunError(f"cannot keep a run in {self.path}: there is no {self.path.anchor}.")
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            problem = "is not writable" if nearest.is_dir() else "is a file"
            raise RunError(f"cannot keep a run in {self.path}: {nearest} {problem}.")

    def belongs_to_another(self, run_id: str) -> bool:
        try:
            if self.checkpoints():
                return self.newest().manifest.run_id != run_id
            self.require_unused()
        except RunError:
            return self.path.exists()
        return False

    def copy_search_to(self, path: str) -> Path:
        if (copy := RunFolder(path)).path.resolve() != self.path.resolve():
            copy.require_unused()
            require_inside(self.path, (*WRITTEN, HISTORY_FILE))
            with copy.locked(), writing(f"in {copy.path}"):
                shutil.copy(self.path / HISTORY_FILE, copy.path)
                for name in ("best", "trials"):
                    if (self.path / name).is_dir():
                        shutil.copytree(self.path / name, copy.path / name)
        return copy.path

    def free_neighbour(self) -> Path:
        """Return the first of PATH-2, PATH-3, ... that does not exist."""
        paths = (self.path.with_name(f"{self.path.name}-{number}") for number in count(2))
        return next(path for path in paths if not path.exists())

    def lock(self) -> None:
        """Become the only writer until `unlock`. The system frees the lock if the process dies."""
        if self._lock is None:
            require_inside(self.path, (*WRITTEN, SIMULATED))
            # One lock a process, so that a program can resume a run whose trainer it still holds.
            lock = FileLock(self.path.resolve() / ".lock", is_singleton=True, thread_local=False)
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                lock.acquire(blocking=False)
            except Timeout:
                raise RunError(f"another process is writing the run in {self.path}.") from None
            except OSError as error:
                raise RunError(f"cannot write in {self.path}: {error.strerror}.") from None
            self._lock = lock
            self._require_no_other_writer()
            if not os.environ.get(SIMULATING):
                (self.path / SIMULATED).unlink(missing_ok=True)
            elif not self.checkpoints() and not self.is_tuning:
                (self.path / SIMULATED).touch()

    @contextmanager
    def locked(self) -> Iterator[None]:
        was_locked = self._lock is not None
        self.lock()
        try:
            yield
        finally:
            if not was_locked:
                self.unlock()

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def follow_on(self) -> None:
        """Count the existing checkpoints as this object's own, without reading any."""
        self._serial = max((serial for serial, _ in self.checkpoints()), default=0)

    def _require_no_other_writer(self) -> None:
        if max((serial for serial, _ in self.checkpoints()), default=0) > self._serial:
            self.unlock()
            raise RunError(f"another trainer has written to {self.path}. Resume it from there.")

    def clear(self) -> None:
        for _, checkpoint in self.checkpoints():
            shutil.rmtree(checkpoint, ignore_errors=True)
        (self.path / OPTIONS).unlink(missing_ok=True)

    def add(
        self, manifest: Manifest, weights: Arrays, state: dict[str, Any] | None, keep: int
    ) -> None:
        """Write a checkpoint, and only then delete all but the last `keep`."""
        self._require_no_other_writer()
        name = f"{self._serial + 1:06d}-step-{manifest.steps}"
        write_checkpoint(self.path / "checkpoints" / name, manifest, weights, state)
        self._serial += 1
        for _, old in self.checkpoints()[:-keep]:
            shutil.rmtree(old, ignore_errors=True)
