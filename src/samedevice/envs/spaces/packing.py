"""Values of the spaces that have no fixed shape, as arrays: Sequence, Text and OneOf."""

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from samedevice.envs.spaces.nested import (
    ContractError,
    Path,
    children,
    choices,
    is_packed,
    is_text,
    label,
    leaves,
    stack_rows,
)
from samedevice.errors import EnvError

WORD = re.compile(r"\w+|[^\w\s]")
# A token is two rows of a table, so that two words seldom share both. Row 0 is for padding.
VOCABULARY = 512
USUAL_TEXT = 256
# Of one item, with its categories one-hot, and of a whole Sequence.
MOST_COLUMNS, MOST_NUMBERS = 2**16, 2**20


class TooLong(ContractError):
    def __init__(self, name: str, array: str, count: int, limit: int) -> None:
        super().__init__(
            f"{name} has {count:,} items, and there is room for {limit:,}. Start the run with a "
            "larger max_items."
        )
        self.array, self.count = array, count


def _least_width(leaf: spaces.Space) -> int:
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return sum(choices(leaf)[1].tolist())
    return math.prod(leaf.shape or ())


def _require_room(name: str, count: int, limit: int) -> None:
    if count > limit:
        raise EnvError(f"{name} would take {count:,} numbers, and the limit is {limit:,}.")


class Rows:
    """Turns n values of a space into [n, width] floats, with categories one-hot."""

    def __init__(self, space: spaces.Space, path: Path) -> None:
        self._name, self._parts = label("observation", path), list[tuple[Path, Any, slice]]()
        is_real: list[bool] = []
        for keys, leaf in sorted(leaves(space, "observation"), key=lambda item: repr(item[0])):
            part, start = leaf, len(is_real)
            _require_room(self._name, start + _least_width(leaf), MOST_COLUMNS)
            if isinstance(leaf, spaces.OneOf):
                part = [Rows(each, (*path, *keys)) for each in leaf.spaces]
                is_real += [False] * len(part) + [x for each in part for x in each.is_real]
            elif is_packed(leaf):
                raise EnvError(
                    f"{self._name} has a {type(leaf).__name__} inside a Sequence or a OneOf, which "
                    "is unsupported. Give it a key of its own."
                )
            elif isinstance(leaf, spaces.Box | spaces.MultiBinary):
                is_real += [isinstance(leaf, spaces.Box)] * math.prod(leaf.shape)
            else:
                part = choices(leaf)
                is_real += [False] * int(part[1].sum())
            self._parts.append((keys, part, slice(start, len(is_real))))
        self.is_real, self.width = is_real, len(is_real)

    def __call__(self, items: Any, *, is_stacked: bool = False) -> np.ndarray:
        if is_stacked:
            columns = [reduce(getitem, keys, items) for keys, _, _ in self._parts]
        else:
            columns = [[reduce(getitem, keys, x) for x in items] for keys, _, _ in self._parts]
        rows = np.zeros((len(columns[0]), self.width), np.float32)
        for (_, part, at), values in zip(self._parts, columns, strict=True) if len(rows) else ():
            if isinstance(part, list):
                self._write_alternatives(part, values, rows[:, at])
            elif isinstance(part, tuple):
                self._write_categories(part[0], part[1], np.asarray(values), rows[:, at])
            else:
                rows[:, at] = np.reshape(values, rows[:, at].shape)
        return rows

    @staticmethod
    def _write_categories(firsts: Any, counts: Any, values: np.ndarray, out: np.ndarray) -> None:
        indices = values.reshape(len(out), len(counts)) - firsts
        if ((indices < 0) | (indices >= counts) | (indices % 1 != 0)).any():
            raise ValueError("a category is out of range")
        np.put_along_axis(out, indices.astype(np.intp) + counts.cumsum() - counts, 1, 1)

    @staticmethod
    def _write_alternatives(each: list["Rows"], values: Sequence[Any], out: np.ndarray) -> None:
        """Which one it is, and then each alternative's columns, of which the others' are 0."""
        for row, (index, value) in zip(out, values, strict=True):
            start = len(each) + sum(other.width for other in each[: range(len(each)).index(index)])
            row[index], row[start : start + each[index].width] = 1, each[index]([value])[0]


