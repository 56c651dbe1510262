"""Editing a stored file as a stranger would."""

import copy
import hashlib
import json

from samedevice.runs import checkpoint


def newest(folder):
    return max((folder / "checkpoints").iterdir())


def rewrite(folder, change):
    """Edit a manifest, checksum and all."""
    path = newest(folder) / "manifest.json"
    whole = json.loads(path.read_text())
    del whole["sha256"]
    change(whole, whole["content"])
    path.write_text(json.dumps(whole | {"sha256": checkpoint._digest(whole)}))


def write_state(folder, state):
    data = json.dumps(state).encode()
    (newest(folder) / "state.json").write_bytes(data)
    record = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    rewrite(folder, lambda _, content: content["files"].update({"state.json": record}))


def fields(value, path=()):
    """The path of every value in a JSON document. Of a long list, its first entries stand in."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 4)):
            yield (*path, key)
            yield from fields(value[key], (*path, key))


def planted(document, path, value):
    document = inner = copy.deepcopy(document)
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = value
    return document
