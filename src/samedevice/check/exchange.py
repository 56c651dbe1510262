"""A file through which one process tells others its latest state."""

from __future__ import annotations

import json
from contextlib import suppress
from pathlib import Path


def publish(path: Path, content: object) -> None:
    """As JSON, which a reader finds whole or not at all."""
    # The simulation may have ended, and on Windows a reader may have the file open.
    with suppress(OSError):
        (draft := path.with_name(path.name + ".draft")).write_text(json.dumps(content), "utf-8")
        draft.replace(path)
