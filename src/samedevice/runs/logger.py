"""Writing a run as it goes: CSV and TensorBoard logs, checkpoints and the best agent."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic, time
from typing import Any

from samedevice.config.plain_yaml import write_yaml
from samedevice.envs.spaces import Arrays
from samedevice.envs.stored import with_tuples
from samedevice.errors import RunError, warn
from samedevice.runs.checkpoint import Manifest
from samedevice.runs.files import replace_text, writing
from samedevice.runs.folder import OPTIONS, RunFolder

Row = Mapping[str, float]

SECONDS_BETWEEN_CHECKPOINTS = 120.0
# A checkpoint that is slow to write stretches the interval, to keep its share of the time below 2%.
LEAST_INTERVAL_IN_SAVES = 50
DEVICES = ("device", "actor_device")
CHECKPOINT_IS_SAFE = " The last checkpoint is untouched."


class CsvLog:
    """A table that gains a column when a row brings a new name. It is open only while written."""

    def __init__(self, path: Path, rows: int) -> None:
        """Keep the first `rows` rows of an existing file: later ones are about to be repeated."""
        self.path = path
        self._columns: list[str] = []
        self.waiting: list[Row] = []
        self._written = 0
        if path.exists():
            self._columns, *kept = read_table(path)[: rows + 1] or [[]]
            self._written = len(kept)
            replace_text(path, _as_csv([self._columns, *kept]))

    @property
    def rows(self) -> int:
        return self._written + len(self.waiting)

    def append(self, rows: Sequence[Row]) -> None:
        self.waiting += rows
        if not self.waiting:
            return
        try:
            names = dict.fromkeys(name for row in self.waiting for name in row)
            if new := [name for name in names if name not in self._columns]:
                old = read_table(self.path)[1:] if self._written else []
                widened = [self._columns + new, *(row + [""] * len(new) for row in old)]
                replace_text(self.path, _as_csv(widened))
                self._columns += new
            table = [[_cell(row.get(name)) for name in self._columns] for row in self.waiting]
            _append(self.path, _as_csv(table).encode())
        except PermissionError:
            return  # a spreadsheet on Windows locks the file it shows; the rows wait
        self._written, self.waiting = self.rows, []


def _append(path: Path, data: bytes) -> None:
    """Unbuffered, since setting a buffer up costs more than the write."""
    with path.open("ab", buffering=0) as file:
        while data:
            data = data[file.write(data) :]


def read_table(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        return list(csv.reader(file))


def _cell(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.9g}"


def _as_csv(table: Sequence[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(table)
    return text.getvalue()


class TensorBoardLog:
    """Writes events directly: PyTorch's SummaryWriter would add a thread and an open file."""

    def __init__(self, folder: Path, steps: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event_type, self._writer_type = Event, RecordWriter
        folder.mkdir(exist_ok=True)
        self.path = folder / f"events.out.tfevents.{time():.6f}.{os.getpid()}"
        self._write(file_version="brain.Event:2")
        # Has TensorBoard drop what an earlier process logged after its last checkpoint.
        self._write(step=steps + 1, session_log=SessionLog(status=SessionLog.START))

    def append(self, steps: int, metrics: Row) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in metrics.items()]
        self._write(step=steps, summary={"value": values})

    def _write(self, **fields: Any) -> None:
        event = self._event_type(wall_time=time(), **fields)
        record = io.BytesIO()
        self._writer_type(record).write(event.SerializeToString())
        _append(self.path, record.getvalue())


class RunLogger:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.saved_steps: int | None = None
        self.saved_options: dict[str, Any] | None = None
        self._log_rows: Mapping[str, int] = {}
        self._tables: dict[str, CsvLog] = {}
        self._board: TensorBoardLog | None = None
        self._best = RunFolder(folder.path / "best")
        self._next_save = monotonic() + SECONDS_BETWEEN_CHECKPOINTS

    @property
    def has_logged(self) -> bool:
        return self._board is not None

    def continue_from(self, manifest: Manifest, log_rows: Mapping[str, int]) -> None:
        self.saved_steps, self.saved_options = manifest.steps, manifest.options
        self._log_rows = log_rows

    def discard(self) -> None:
        """Delete the only checkpoint of a run that made no progress."""
        self.folder.clear()
        self.saved_steps = self.saved_options = None

    def log(self, metrics: Row, episodes: Sequence[Row]) -> None:
        path = self.folder.path
        with writing(f"the logs in {path}", CHECKPOINT_IS_SAFE):
            if self._board is None:
                for name in ("progress", "episodes"):
                    self._tables[name] = CsvLog(path / f"{name}.csv", self._log_rows.get(name, 0))
                self._board = TensorBoardLog(path / "tensorboard", self.saved_steps or 0)
            self._tables["progress"].append([metrics])
            self._tables["episodes"].append(episodes)
            self._board.append(int(metrics["steps"]), metrics)

    def is_due(self, before: int, steps: int, every: int | None) -> bool:
        return steps // every > before // every if every else monotonic() >= self._next_save

    def checkpoint(
        self, manifest: Manifest, weights: Arrays, state: dict[str, Any], keep: int
    ) -> None:
        began = monotonic()
        for table in self._tables.values():
            with writing(f"the logs in {self.folder.path}", CHECKPOINT_IS_SAFE):
                table.append([])  # writes any rows that are waiting
            if table.waiting:
                warn(f"another program has locked {table.path}. Close it, or rows will be lost.")
        rows = {**self._log_rows, **{name: table.rows for name, table in self._tables.items()}}
        self.folder.add(manifest, weights, state | {"log_rows": rows}, keep)
        self.continue_from(manifest, rows)
        with writing(f"in {self.folder.path}"):
            replace_text(self.folder.path / OPTIONS, _reusable_options(manifest))
        took = monotonic() - began
        self._next_save = began + max(SECONDS_BETWEEN_CHECKPOINTS, LEAST_INTERVAL_IN_SAVES * took)

    def keep_if_best(self, manifest: Manifest, weights: Arrays) -> None:
        """The return to beat is read from disk, where it may be newer than the last checkpoint."""
        assert manifest.eval_return is not None
        try:
            best = self._best.newest().manifest
            is_comparable = (best.eval_env or best.env) == (manifest.eval_env or manifest.env)
            to_beat = best.eval_return if is_comparable else None
        except RunError:
            to_beat = None
        if to_beat is None or manifest.eval_return >= to_beat:
            self._best.add(manifest, weights, None, keep=1)


def _reusable_options(manifest: Manifest) -> str:
    """The options that make the same run elsewhere: all but the devices."""
    env = manifest.env
    options = manifest.options | with_tuples({"env_kwargs": env.kwargs, "wrappers": env.wrappers})
    options["encoder"] = manifest.encoder
    if other := manifest.eval_env:
        # A name can say only this much: made as the training's is, or with no arguments at all.
        implied = (env.kwargs, env.wrappers) if other.name == env.name else ({}, [])
        if other.source and (other.kwargs, other.wrappers) == implied:
            options["eval_env"] = other.source
    return write_yaml({k: v for k, v in options.items() if k not in DEVICES})
