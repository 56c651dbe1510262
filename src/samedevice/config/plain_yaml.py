"""YAML as plain values: no tags, no duplicate keys, bounded size, and 3e-4 is a number."""

import ast
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any

import yaml

from samedevice.errors import OptionError

MAX_DEPTH = 16
MAX_VALUES = 20_000

YAML_WORDS: dict[str, float | None] = {"null": None, "none": None, "~": None, "": None}
YAML_WORDS |= {"true": True, "yes": True, "false": False, "no": False}
YAML_WORDS |= {".inf": math.inf, "-.inf": -math.inf}
NUMBER_TAGS = ("tag:yaml.org,2002:float", "tag:yaml.org,2002:int")
INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
DECIMAL = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def read_yaml(text: str, source: str) -> tuple[Any, dict[Any, int]]:
    """Return the value, and the line of each of its outermost keys."""
    return _Reader(text, source).document()


def read_value(text: str) -> Any:
    """Read one value from the command line, as it would be read in a YAML file."""
    if not text.lstrip().startswith(("[", "{", '"', "'")):
        return _scalar(text.strip())
    return _Reader(text, repr(text)).document()[0]


def write_yaml(options: Mapping[str, Any]) -> str:
    """Write values so that `read_yaml` reads the same ones."""

    def quote_if_needed(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
        style = None if isinstance(_scalar(text), str) else '"'
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    def as_in_python(dumper: yaml.SafeDumper, items: tuple[Any, ...]) -> yaml.Node:
        if _scalar(repr(items)) != items:
            return dumper.represent_list(items)
        return dumper.represent_scalar("tag:yaml.org,2002:str", repr(items))

    Dumper.add_representer(str, quote_if_needed)
    Dumper.add_representer(tuple, as_in_python)
    return yaml.dump(dict(options), Dumper=Dumper, sort_keys=False, allow_unicode=True)


def too_deep(source: object) -> OptionError:
    return OptionError(f"{source} is nested deeper than the limit of {MAX_DEPTH} levels.")


class _Reader:
    """Builds values from PyYAML's events, to see duplicates, lines and depth as they come.

    Its own loaders keep the last duplicate silently, and read 3e-4 as text.
    """

    def __init__(self, text: str, source: str) -> None:
        self._events = yaml.parse(text, Loader=yaml.SafeLoader)
        self._source = source
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._count = 0
        self._lines: dict[Any, int] = {}

    def document(self) -> tuple[Any, dict[Any, int]]:
        try:
            values = [self._node(e, 0) for e in self._events if isinstance(e, yaml.NodeEvent)]
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            line = f", line {mark.line + 1}" if mark else ""
            problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
            raise OptionError(f"{self._source}{line} is not valid YAML: {problem}.") from None
        values = [value for value in values if value is not None]
        if len(values) > 1:
            raise OptionError(f"{self._source} holds several documents. Keep one.")
        return (values[0] if values else None), self._lines

    def _node(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise too_deep(self._source)
        before = self._count
        self._count += 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"*{event.anchor} is not defined")
            value, size = self._anchors[event.anchor]
            self._count += size
        elif event.tag not in (None, *NUMBER_TAGS):
            raise self._error(event, f"the tag {event.tag} is not supported")
        elif isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style else _scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._node(item, depth + 1) for item in self._items()]
        else:
            value = self._mapping(depth)
        if self._count > MAX_VALUES:
            raise OptionError(f"{self._source} holds more than the limit of {MAX_VALUES:,} values.")
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _mapping(self, depth: int) -> dict[Any, Any]:
        mapping: dict[Any, Any] = {}
        for key in self._items():
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarEvent):
                raise self._error(key, "a key must be a name")
            name = int(key.value) if not key.style and INTEGER.fullmatch(key.value) else key.value
            if name in mapping:
                raise self._error(key, f"{name} is set twice")
            mapping[name] = self._node(next(self._events), depth + 1)
            if depth == 0:
                self._lines[name] = line
        return mapping

    def _items(self) -> Iterator[Any]:
        return takewhile(lambda e: not isinstance(e, yaml.CollectionEndEvent), self._events)

    def _error(self, event: Any, problem: str) -> OptionError:
        return OptionError(f"{self._source}, line {event.start_mark.line + 1}: {problem}.")


def _scalar(text: str) -> Any:
    if len(text) > 100:
        return text
    if INTEGER.fullmatch(text):
        return int(text)
    if DECIMAL.fullmatch(text):
        number = float(text)
        return int(number) if "." not in text and number.is_integer() else number
    if text.startswith("(") and text.endswith(")"):
        with suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(text)  # a tuple, which YAML has no way to write
    return YAML_WORDS.get(text.lower(), text)
