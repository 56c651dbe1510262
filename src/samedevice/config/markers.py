"""What an option's annotation can say about it besides its type, as in `Annotated[int, Fixed]`.

A marker implies those that it derives from, and stays when a subclass declares the option again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from pydantic.fields import FieldInfo


class Fixed:
    """It shapes the network or the stored data, so a run cannot change it."""


class Shape(Fixed):
    """The policy's spec holds it under the same name, and `init_from` takes it from there."""


class WholeRun:
    """A Unity behaviour cannot have a value of its own."""


class Setup(WholeRun):
    """It says where the run works, or on what. A resume can change it; `set` and tuning cannot."""


class StoredApart(Setup):
    """It is not among a checkpoint's options, since it names a place, or code that needs trust."""


class Code(StoredApart):
    """It may hold the user's code, which is sent to another process apart from the options."""


class Size:
    """It sizes rollouts or minibatches, so `set` checks again that they fit in memory."""


class Incidental:
    """A report takes runs that differ only in such options for repeats of one experiment."""


class Verbatim:
    """The command line takes it as it is typed: a folder may well be called 2024 or none."""


class EnvTraits(NamedTuple):
    """What an option may need of the environment."""

    has_images: bool
    has_masks: bool
    has_box_actions: bool
    has_only_box_actions: bool
    is_pettingzoo: bool
    has_behaviors: bool
    has_sets: bool


@dataclass(frozen=True)
class Needs:
    """It has an effect only if `is_met`, and is refused otherwise. `what` completes "it needs"."""

    what: str
    is_met: Callable[..., object]
    """Takes the options."""

    def holds(self, options: Any, env: EnvTraits | None) -> bool:
        return bool(self.is_met(options))


class NeedsEnv(Needs):
    """A need whose `is_met` takes the options and the `EnvTraits`, once those are known."""

    def holds(self, options: Any, env: EnvTraits | None) -> bool:
        return env is None or bool(self.is_met(options, env))


def parts_of(field: FieldInfo) -> list[Any]:
    """A field's markers, and its type with all the types and markers inside that."""

    def nested(annotation: Any) -> Iterator[Any]:
        yield annotation
        for part in get_args(annotation):
            yield from nested(part)

    return [*field.metadata, *nested(field.annotation)]


def has_marker(field: FieldInfo, marker: type) -> bool:
    return any(type(part) is type and issubclass(part, marker) for part in parts_of(field))
