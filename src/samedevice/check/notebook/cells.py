"""Reading the code cells of a notebook file."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samedevice.errors import SamedeviceError

_CELL_FILE = re.compile(r"(.+):cell (\d+)", re.DOTALL)


class NotebookError(SamedeviceError):
    """A file that is not a notebook of Python code."""


@dataclass(frozen=True)
class Cell:
    number: int
    """From 1, counting cells of every type."""
    source: str
    tags: tuple[str, ...] = ()


def cell_file(path: str, number: int) -> str:
    """The file name that a cell's code is compiled under."""
    return f"{path}:cell {number}"


def split_cell_file(file: str) -> tuple[str, int | None]:
    match = _CELL_FILE.fullmatch(file)
    return (match[1], int(match[2])) if match else (file, None)


def read_cells(path: str) -> list[Cell]:
    """The cells that have code to run."""
    try:
        notebook = json.loads(Path(path).read_bytes())
        language, cells = _language(notebook), _code_cells(notebook)
    except OSError as error:
        raise NotebookError(f"can't open {path!r}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise NotebookError(f"{path!r} is not a notebook: it is not JSON ({error})") from None
    except (AttributeError, KeyError, TypeError):
        raise NotebookError(f"{path!r} is not a notebook: it has no proper list of cells") from None
    if "python" not in language.lower():
        raise NotebookError(f"{path!r} is a notebook in {language!r}; only Python can be checked")
    return [cell for cell in cells if cell.source.strip() and "skip-execution" not in cell.tags]


def _language(notebook: Any) -> str:
    metadata = notebook.get("metadata") or {}
    kernel, info = metadata.get("kernelspec") or {}, metadata.get("language_info") or {}
    return str(kernel.get("language") or info.get("name") or "python")


def _code_cells(notebook: Any) -> list[Cell]:
    if "worksheets" in notebook:  # nbformat 3
        cells, key = [cell for sheet in notebook["worksheets"] for cell in sheet["cells"]], "input"
    else:
        cells, key = notebook["cells"], "source"
    return [
        Cell(
            number,
            re.sub(r"\r\n?", "\n", "".join(cell[key])),  # one string, or a list of lines
            tuple((cell.get("metadata") or {}).get("tags") or ()),
        )
        for number, cell in enumerate(cells, 1)
        if cell["cell_type"] == "code"
    ]
