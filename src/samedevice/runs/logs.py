"""A run's logs: CSV by iteration and by episode, and TensorBoard."""

import csv
import io
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samedevice.errors import RunError, warn
from samedevice.runs.files import replace_text

Row = Mapping[str, float]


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
        self.path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._write(file_version="brain.Event:2")
        # Has TensorBoard drop what an earlier process logged after its last checkpoint.
        self._write(step=steps + 1, session_log=SessionLog(status=SessionLog.START))

    def append(self, steps: int, metrics: Row) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in metrics.items()]
        self._write(step=steps, summary={"value": values})

    def _write(self, **fields: Any) -> None:
        event = self._event_type(wall_time=time.time(), **fields)
        record = io.BytesIO()
        self._writer_type(record).write(event.SerializeToString())
        _append(self.path, record.getvalue())


class Logs:
    def __init__(self, folder: Path, steps: int, rows: Mapping[str, int]) -> None:
        self._folder = folder
        with self._explained():
            self._tables = {
                name: CsvLog(folder / f"{name}.csv", rows.get(name, 0))
                for name in ("progress", "episodes")
            }
            self._board = TensorBoardLog(folder / "tensorboard", steps)

    @property
    def rows(self) -> dict[str, int]:
        return {name: table.rows for name, table in self._tables.items()}

    def flush(self) -> None:
        """Write any rows that are waiting, or say that they are."""
        for table in self._tables.values():
            with self._explained():
                table.append([])
            if table.waiting:
                warn(f"another program has locked {table.path}. Close it, or rows will be lost.")

    def append(self, metrics: Row, episodes: Sequence[Row]) -> None:
        with self._explained():
            self._tables["progress"].append([metrics])
            self._tables["episodes"].append(episodes)
            self._board.append(int(metrics["steps"]), metrics)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"cannot write the logs in {self._folder}: {error.strerror}. The last checkpoint "
                "is untouched."
            ) from None
