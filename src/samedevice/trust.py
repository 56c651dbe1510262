"""Checks on what is read from a run, a search or demonstrations, which may be a stranger's.

Code, paths and secrets that a stored value names need the user's trust. No link is followed out of
the folder. Sizes are checked before they cost anything.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from samedevice.errors import RunError
from samedevice.storage.secrets import has_reference

MAX_JSON_BYTES = 64 * 2**20
# Parsed, each costs far more than its few bytes of text.
MAX_JSON_VALUES, MAX_JSON_CONTAINERS = 4_000_000, 1_500_000
MAX_JSON_DEPTH = 150

# A path, a file's name or module:Name. MuJoCo's `xml_file` is such an argument.
PATH_OR_CODE = re.compile(r"[/\\]|^~|^\.\.?$|\.[A-Za-z]\w*$|[A-Za-z_]\w{0,99}:[A-Za-z_]")
NEEDS_TRUST: dict[str, Callable[[Any], object]] = {
    "env": lambda source: ":" in source,
    # `env_args` are a Unity build's command line.
    "env_kwargs": lambda kwargs: (
        has_reference(kwargs)
        or any(PATH_OR_CODE.search(text) or text == "env_args" for text in _strings(kwargs))
    ),
    "behaviors": lambda behaviors: {"demos", "replay_from"} & {*_strings(behaviors)},
    "wrappers": bool,
    "encoder": bool,
    "schedule": bool,  # a function's name
    "demos": bool,
    "replay_from": bool,
    "init_from": bool,
}


class DamagedError(RunError):
    """A stored file that is not as it was written."""


def needs_trust(option: str, value: Any) -> bool:
    return value is not None and option in NEEDS_TRUST and bool(NEEDS_TRUST[option](value))


def trusted(option: str, value: Any, trust_code: bool, given_as: str | None = None) -> Any:
    """Return a stored value of `option`, if it may be used. `given_as` is the option to advise."""
    if needs_trust(option, value) and not trust_code:
        raise RunError(
            f"the run names code or files to open: {given_as or option} is {value!r:.200}. If you "
            f"trust it, pass --trust-code (trust_code=True), or give {again(given_as or option)}."
        )
    return value


def again(option: str) -> str:
    return f"it again with --{option.replace('_', '-')} ({option}= in Python)"


def _strings(value: Any) -> Iterable[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return (text for part in value for text in _strings(part))
    return [value] if isinstance(value, str) else []


def inside(root: Path, path: Path) -> Path:
    """Return `path`, unless it leads out of `root`, or is a device or a pipe."""
    try:
        leaves = not path.resolve().is_relative_to(root.resolve())
    except RuntimeError:  # links in a circle
        leaves = True
    if leaves:
        raise DamagedError(f"{path} is a link that leads out of the run")
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise DamagedError(f"{path} is no ordinary file")
    return path


def require_inside(root: Path, names: Iterable[str]) -> None:
    """Check these entries of `root`, and all that is under them, before any is opened."""
    for name in names:
        for path in inside(root, root / name).rglob("*"):
            if path.is_symlink() or not (path.is_file() or path.is_dir()):
                inside(root, path)


def read_json(root: Path, path: Path, object_hook: Callable[[Any], Any] | None = None) -> Any:
    if not inside(root, path).is_file():
        raise DamagedError(f"{path.name} is missing")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise DamagedError(f"{path.name} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
    return parse_json(path.read_bytes(), path.name, object_hook)


def parse_json(data: bytes, name: str, object_hook: Callable[[Any], Any] | None = None) -> Any:
    containers = data.count(b"[") + data.count(b"{")
    if data.count(b",") > MAX_JSON_VALUES or containers > MAX_JSON_CONTAINERS:
        raise DamagedError(f"{name} holds more values than the limit")
    try:
        value = json.loads(data, object_hook=object_hook)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{name} cannot be read: {error!s:.200}") from None
    if containers > MAX_JSON_DEPTH and depth(value) > MAX_JSON_DEPTH:
        raise DamagedError(f"{name} is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    return value


def depth(value: Any) -> int:
    """How many levels of lists and dicts there are."""
    levels, level = 0, [value]
    while level := [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]:
        levels, level = levels + 1, [item for container in level for item in container]
    return levels
