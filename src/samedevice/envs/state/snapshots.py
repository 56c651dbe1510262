"""Saving what has changed in an environment since it was made, and putting it into a new one.

Each object that the environment held at first is named by its path, as in "Maze.levels[2]". A new
environment has the same paths. So a snapshot needs only the attributes and contents that differ:
constants, data sets and keys stay out of it, and loading writes into the objects that are there.
"""

import json
import re
import sys
import zlib
from abc import ABC
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from io import IOBase
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple

import numpy as np
from gymnasium import Space

from samedevice.config.references import is_users_module
from samedevice.envs.state.values import (
    BYTES_AS_ONE_VALUE,
    MAPPINGS,
    OPAQUE,
    SCALARS,
    SEQUENCES,
    Decoder,
    Encoder,
    Undecodable,
    as_array,
    attributes,
    generator_state,
    is_whole,
    set_attribute,
    set_generator_state,
)
from samedevice.errors import EnvError

Entries = dict[str, Any]
"""Encoded values: of an attribute by its path, and after a suffix, of contents and of hooks."""
CONTENT, HOOK, ABSENT = "[:]", ".state_dict()", ["absent"]

MAX_VALUES = 20_000
# An array is a constant, unchecked, if it is larger.
MAX_CHECKED_BYTES = 256 * 2**20
# These describe how it was made.
NOT_STATE = re.compile(r"(_cached_)?spec|metadata|_saved_kwargs|_(ezpickle|samedevice).*")
# A handle or a time that one process has stored means nothing to another.
HANDLE = re.compile(r"(\b|_)(pid|port|fd|handle|client|socket|process|session)(\b|_)", re.I)
ID = re.compile(r"(\b|_)u?ids?\b|[a-z](Ids?|Uids?)\b")
CLOCK = re.compile(r"time|clock|wall|duration|seconds|fps|(\b|_)(t0|tic|t_start)\b", re.I)


class Snapshot(NamedTuple):
    entries: Entries
    objects: dict[str, Any]
    """What has come since the environment was made, by the names that the entries give it."""
    size: int
    """How many values were looked at."""


def has_hook(layer: Any) -> bool:
    """Those of an `nn.Module` have only its weights."""
    methods = [getattr(type(layer), name, None) for name in ("state_dict", "load_state_dict")]
    return all(each and not str(each.__module__).startswith("torch.") for each in methods)


