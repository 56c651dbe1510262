"""Nested Gymnasium spaces: their leaves, and their description as JSON."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from samedevice.errors import EnvError, add_note

Path = tuple[Any, ...]
Leaf = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
Arrays = dict[str, np.ndarray]

MAX_ENTRIES = 2**25
MAX_DEPTH = 64


class ContractError(EnvError):
    """An observation, reward or mask that cannot be used. The caller adds where it came from."""


@dataclass(frozen=True)
class Field:
    """Where one leaf of the space lies in the arrays."""

    path: Path
    space: Leaf
    array: str
    columns: slice
    packer: Any = None
    """For a leaf with no fixed shape, what turns its values into those of `space`."""

    @property
    def name(self) -> str:
        return label("observation", self.path)


class Sentences(spaces.Space):
    """Strings of any length. It stands for a stored space of that kind, such as MiniGrid's."""

    def __init__(self) -> None:
        super().__init__(dtype=str)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


def is_text(space: Any) -> bool:
    return getattr(getattr(space, "dtype", None), "kind", None) == "U"


def is_packed(space: Any) -> bool:
    return isinstance(space, spaces.Sequence | spaces.OneOf) or is_text(space)


def leaves(space: spaces.Space, role: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each innermost space with the keys that lead to it. `role` names it in errors."""
    if len(path) > MAX_DEPTH:
        raise EnvError(f"the {role} space is nested deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in children(space):
            try:
                yield from leaves(child, role, (*path, key))
            except EnvError as error:
                others = ", ".join(str(other) for other, _ in children(space) if other != key)
                if role == "observation" and others and not path:
                    wrapper = f"{{FilterObservation: {{filter_keys: [{others}]}}}}"
                    add_note(error, f'To leave it out: --wrappers "{wrapper}"')
                raise
    elif isinstance(space, Leaf) or (role == "observation" and is_packed(space)):
        yield path, space
    else:
        others = "Sequence, Text, OneOf, " * (role == "observation")
        raise EnvError(
            f"{label(role, path)} has the unsupported space {space!r:.80}. Use Box, Discrete, "
            f"{others}MultiDiscrete or MultiBinary, alone or in a Dict or Tuple; a wrapper can "
            "convert it."
        )


def children(space: spaces.Dict | spaces.Tuple) -> list[tuple[Any, spaces.Space]]:
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    return [(_plain_key(key), child) for key, child in space.items()]


def _plain_key(key: Any) -> str | int:
    """An enum or a NumPy string has to sort as it will after it has been stored."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int | np.integer):
        return int(key)
    raise EnvError(f"the Dict key {key!r} is unsupported. Use strings or whole numbers as keys.")


def label(role: str, path: Path) -> str:
    return role + "".join(f"[{key!r}]" for key in path)


def assemble(space: spaces.Space, values: Mapping[Path, Any], path: Path = ()) -> Any:
    """Nest the leaves' values as `space` nests the leaves. A leaf with no value is left out."""
    if isinstance(space, spaces.Dict):
        return {
            key: assemble(child, values, (*path, key))
            for key, child in space.items()
            if (*path, key) in values or isinstance(child, spaces.Dict | spaces.Tuple)
        }
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(child, values, (*path, key)) for key, child in children(space))
    return values[path]


def take_row(batch: Any, row: int | slice | np.ndarray) -> Any:
    """Index the first axis of every leaf of a nested value."""
    if isinstance(batch, Mapping):
        return {key: take_row(part, row) for key, part in batch.items()}
    return tuple(take_row(part, row) for part in batch) if isinstance(batch, tuple) else batch[row]


def stack_rows(rows: Sequence[Any]) -> Any:
    """The inverse of `take_row`. Raises ValueError, LookupError or TypeError if the rows differ."""
    if isinstance(rows[0], Mapping):
        return {key: stack_rows([row[key] for row in rows]) for key in rows[0]}
    if isinstance(rows[0], tuple):
        return tuple(map(stack_rows, zip(*rows, strict=True)))
    return np.array(rows)


def is_same(one: Any, other: Any) -> bool:
    """Whether two nested values hold the same numbers, as float32."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return all(key in other and is_same(part, other[key]) for key, part in one.items())
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, str):
        return one == other
    return np.array_equal(np.asarray(one, np.float32), np.asarray(other, np.float32))


def replace_leaves(
    space: spaces.Space, replace: Callable[[Path], spaces.Space | None], path: Path = ()
) -> Any:
    """Rebuild `space` with other leaves, leaving out those that `replace` maps to None."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return replace(path)
    pairs = [(key, replace_leaves(child, replace, (*path, key))) for key, child in children(space)]
    kept = [(key, child) for key, child in pairs if child is not None]
    if isinstance(space, spaces.Dict):
        return spaces.Dict(kept)
    return spaces.Tuple(child for _, child in kept)


