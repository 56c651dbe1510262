"""Findings and the report of a run, as plain data that can cross processes as JSON."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import asdict, astuple, dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samedevice.check.memory.usage import MemoryUse

from samedevice.check.notebook.cells import cell_file, split_cell_file

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str = ""
    cell: int | None = None
    """In a notebook, the cell that `line` counts from."""

    def __post_init__(self) -> None:
        if self.cell is None:  # the code of a cell has its number in its file name
            vars(self)["file"], vars(self)["cell"] = split_cell_file(self.file)

    @property
    def short_file(self) -> str:
        """The path from the working directory, or from `site-packages` for a library."""
        _, in_library, rest = self.file.rpartition("site-packages" + os.sep)
        return rest if in_library else self.file.removeprefix(os.getcwd() + os.sep)

    def __str__(self) -> str:
        file = self.short_file if self.cell is None else cell_file(self.short_file, self.cell)
        return f"{file}:{self.line}"

    @staticmethod
    def from_json(data: dict[str, Any] | None) -> Location | None:
        return None if data is None else Location(**data)


@dataclass(frozen=True)
class TensorFacts:
    """One tensor that took part in a fault."""

    device: str
    shape: tuple[int, ...]
    dtype: str
    name: str | None = None
    origin: Location | None = None
    """The user's line where the tensor began, before any operators and views."""
    made_by: str | None = None
    """The call that made it there, such as `zeros` or `from_numpy`."""
    made_in: Location | None = None
    """The library line that made that call, if the user's line did not make it itself."""

    @staticmethod
    def from_json(data: dict[str, Any]) -> TensorFacts:
        nested: dict[str, Any] = {
            "shape": tuple(data["shape"]),
            "origin": Location.from_json(data["origin"]),
            "made_in": Location.from_json(data["made_in"]),
        }
        return TensorFacts(**data | nested)


@dataclass(frozen=True)
class Finding:
    """One fault: where it showed, which tensors took part, why, and what to change."""

    kind: str
    message: str
    help: str = ""
    cause: str = ""
    count: int = 1
    at: Location | None = None
    tensors: tuple[TensorFacts, ...] = ()
    """The likeliest stray tensor comes first."""
    exception: str | None = None
    stack: tuple[Location, ...] = ()
    """Outermost call first."""
    also_at: tuple[Location, ...] = ()
    """Other lines that failed because of the same tensor."""

    @property
    def identity(self) -> str:
        """Equal for repeats of one fault, in any process."""
        if self.tensors:
            return repr((self.kind, self.at, self.tensors[0].origin))
        return repr((self.kind, self.at, self.exception))

    def __str__(self) -> str:
        from samedevice.check.output import render_finding

        return render_finding(self)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(data: dict[str, Any]) -> Finding:
        nested: dict[str, Any] = {
            "at": Location.from_json(data["at"]),
            "tensors": tuple(map(TensorFacts.from_json, data["tensors"])),
            "stack": tuple(Location(**frame) for frame in data["stack"]),
            "also_at": tuple(Location(**place) for place in data.get("also_at", ())),
        }
        return Finding(**data | nested)


@dataclass(frozen=True)
class Transfers:
    """Copies between host and GPU, and the times the host had to wait for the GPU."""

    to_device: int = 0
    to_host: int = 0
    syncs: int = 0

    def __add__(self, other: Transfers) -> Transfers:
        return Transfers(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def total(self) -> int:
        return self.to_device + self.to_host + self.syncs


@dataclass(frozen=True)
class FileChanges:
    """Paths, in which a folder stands for all that is in it."""

    restored: list[str] = field(default_factory=list)
    """The program changed, moved or deleted these, and they were put back."""
    removed: list[str] = field(default_factory=list)
    """It made these, and they did not stay."""
    displaced: dict[str, str] = field(default_factory=dict)
    """Where each original is that could not be put back."""
    unprotected: list[str] = field(default_factory=list)
    """Something changed or deleted these out of the guard's sight."""
    left: list[str] = field(default_factory=list)
    """Something made these out of its sight, in a run of which nothing was to stay."""
    all_compared: bool = True
    """False if native programs ran, and there were too many files to look at all of them."""


class Ending(str, Enum):
    STEPS = "steps"
    SETTLED = "settled"
    TIME = "time"
    HANG = "hang"
    FAILURE = "failure"


@dataclass(frozen=True)
class Lines:
    first: Location
    last: int

    def __str__(self) -> str:
        return f"{self.first}-{self.last}" if self.last > self.first.line else str(self.first)


@dataclass(frozen=True)
class Stop:
    """Why and where the checker ended a program."""

    reason: Ending
    at: Location | None = None
    not_reached: list[Lines] = field(default_factory=list)


@dataclass(frozen=True)
class Work:
    """Of the process that did most of each."""

    steps: int = 0
    backward_passes: int = 0
    optimizers: int = 0


@dataclass(frozen=True)
class Report:
    findings: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    operators: Counter[str] = field(default_factory=Counter)
    """How many PyTorch calls ran on each device."""
    transfers_by_line: dict[Location, Transfers] = field(default_factory=dict)
    ignored: list[Finding] = field(default_factory=list)
    """Findings and warnings on lines with a `# samedevice: ignore` comment."""
    saved_for_cuda: list[str] = field(default_factory=list)
    """Files that were saved with tensors on a simulated GPU; for a stream, the line that saved."""
    memory: dict[str, MemoryUse] = field(default_factory=dict)
    """For each simulated GPU that was used."""
    work: Work = Work()
    stop: Stop | None = None
    files: FileChanges = field(default_factory=FileChanges)

    @property
    def transfers(self) -> Transfers:
        return sum(self.transfers_by_line.values(), Transfers())

    @property
    def gpu_operators(self) -> int:
        return sum(count for device, count in self.operators.items() if device != "cpu")

    def busiest_lines(self) -> list[tuple[Location, Transfers]]:
        return sorted(self.transfers_by_line.items(), key=lambda row: -row[1].total)

    def to_json(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "findings": [finding.to_json() for finding in self.findings],
            "warnings": [warning.to_json() for warning in self.warnings],
            "ignored": [finding.to_json() for finding in self.ignored],
            "saved_for_cuda": self.saved_for_cuda,
            "files": asdict(self.files),
            "steps": self.work.steps,
            "stop": self.stop and asdict(self.stop),
            "operators": dict(self.operators),
            "memory": {device: use.to_json() for device, use in self.memory.items()},
            "transfers": asdict(self.transfers),
            "transfers_by_line": [
                {"at": asdict(line), **asdict(counts)} for line, counts in self.busiest_lines()
            ],
        }
