"""Finding runs, reading their logs, and grouping those that differ only in their seed."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samedevice.config import Options
from samedevice.config.markers import Incidental
from samedevice.envs.making.stored import StoredEnv
from samedevice.errors import RunError, warn
from samedevice.runs.checkpoint import Manifest
from samedevice.runs.folder import TABLES, RunFolder
from samedevice.runs.tables import read_columns
from samedevice.runs.trial_history import TrialHistory
from samedevice.trust import inside

# How many levels of subfolders are searched for runs.
DEPTH = 3

Baseline = Callable[[StoredEnv], float | str]
"""Gives the mean return of random legal actions, or why there is none."""


@dataclass
class Run:
    path: Path
    manifest: Manifest
    columns: dict[str, np.ndarray]

    @property
    def options(self) -> dict[str, Any]:
        env = self.manifest.env
        named = {"algorithm": self.manifest.algorithm, "env": env.name}
        options = named | env.arguments | {"encoder": self.manifest.encoder} | self.manifest.options
        return {k: v for k, v in options.items() if k not in Options.marked(Incidental)}

    @property
    def task(self) -> str:
        """Tells environments apart, also where a nameless function made them."""
        spaces = [(m.observation_space, m.action_space) for m in self.manifest.policy.members]
        return json.dumps([self.manifest.env.task, spaces])

    @property
    def seed(self) -> str:
        return str(self.manifest.options.get("seed"))

    @property
    def steps(self) -> int:
        """The log of a run that is going on, or was killed, is ahead of its checkpoint."""
        return int(self.curve("steps")[0].max(initial=self.manifest.steps))

    def curve(self, metric: str, against: str = "steps") -> tuple[np.ndarray, np.ndarray]:
        values = self.columns.get(metric, np.empty(0))
        steps = self.columns.get(against, values * np.nan)[: len(values)]
        known = np.isfinite(values) & np.isfinite(steps)
        return steps[known], values[known]


@dataclass
class Group:
    """Runs that differ only in their seed."""

    name: str
    index: int
    runs: list[Run]

    def __post_init__(self) -> None:
        manifest = self.runs[0].manifest
        self.task, self.algorithm, self.env = (
            self.runs[0].task,
            manifest.algorithm,
            manifest.env.name,
        )
        self.steps = max(run.steps for run in self.runs)


class Found(NamedTuple):
    groups: list[Group]
    tunings: dict[str, TrialHistory]
    left_out: list[str]
    """A sentence on each run that cannot be read."""


def by_task(groups: Sequence[Group]) -> list[list[Group]]:
    tasks = dict.fromkeys(group.task for group in groups)
    return [[group for group in groups if group.task == task] for task in tasks]


def find(paths: Sequence[Path]) -> Found:
    """What is in or under the folders."""
    folders: dict[Path, RunFolder] = {}
    for path in paths:
        found = list(_folders(RunFolder(path), DEPTH))
        if not found:
            problem = "holds no run" if RunFolder(path).path.exists() else "does not exist"
            raise RunError(f"{path} {problem}. Give the folder that was passed as --out.")
        folders |= {folder.path.resolve(): folder for folder in found}
    read, left_out = _readable(folders)
    tunings = {path: each for path, each in read.items() if isinstance(each, TrialHistory)}
    alike: dict[tuple[str, int], list[Run]] = {}
    repeats: Counter[tuple[str, str]] = Counter()
    for run in (each for each in read.values() if isinstance(each, Run)):
        setup = json.dumps([run.options, run.task], sort_keys=True)
        # The same seed again is another experiment, such as one with an edited environment.
        again = setup, run.seed
        repeats[again] += 1
        alike.setdefault((setup, repeats[again]), []).append(run)
    members = [[run.path for run in runs] for runs in alike.values()]
    parents = [*map(_experiment_folder, members)]
    names = _distinct(
        [h if parents.count(h) == 1 else p[0] for h, p in zip(parents, members, strict=True)]
    )
    groups = [*map(Group, names, count(), alike.values())]
    return Found(groups, dict(zip(_distinct([*tunings]), tunings.values(), strict=True)), left_out)


def _folders(folder: RunFolder, depth: int) -> Iterator[RunFolder]:
    # A seed that failed at once has no checkpoint, and must not go unmentioned.
    if folder.is_tuning or folder.checkpoints() or folder.is_failed_seed:
        yield folder
    elif depth and folder.path.is_dir():
        for inner in sorted(folder.path.iterdir()):
            if not inner.is_symlink():
                yield from _folders(RunFolder(inner), depth - 1)


def _readable(folders: dict[Path, RunFolder]) -> tuple[dict[Path, Run | TrialHistory], list[str]]:
    """A damaged run is left out, with a note, unless there is no other."""
    read: dict[Path, Run | TrialHistory] = {}
    errors = []
    for path, folder in folders.items():
        try:
            read[path] = TrialHistory.read(path) if folder.is_tuning else _read(folder)
        except RunError as error:
            errors.append((f"{path.parent.name}/{path.name}", error))
    if not read:
        raise errors[0][1]
    for _, each in errors:
        warn(f"a run is left out of the report: {each}")
    return read, [f"{name} cannot be read, and is left out." for name, _ in errors]


def _read(folder: RunFolder) -> Run:
    columns = read_columns(inside(folder.path, folder.path / TABLES[0]))
    return Run(folder.path, folder.newest().manifest, columns)


def _experiment_folder(paths: list[Path]) -> Path:
    """The seeds of one experiment go by the name of the folder that holds them."""
    is_together = all(path.parent == paths[0].parent for path in paths)
    is_by_seed = all(re.fullmatch(r"(seed[-_]?)?\d{1,4}|seed-\d+", path.name) for path in paths)
    return paths[0].parent if is_together and is_by_seed else paths[0]


def _distinct(paths: list[Path]) -> list[str]:
    counts = Counter(path.name for path in paths)
    names = [p.name if counts[p.name] == 1 else f"{p.parent.name}/{p.name}" for p in paths]
    return [
        name if names.count(name) == 1 else f"{name} ({names[: index + 1].count(name)})"
        for index, name in enumerate(names)
    ]