def choices(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """Return the first value and the number of values of each entry of a discrete leaf."""
    if isinstance(leaf, spaces.MultiBinary):
        size = math.prod(leaf.shape)
        return np.zeros(size, np.int64), np.full(size, 2, np.int64)
    assert not isinstance(leaf, spaces.Box)
    counts = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    return np.ravel(leaf.start).astype(np.int64), np.ravel(counts).astype(np.int64)


def describe(space: spaces.Space) -> dict[str, Any]:
    """Return a space as JSON values. Dict keys keep their order, which flat masks depend on."""
    match space:
        case spaces.Dict():
            keys = [key for key, _ in children(space)]
            return {"type": "Dict", "keys": keys, "spaces": [*map(describe, space.values())]}
        case spaces.Tuple():
            return {"type": "Tuple", "spaces": [*map(describe, space.spaces)]}
        case spaces.OneOf():
            return {"type": "OneOf", "spaces": [*map(describe, space.spaces)]}
        case spaces.Sequence():
            item = describe(space.feature_space)
            return {"type": "Sequence", "spaces": [item], "stack": bool(space.stack)}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"type": "Text", **lengths, "charset": space.characters}
        case _ if is_text(space):
            return {"type": "Sentences"}
        case spaces.Discrete():
            dtype = {} if space.dtype == np.int64 else {"dtype": np.dtype(space.dtype).name}
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start), **dtype}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "shape": list(space.shape)}
        case spaces.MultiDiscrete():
            return {
                "type": "MultiDiscrete",
                "nvec": space.nvec.tolist(),
                "start": space.start.tolist(),
                "dtype": np.dtype(space.dtype).name,
            }
    assert isinstance(space, spaces.Box)
    return {
        "type": "Box",
        "shape": list(space.shape),
        "dtype": np.dtype(space.dtype).name,
        "low": _describe_bound(space.low),
        "high": _describe_bound(space.high),
    }


def rebuild(description: Mapping[str, Any]) -> spaces.Space:
    """The inverse of `describe`."""
    if (count := entries(description)) > MAX_ENTRIES:
        raise EnvError(f"a space has {count:,} entries, and the limit is {MAX_ENTRIES:,}.")
    kind = description["type"]
    if kind == "Dict":
        pairs = zip(description["keys"], map(rebuild, description["spaces"]), strict=True)
        return spaces.Dict(list(pairs))
    if kind == "Tuple":
        return spaces.Tuple(map(rebuild, description["spaces"]))
    if kind == "OneOf":
        return spaces.OneOf(map(rebuild, description["spaces"]))
    if kind == "Sequence":
        return spaces.Sequence(rebuild(description["spaces"][0]), stack=description["stack"])
    if kind == "Text":
        return spaces.Text(**{k: description[k] for k in ("max_length", "min_length", "charset")})
    if kind == "Sentences":
        return Sentences()
    if kind == "Discrete":
        space: Any = spaces.Discrete(description["n"], start=description["start"])
        space.dtype = np.dtype(description.get("dtype", np.int64))  # no argument in Gymnasium 1.2.0
        return space
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(
            description["nvec"], dtype=description["dtype"], start=description["start"]
        )
    shape = tuple(description["shape"])
    if kind == "MultiBinary":
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    dtype = np.dtype(description["dtype"])
    low, high = (np.resize(np.array(description[end], dtype), shape) for end in ("low", "high"))
    return spaces.Box(low, high, shape, dtype.type)


def entries(description: Mapping[str, Any], *, in_bytes: bool = False) -> int:
    """How large a described space's arrays are, without building any."""
    if "spaces" in description:
        return sum(entries(each, in_bytes=in_bytes) for each in description["spaces"])
    dtype = np.dtype(description.get("dtype", np.int64))
    if dtype.kind not in "biuf":
        raise ValueError(f"a space cannot hold {dtype}")
    count = abs(math.prod(map(int, description.get("shape", ()))))
    return count * dtype.itemsize if in_bytes else count


def _describe_bound(bound: np.ndarray) -> list[Any]:
    """One value if all are equal. JSON has no infinity, so that is written as text."""
    values = bound.ravel()
    if (values == values[:1]).all():
        values = values[:1]
    return [value if math.isfinite(value) else str(value) for value in values.tolist()]
