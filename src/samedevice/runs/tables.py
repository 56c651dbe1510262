"""A run's CSV logs, which a spreadsheet may have saved again, or a power cut torn."""

import csv
import io
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from time import monotonic

import numpy as np

from samedevice.config.text import decoded
from samedevice.errors import RunError, warn
from samedevice.storage.files import write_whole

Row = Mapping[str, float | str]
Table = list[list[str]]

STEPS = "steps"
HEADER = re.compile(rf'^(?:.*[,;\t])?"?{STEPS}"?([,;\t]).*$', re.MULTILINE)
DECIMAL_COMMA = re.compile(r"-?\d*,\d+([eE][-+]?\d+)?")
INFO = ("info/", "info_mean/")
# An `info` whose keys keep changing would make the table grow with the square of its rows.
MAX_LATER_INFO_COLUMNS = 200
# Replacing a locked file fails only after pauses, which must not slow every iteration.
LEAST_WAIT_IN_TRIES = 50


class CsvLog:
    """A table that gains a column when a row brings a new name. It is open only while written."""

    def __init__(self, path: Path, rows: int, steps: int = 0) -> None:
        """Keep an existing file's `rows` rows up to `steps`: later ones are to be repeated."""
        self.path = path
        self.waiting: list[Row] = []
        self.spare: Path | None = None
        """Holds the rows that are waiting, from a checkpoint until they are written."""
        self._room = MAX_LATER_INFO_COLUMNS
        self._last: tuple[Row, int] = {}, 0  # the row that was written last, and its bytes
        self._is_amended = False
        """Whether the first row that is waiting replaces that one."""
        self._written, self._size, self._next_try = rows, 0, 0.0
        self._ends_at: float | None = steps
        """The last step to keep, until the existing file has been read. A lock may delay that."""
        self.append([])

    def _take_over(self, rows: int, steps: float) -> None:
        path = self.path
        data = path.read_bytes() if path.exists() else b""
        self._columns, *found = _parsed(data)
        kept = [row for row in found if float(row[self._columns.index(STEPS)]) <= steps]
        whole_lines = data[: data.rfind(b"\n") + 1] or data
        problems = [f"lacks {rows - len(kept):,} of its {rows:,} rows"] * (len(kept) < rows)
        wanted = as_csv([self._columns, *kept]) if self._columns else ""
        with ExitStack() as undo:
            if whole_lines and whole_lines != as_csv([self._columns, *found]).encode():
                undo.callback((copy := _back_up(path)).unlink)
                problems.append(f"is not as it was written, and is kept as {copy.name} too")
            if not data.startswith(wanted.encode()):
                write_whole(path, wanted)
            elif data:  # which works even while another program reads it
                os.truncate(path, len(wanted.encode()))
            undo.pop_all()
        if problems:
            warn(f"{path} {' and '.join(problems)}. It goes on from its {len(kept):,} sound rows.")
        self._written, self._size = len(kept), self._size_on_disk()

    def _size_on_disk(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    @property
    def rows(self) -> int:
        return self._written + len(self.waiting) - self._is_amended

    def amend(self, values: Row) -> None:
        """Add to the last row."""
        if not self.waiting:
            self.waiting, self._is_amended = [self._last[0]], True
        self.waiting[-1] = {**self.waiting[-1], **values}
        self.append([])

    def append(self, rows: Sequence[Row]) -> None:
        self.waiting += rows
        if (began := monotonic()) < self._next_try:
            return
        try:
            if self._ends_at is not None:
                self._take_over(self._written, self._ends_at)
                self._ends_at = None
            if not self.waiting:
                return
            if self._size_on_disk() != self._size:  # it was saved again while the run went on
                last = float(self._last[0][STEPS]) - 1 if self._is_amended else math.inf
                self._take_over(self._written - self._is_amended, last)
            elif self._is_amended:
                os.truncate(self.path, self._size - self._last[1])
                self._written, self._size = self._written - 1, self._size - self._last[1]
            self._is_amended = False
            if new := self._new_columns():
                old = read_table(self.path)[1:] if self._written else []
                widened = [self._columns + new, *(row + [""] * len(new) for row in old)]
                write_whole(self.path, as_csv(widened))
                self._columns, self._size = self._columns + new, self._size_on_disk()
            table = [[_cell(row.get(name)) for name in self._columns] for row in self.waiting]
            append_bytes(self.path, data := as_csv(table).encode())
            self._size += len(data)
            self._last = {**self.waiting[-1]}, len(as_csv(table[-1:]).encode())
        except PermissionError:  # a spreadsheet on Windows locks the file it shows; the rows wait
            took = monotonic() - began
            self._next_try = began + LEAST_WAIT_IN_TRIES * took if took > 1 else 0
            return
        self._written, self.waiting = self.rows, []
        if self.spare:
            with suppress(OSError):
                self.spare.unlink()
            self.spare = None

    def _new_columns(self) -> list[str]:
        """The first row that has any `info` may bring any number of names."""
        known = dict.fromkeys(self._columns)
        for row in self.waiting:
            if row.keys() <= known.keys():
                continue
            has_info = any(name.startswith(INFO) for name in known)
            for name in (name for name in row if name not in known):
                if has_info and name.startswith(INFO):
                    self._room -= 1
                    if self._room == -1:
                        warn(
                            f"info keeps bringing new keys, such as {name!r:.80}, which {self.path}"
                            " no longer takes. TensorBoard has them. Put what changes in the"
                            " values, not in the keys."
                        )
                    if self._room < 0:
                        continue
                known[name] = None
        return [*known][len(self._columns) :]

    def sync(self) -> None:
        """Put the rows on the disk, so that a checkpoint never counts any that a power cut lost."""
        self._next_try = 0
        self.append([])
        if self._written:
            with suppress(PermissionError), self.path.open("ab") as file:
                os.fsync(file.fileno())
        if self.waiting:  # the process may end before the lock does
            steps = int(float(self.waiting[0][STEPS]))
            self.spare = self.spare or self.path.with_stem(f"{self.path.stem}.from-step-{steps}")
            names = [*dict.fromkeys(name for row in self.waiting for name in row)]
            rows = ([_cell(row.get(name)) for name in names] for row in self.waiting)
            write_whole(self.spare, as_csv([names, *rows]))


def continued(path: Path, source: Path | None, steps: int) -> CsvLog:
    """Bring a run's earlier log up to `steps`, from the log in which the run went on."""
    old = _rows(path)
    new = [row for row in _rows(source) if float(row[STEPS]) <= steps] if source else []
    last = float(old[-1][STEPS]) if old else 0
    if old and old[-1] in new:
        new = [row for row in new if float(row[STEPS]) > last]
    end = int(float(new[0][STEPS])) - 1 if new else steps
    if last > end:
        warn(f"{path} went on differently after step {end:,}, and is kept as {_back_up(path)}.")
    log = CsvLog(path, 0, end)
    log.append(new)
    return log


def _rows(path: Path) -> list[dict[str, str]]:
    header, *rows = read_table(path)
    return [{name: cell for name, cell in zip(header, row, strict=True) if cell} for row in rows]


def _back_up(path: Path) -> Path:
    copies = (path.with_stem(f"{path.stem}.backup-{number}") for number in count(1))
    copy = next(each for each in copies if not os.path.lexists(each))
    write_whole(copy, path.read_bytes())
    return copy


def append_bytes(path: Path, data: bytes) -> None:
    """Unbuffered, since setting a buffer up costs more than the write."""
    with path.open("ab", buffering=0) as file:
        while data:
            data = data[file.write(data) :]


def read_table(path: Path) -> Table:
    """Return the header and the rows that have a step, in order. The header may be empty."""
    return _parsed(path.read_bytes() if path.is_file() else b"")


def read_columns(path: Path) -> dict[str, np.ndarray]:
    """As numbers, with NaN for a cell that holds none."""
    header, *rows = read_table(path)
    if not header and path.is_file() and path.stat().st_size:
        raise RunError(f"{path} has no steps column.")
    return {name: np.array([number(row[at]) for row in rows]) for at, name in enumerate(header)}


def _parsed(data: bytes) -> Table:
    text = decoded(data).replace("\0", "")  # which a power cut leaves in place of what it lost
    lines: Table = []
    if found := HEADER.search(text):  # a title may stand above it
        with suppress(csv.Error):  # the rows before it stand
            lines += csv.reader(io.StringIO(text[found.start() :]), delimiter=found[1])
    if not (found and lines and STEPS in lines[0]):
        return [[]]
    header, *rows = lines
    if rows and len(rows[-1]) < len(header) and not text.endswith("\n"):
        rows.pop()
    rows = [(row + [""] * len(header))[: len(header)] for row in rows]
    if found[1] != "," or '"' in text[found.end() :]:
        rows = [[c.replace(",", ".") if DECIMAL_COMMA.fullmatch(c) else c for c in r] for r in rows]
    at = header.index(STEPS)
    rows = [row for row in rows if number(row[at]).is_integer()]
    return [header, *sorted(rows, key=lambda row: (float(row[at]), number(row[0])))]


def number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def _cell(value: float | str | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int | str) else f"{value:.9g}"


def as_csv(table: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(table)
    return text.getvalue()
