"""Starting another program: it must be simulated too, and the files that it names guarded."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from samedevice.check.files import hooks
from samedevice.check.files.commands import guard_command
from samedevice.check.files.guard import Guard
from samedevice.check.files.log import thread
from samedevice.check.patching import Patches
from samedevice.check.simulator.state import machine


def _start(start: Callable[..., None], process: Any, *args: Any, **kwargs: Any) -> None:
    """Programs often give a child an environment, or a `PYTHONPATH`, of their own making."""
    given: Mapping[Any, Any] = os.environ if kwargs.get("env") is None else kwargs["env"]
    if not thread.is_busy and all(isinstance(name, str) for name in given):
        needed = machine.settings.environment(given)
        if any(given.get(name) != value for name, value in needed.items()):
            kwargs["env"] = {**given, **needed}
    start(process, *args, **kwargs)


def guard_programs(patches: Patches, guard: Guard) -> None:
    def before(words: Any, folder: Any = None) -> None:
        guard_command(guard, _words(words), os.path.abspath(os.fsdecode(folder or os.curdir)))

    handlers: dict[str, Callable[..., None]] = {
        "subprocess.Popen": lambda program, words, folder, variables: before(words, folder),
        "os.system": lambda line: before(["sh", "-c", line]),
        "os.exec": lambda program, words, variables: before(words),
    }
    hooks.listen(patches, handlers)


def _words(command: Sequence[Any] | str) -> list[str]:
    if isinstance(command, str):  # on Windows, a whole command line
        first = re.match(r'"([^"]*)"|\S*', command)
        return [first[1] or first[0], "/c", command[first.end() :]] if first else []
    return [os.fsdecode(word) for word in command]


def install(patches: Patches) -> None:
    patches.wrap_when_imported("subprocess", "Popen.__init__", _start)