class Packer:
    """`box` is the space of what it returns, which for a Sequence or a Text may have fewer rows."""

    box: spaces.Box
    kind: str
    """Tells whether two spaces are read alike."""

    def __call__(self, value: Any) -> np.ndarray:
        raise NotImplementedError


class OneOfPacker(Packer):
    def __init__(self, space: spaces.OneOf, path: Path) -> None:
        self._rows = Rows(space, path)
        self.box = spaces.Box(-np.inf, np.inf, (self._rows.width,))
        self.kind = f"a OneOf of {self._rows.width} numbers"

    def __call__(self, value: Any) -> np.ndarray:
        return self._rows([value])[0]


class SequencePacker(Packer):
    """A row for each item. Its first column is 1, which tells it from padding."""

    def __init__(self, space: spaces.Sequence, path: Path, max_items: int) -> None:
        self._rows, self._is_stacked = Rows(space.feature_space, path), space.stack
        _require_room(label("observation", path), max_items * self._rows.width, MOST_NUMBERS)
        self.is_real = np.array([False, *self._rows.is_real])
        self.box = spaces.Box(-np.inf, np.inf, (max_items, len(self.is_real)))
        self.kind = f"a Sequence of items of {self._rows.width} numbers"

    def __call__(self, value: Any) -> np.ndarray:
        rows = self._rows(value, is_stacked=self._is_stacked)
        return np.concatenate([np.ones((len(rows), 1), np.float32), rows], 1)


class TextPacker(Packer):
    """A row for each word or, if the space allows no blank, for each character."""

    def __init__(self, space: spaces.Space, max_items: int) -> None:
        self._in_words = any(map(str.isspace, getattr(space, "character_set", " ")))
        longest = min(getattr(space, "max_length", max_items), max(max_items, USUAL_TEXT))
        self.box = spaces.Box(0, VOCABULARY - 1, (longest, 2), np.int64)
        self.kind = f"a text of {'words' if self._in_words else 'characters'}"

    def __call__(self, value: Any) -> np.ndarray:
        if not isinstance(value, str):
            raise TypeError("expected a string")
        return _tokens(value, self._in_words)


@lru_cache(maxsize=4096)
def _tokens(text: str, in_words: bool) -> np.ndarray:
    each = WORD.findall(text) if in_words else text
    hashes = np.array([zlib.crc32(t.encode(errors="surrogatepass")) for t in each], np.int64)
    return np.stack([hashes, hashes // (VOCABULARY - 1)], 1) % (VOCABULARY - 1) + 1


def packer_for(space: spaces.Space, path: Path, max_items: int) -> Packer:
    if is_text(space):
        return TextPacker(space, max_items)
    if isinstance(space, spaces.Sequence):
        return SequencePacker(space, path, max_items)
    assert isinstance(space, spaces.OneOf)
    return OneOfPacker(space, path)


def indexable(batch: Any, space: spaces.Space) -> Any:
    """A vector environment batches these spaces as tuples, which would be taken for nesting."""
    if is_packed(space):
        return np.fromiter(batch, object) if isinstance(batch, tuple | list) else batch
    if isinstance(space, spaces.Dict) and isinstance(batch, Mapping):
        return {**batch, **{k: indexable(batch[k], s) for k, s in children(space) if k in batch}}
    if isinstance(space, spaces.Tuple) and isinstance(batch, tuple):
        return tuple(map(indexable, batch, space.spaces))
    return batch


def stacked(rows: Sequence[Any], space: spaces.Space) -> Any:
    """As `stack_rows`, and `indexable`."""
    if is_packed(space):
        return np.fromiter(rows, object)
    if isinstance(space, spaces.Dict):
        inner = dict(children(space))
        return {key: stacked([row[key] for row in rows], inner.get(key)) for key in rows[0]}  # type: ignore[arg-type]
    if isinstance(space, spaces.Tuple):
        return tuple(map(stacked, zip(*rows, strict=True), space.spaces))
    return stack_rows(rows)
