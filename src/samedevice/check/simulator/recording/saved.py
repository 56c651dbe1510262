"""Noting what the program saves from a simulated GPU, which PyTorch tags for a real one."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from samedevice.check.findings.frames import call_sites, callers, locate
from samedevice.check.simulator.state import machine

_SAVES = {("torch.serialization", "save"): "f", ("safetensors.torch", "save_file"): "filename"}


def note_saved_tensor(location_tag: Callable[[Any], str], storage: Any) -> str:
    tag = location_tag(storage)
    if tag.startswith("cuda"):
        file = destination()
        path = os.path.abspath(file) if isinstance(file, str | os.PathLike) else ""
        machine.journal.add_saved(path, str(locate(call_sites()[0]) or "a library"))
    return tag


def destination() -> object:
    """The path that the save now running was given, or that of its open file."""
    for frame in callers(sys._getframe()):
        if argument := _SAVES.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
            file = frame.f_locals.get(argument)
            return file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return None
