"""Checking a Minari dataset's files, which Minari and HDF5 would take on trust."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samedevice.envs.spaces.nested import MAX_ENTRIES, entries
from samedevice.nn.spec import PolicySpec
from samedevice.placement import HOST, require_room
from samedevice.trust import DamagedError, parse_json, read_json, require_inside

METADATA = "metadata.json"
# Spaces up to this size are built, so that an error can say how they differ from the run's.
FREE_ENTRIES = 2**20
# Deflate's limit. HDF5 would fill an array that was never written, of any size.
MAX_COMPRESSION = 1032


def check_dataset(data: Path, spec: PolicySpec | None) -> None:
    """`data` is the folder with the metadata."""
    root = data.parent if data.name == "data" else data
    require_inside(root, [str(data.relative_to(root))])
    metadata = read_json(root, data / METADATA)
    for name in ("observation_space", "action_space"):
        # Without the spaces, Minari would import and make whatever environment the dataset names.
        if not isinstance(metadata.get(name), str):
            raise DamagedError(f"{METADATA} does not state the spaces")
        size = _entries(parse_json(metadata[name].encode(), METADATA))
        if size > (FREE_ENTRIES + entries(getattr(spec, name)) if spec else MAX_ENTRIES):
            raise DamagedError(f"its {name} has {size:,} entries, far more than the task's")
    stored = sum(file.stat().st_size for file in data.rglob("*") if file.is_file())
    if not 0 <= metadata["total_episodes"] <= stored:
        raise DamagedError(f"{METADATA} claims more episodes than the files could hold")
    if (size := sum(map(_hdf5_bytes, data.glob("*.hdf5")))) > MAX_COMPRESSION * stored:
        raise DamagedError(f"its arrays claim {size:,} bytes, and its files have {stored:,}")
    require_room("reading the demonstrations", 2 * size, HOST, "demos")


def _entries(space: Any) -> int:
    if inner := space.get("subspaces"):
        return sum(map(_entries, inner.values() if isinstance(inner, dict) else inner))
    shape = space.get("n") if space["type"] == "MultiBinary" else space.get("shape", [])
    shape = shape if isinstance(shape, list) else [shape]
    return entries({"shape": shape, "dtype": space.get("dtype", "int8")})


def _hdf5_bytes(path: Path) -> int:
    import h5py

    def arrays(group: Any, seen: set[Any]) -> Iterator[int]:
        if group.id in seen:
            raise DamagedError(f"{path.name} holds {group.name!r:.80} more than once")
        seen.add(group.id)
        for name in group:
            # A soft link could lead on through an external one. Minari writes neither.
            is_own = isinstance(group.get(name, getlink=True), h5py.HardLink)
            if is_own and isinstance(item := group[name], h5py.Group):
                yield from arrays(item, seen)
            elif is_own and not (item.external or item.is_virtual):
                yield math.prod(item.shape or ()) * item.dtype.itemsize
            else:
                raise DamagedError(f"{name!r:.80} in {path.name} is a link that may lead out of it")

    with h5py.File(path, "r") as file:
        return sum(arrays(file, set()))
