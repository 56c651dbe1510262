"""Hooks into `Trainer.learn`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from samedevice.envs.episodes import Episode
from samedevice.errors import OptionError

if TYPE_CHECKING:
    from samedevice.trainer import Trainer

Metrics = dict[str, float]


class Callback:
    """Override what you need. Between iterations a callback may call `set`, `save` and the rest."""

    def on_start(self, trainer: "Trainer") -> None:
        """Called when `learn` begins."""

    def on_episode(self, trainer: "Trainer", episode: Episode) -> None:
        """Called for each training episode, at the end of the iteration in which it finished."""

    def on_iteration(self, trainer: "Trainer", metrics: Metrics) -> bool | None:
        """Called after each iteration. Return False to stop training."""
        return None

    def on_end(self, trainer: "Trainer") -> None:
        """Called when `learn` ends, also by an exception."""


class _Function(Callback):
    def __init__(self, function: Callable[["Trainer", Metrics], bool | None]) -> None:
        self._function = function

    def on_iteration(self, trainer: "Trainer", metrics: Metrics) -> bool | None:
        return self._function(trainer, metrics)


def as_callbacks(given: Any) -> list[Callback]:
    """Accept None, a Callback, a function like `on_iteration`, or a list of those."""
    if isinstance(given, Sequence) and not isinstance(given, str):
        return [callback for item in given for callback in as_callbacks(item)]
    if given is None or isinstance(given, Callback):
        return [given] if given else []
    if isinstance(given, type) or not callable(given):
        raise OptionError(
            f"callback cannot be {given!r:.80}: expected an instance of sd.Callback, or a function "
            "of (trainer, metrics)."
        )
    return [_Function(given)]