class Snapshots:
    """Of an environment's wrappers and itself, which have just been made.

    A layer that has `state_dict` and `load_state_dict` answers for itself. The others are read
    only if `unaided`.
    """

    def __init__(
        self,
        layers: Sequence[Any],
        *,
        unaided: bool,
        room: int = MAX_VALUES,
        apart: Sequence[Any] = (),
    ) -> None:
        """Objects that are `apart` are saved in another way, and not read."""
        self._room, self._is_plain = room, plain_classes(layers)
        self._hooked: dict[str, Any] = {}
        self._objects: dict[str, Any] = {}
        self._names: dict[int | str, str] = {}
        self._holders: list[str] = []
        self._contents: list[str] = []
        self._unread: list[str] = []
        self._modules = {kind.__module__ for layer in layers for kind in type(layer).__mro__}
        for number, each in enumerate(apart):
            self._objects[f"apart {number}"], self._names[id(each)] = each, f"apart {number}"
        for layer in reversed(layers):  # so that a wrapper more or less renames nothing inside it
            name = type(layer).__name__
            while name in self._objects:
                name += "'"
            self._objects[name], self._names[id(layer)] = layer, name
            if has_hook(layer):
                self._hooked[name + HOOK] = layer
            elif unaided and not any(layer is each for each in apart):
                self._holders.append(name)
        self._explore()
        self._first, _, self.size = self._read(whole=True)

    @property
    def hooks(self) -> list[str]:
        return [*self._hooked]

    def _explore(self) -> None:
        """Name what the layers hold, nearest first, and read as much of it as there is room for."""
        room, waiting = self._room, deque(self._holders)
        while waiting:
            for path, value in _parts(name := waiting.popleft(), self._objects[name]):
                key, kind, array = value if type(value) is str else id(value), type(value), None
                if kind in SCALARS or isinstance(value, np.generic) or key in self._names:
                    continue
                if isinstance(self._objects[name], Space) and generator_state(value):
                    continue  # never written into, since other environments may share the space
                self._objects[path], self._names[key] = value, path
                is_container = kind in (*SEQUENCES.values(), *MAPPINGS.values())
                if is_container or (array := as_array(value)) is not None:
                    size = len(value) if array is None else array.nbytes // BYTES_AS_ONE_VALUE
                    if size > room // 2:
                        self._unread.append(path)
                        continue
                    room -= size
                    waiting.append(path)
                    if kind not in (tuple, frozenset):
                        self._contents.append(path)
                elif generator_state(value) is not None:
                    self._contents.append(path)
                elif (self._is_plain(kind) or isinstance(value, Space)) and room > 0:
                    room -= len(attributes(value))
                    waiting.append(path)
                    self._holders.append(path)

    def _read(self, *, whole: bool) -> Snapshot:
        encode, entries = Encoder(self._names, self._is_plain, 2 * self._room), Entries()
        for name in self._holders:
            for path, value in _parts(name, self._objects[name]):
                entries[path] = encode(path, value)
        for name in self._contents:
            entries[name + CONTENT] = encode(name + CONTENT, self._objects[name], content=True)
        for name in self._unread if whole else ():
            entries[name + CONTENT] = [OPAQUE, _checksum(self._objects[name])]
        return Snapshot(entries, encode.objects, encode.size)

    def take(self, *, whole: bool = False) -> Snapshot:
        """If `whole`, it also notices a change in what is too large to store."""
        (entries, objects, size), first = self._read(whole=whole), self._first
        changed = {k: v for k, v in entries.items() if k not in first or v != first[k]}
        changed |= {k: ABSENT for k in first if k not in entries and not k.endswith(CONTENT)}
        for name, layer in self._hooked.items():
            own = Encoder({}, any_text=True)
            changed[name] = own(name, layer.state_dict())
            size += own.size
            if not is_whole(changed[name]):
                raise EnvError(
                    f"{name} has to return numbers, text, arrays, tensors on the CPU and random "
                    "generators, or lists, tuples, sets and dicts of those."
                )
        return Snapshot(changed, objects, size)

    def load(
        self, entries: Entries, names: Sequence[str] | None = None, *, only_hooks: bool = False
    ) -> None:
        """Make the environment as `entries` describe it, or just the parts of these `names`.

        A part is left as it is if it was not stored whole, or is a handle.
        """
        live = self.take()
        objects = self._objects | live.objects
        decode = Decoder(objects, self._classes(objects))
        for name in [*entries, *sorted(live.entries.keys() - entries)] if names is None else names:
            value = entries.get(name, self._first.get(name, ABSENT))
            with suppress(Undecodable):
                if name in self._hooked:
                    if name in entries:
                        own = Decoder({}, {}, any_text=True)
                        self._hooked[name].load_state_dict(own(name, value))
                elif only_hooks or HANDLE.search(name.partition(".")[2]) or not is_whole(value):
                    continue
                elif name.endswith(CONTENT) and name.removesuffix(CONTENT) in self._contents:
                    _fill(self._objects[name.removesuffix(CONTENT)], decode(name, value))
                elif name in entries or is_whole(live.entries.get(name)):
                    self._assign(name, value, decode)

    def _assign(self, path: str, value: Any, decode: Decoder) -> None:
        name, _, attribute = path.rpartition(".")
        if name not in self._holders or not attribute.isidentifier():
            raise Undecodable
        if value != ABSENT:
            set_attribute(self._objects[name], attribute, decode(path, value))
        elif attribute in attributes(self._objects[name]):
            object.__delattr__(self._objects[name], attribute)

    def _classes(self, objects: dict[str, Any]) -> dict[str, type]:
        """Those of which the environment has an instance, or which stand beside its own."""
        modules = (vars(sys.modules[name]) for name in self._modules if name in sys.modules)
        kinds = [each for names in modules for each in names.values() if isinstance(each, type)]
        kinds += map(type, objects.values())
        return {
            kind.__qualname__: kind
            for kind in kinds
            if self._is_plain(kind) or hasattr(kind, "_make") or hasattr(kind, "__members__")
        }

    def differences(self, one: Entries, other: Entries) -> list[str]:
        def text(entries: Entries, name: str) -> str:  # in which NaN equals itself
            return json.dumps(entries.get(name, self._first.get(name, ABSENT)))

        return [name for name in one | other if text(one, name) != text(other, name)]

    def lost(self, entries: Entries) -> list[str]:
        """The parts that are not as `entries` describe them."""
        differing = self.differences(self.take(whole=True).entries, entries)
        return [name for name in differing if not self.is_incidental(name)]

    def is_incidental(self, name: str) -> bool:
        """Whether two runs that are the same may differ in it."""
        own, holder = name.partition(".")[2], self._objects.get(name.rpartition(".")[0])
        return bool(HANDLE.search(own) or CLOCK.search(own)) or isinstance(holder, Space)

    def iterators(self) -> dict[str, Any]:
        """How far these have got cannot be read."""
        held = (part for name in self._holders for part in _parts(name, self._objects[name]))
        return {path: value for path, value in held if is_iterator(value)}


