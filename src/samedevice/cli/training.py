"""What the commands that begin training share."""

import re
from itertools import count
from pathlib import Path
from typing import Any

from samedevice.cli.flags import Parser
from samedevice.config import BY_ALGORITHM
from samedevice.errors import OptionError, did_you_mean

DEFAULT_STEPS = 100_000


class TrainingParser(Parser):
    def __init__(self, command: str, description: str, example: str, usage: str) -> None:
        super().__init__(command, description, example, usage)
        add = self.add_argument
        add("algorithm", metavar="ALGO", help=f"One of {', '.join(BY_ALGORITHM)}.")
        add("env", metavar="ENV", help="A Gymnasium id, file.py:Name or module:Name.")
        add("--config", metavar="FILE", help="Options in YAML or TOML. Flags win.")
        self.add_simulate()

    def read_for_algorithm(self, argv: list[str]) -> tuple[str, dict[str, Any]]:
        """The algorithm decides which other flags there are."""
        algorithm = next((word.lower() for word in argv if word.lower() in BY_ALGORITHM), None)
        if algorithm is not None:
            self.add_options(BY_ALGORITHM[algorithm].model_fields)
        elif argv and not argv[0].startswith("-"):
            raise OptionError(
                f"unknown algorithm {argv[0]!r}.{did_you_mean(argv[0], BY_ALGORITHM)} Write "
                f"`{self.prog} ALGO ENV`, where ALGO is one of {', '.join(BY_ALGORITHM)}."
            )
        flags = self.read(argv)
        if algorithm is None or flags.pop("algorithm").lower() != algorithm:
            self.error("the algorithm comes first, and then the environment")
        return algorithm, flags


def new_folder(prefix: str, env: str) -> str:
    name = re.sub(r"[^\w.-]", "-", env.rpartition(":")[2])
    folders = (Path("runs", f"{prefix}-{name}-{number}") for number in count(1))
    return str(next(folder for folder in folders if not folder.exists()))
