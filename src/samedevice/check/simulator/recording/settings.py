"""A simulation's settings, and how they reach child processes."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from samedevice.check.memory.options import NO_OPTIONS, MemoryOptions
from samedevice.check.simulator.recording.journal import MAX_GPUS

VARIABLE = "SAMEDEVICE_SIMULATION"
_BOOT_FOLDER = str(Path(__file__).with_name("_boot"))


def validate_gpus(gpus: int) -> int:
    if isinstance(gpus, bool) or not isinstance(gpus, int) or not 1 <= gpus <= MAX_GPUS:
        raise ValueError(f"gpus must be a whole number from 1 to {MAX_GPUS}, not {gpus!r}")
    return gpus


@dataclass(frozen=True)
class Settings:
    folder: str
    """Where every process keeps its journal."""
    gpus: int = 1
    keep_going: bool = False
    real: bool = False
    is_program: bool = False
    """Whether the process is the program under check, rather than one of its children."""
    deadline: float | None = None
    """When that program is interrupted, by `time.time()`."""
    memory: MemoryOptions = NO_OPTIONS

    def environment(self) -> dict[str, str]:
        """The variables that put a new Python process under this simulation."""
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        paths = [_BOOT_FOLDER, *(path for path in inherited if path and path != _BOOT_FOLDER)]
        return {VARIABLE: json.dumps(asdict(self)), "PYTHONPATH": os.pathsep.join(paths)}

    @staticmethod
    def inherited() -> Settings | None:
        """The settings of the simulation that started this process, if it is still running."""
        if VARIABLE not in os.environ:
            return None
        fields = json.loads(os.environ[VARIABLE])
        settings = Settings(**fields | {"memory": MemoryOptions(**fields["memory"])})
        return settings if os.path.isdir(settings.folder) else None