def is_id(name: str) -> bool:
    return bool(ID.search(name.partition(".")[2]))


def is_iterator(value: Any) -> bool:
    is_log = isinstance(value, IOBase) and (value.closed or value.writable())
    return hasattr(type(value), "__next__") and not is_log


def plain_classes(layers: Sequence[Any]) -> Callable[[type], bool]:
    """Tell a class that is all Python code of the user's or of the environment's own package."""
    kinds = (kind for layer in layers for kind in type(layer).__mro__)
    packages = {kind.__module__.partition(".")[0] for kind in kinds}
    packages = (packages | {"__main__"}) - {"builtins", "typing", "samedevice", "torch"}

    def is_own(kind: type) -> bool:
        name = getattr(kind, "__module__", "builtins")  # SWIG's, as in Box2D, have none
        is_python = "__new__" not in vars(kind) and not hasattr(kind, "__del__")
        is_users = is_users_module(name, sys.modules.get(name))
        return is_python and (name.partition(".")[0] in packages or is_users)

    @cache
    def is_plain(kind: type) -> bool:
        bases = [base for base in kind.__mro__ if base not in (object, Generic, ABC)]
        return bool(bases) and not issubclass(kind, Space) and all(map(is_own, bases))

    return lambda kind: kind is SimpleNamespace or is_plain(kind)


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """What an object holds, with paths that show no key."""
    if isinstance(value, dict):
        for place, (key, item) in enumerate(value.items()):
            yield from ((f"{name}[key {place}]", key), (f"{name}[{place}]", item))
    elif isinstance(value, list | tuple | deque):
        yield from ((f"{name}[{place}]", item) for place, item in enumerate(value))
    elif isinstance(value, set | frozenset):
        texts = sorted(item for item in value if type(item) is str)
        yield from ((f"{name}[{place}]", item) for place, item in enumerate(texts))
    elif isinstance(value, Space):  # which may have been sampled from
        held = vars(value)
        yield from ((f"{name}.{key}", held[key]) for key in ("_np_random", "spaces") if key in held)
    elif as_array(value) is None:
        held = attributes(value)
        yield from ((f"{name}.{k}", v) for k, v in held.items() if not NOT_STATE.fullmatch(k))


def _checksum(value: Any) -> int:
    if (array := as_array(value)) is None:
        return zlib.crc32(repr([x for x in value if type(x) in SCALARS]).encode(), len(value))
    return zlib.crc32(array.tobytes()) if array.nbytes <= MAX_CHECKED_BYTES else 0


def _fill(target: Any, content: Any) -> None:
    if (array := as_array(target)) is not None:
        if array.shape != np.shape(new := np.asarray(content)) or not array.flags.writeable:
            raise Undecodable
        array[...] = new
    elif isinstance(target, list | deque | set | dict):
        target.clear()
        (target.extend if isinstance(target, list | deque) else target.update)(content)
    else:
        set_generator_state(target, content)
