"""`python run.py NOTEBOOK [arguments]`: the program that `check` starts for a notebook."""

from __future__ import annotations
import __future__

import ast
import builtins
import linecache
import os
import sys
import traceback
from types import CoroutineType, ModuleType
from typing import Any

from samedevice.check.notebook.cells import Cell, cell_file, read_cells
from samedevice.check.notebook.shell import Shell
from samedevice.check.notebook.syntax import to_python
from samedevice.check.simulator.recording.deaths import record_death, without_own_frames


def main() -> None:
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    # As in a kernel: the notebook's folder is the current one, and its names are `__main__`'s.
    os.chdir(os.path.dirname(path))
    sys.path[:] = [os.getcwd(), "", *(p for p in sys.path if p != os.path.dirname(__file__))]
    os.environ.setdefault("MPLBACKEND", "agg")  # `show()` must not wait for a window to close
    # `!python train.py` means the notebook's own Python.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    sys.modules["__main__"] = module = ModuleType("__main__")
    names = vars(module)
    shell = Shell(names, lambda other: _run_notebook(os.path.abspath(other), names))
    # Not a builtin, from which libraries would conclude that a kernel is running.
    names["get_ipython"] = lambda: shell
    vars(builtins).setdefault("display", lambda *values, **_: print(*values, sep="\n"))
    try:
        _run_notebook(path, names)
    except Exception as error:  # Python's own hook would look for the cells' source on disk
        record_death(error)
        traceback.print_exception(without_own_frames(error))
        sys.exit(1)


def _run_notebook(path: str, names: dict[str, Any]) -> None:
    for cell in read_cells(path):
        try:
            _run_cell(path, cell, names)
        except Exception as error:
            if "raises-exception" not in cell.tags:
                raise
            traceback.print_exception(without_own_frames(error))


def _run_cell(path: str, cell: Cell, names: dict[str, Any]) -> None:
    file, source = cell_file(path, cell.number), to_python(cell.source) + "\n"
    # Tracebacks and TorchScript look for source here. Without a time, the entry never expires.
    lines = [line + "\n" for line in source.split("\n")]
    linecache.cache[file] = len(source), None, lines, file
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    if names.get("annotations") is __future__.annotations:  # an earlier cell's import holds
        flags |= __future__.annotations.compiler_flag
    code = compile(source, file, "exec", flags, dont_inherit=True)
    if isinstance(pending := eval(code, names), CoroutineType):
        import asyncio

        if "_event_loop" not in names:  # tasks may outlast their cell
            names["_event_loop"] = asyncio.new_event_loop()
        names["_event_loop"].run_until_complete(pending)


if __name__ == "__main__":
    main()
