"""Faults in what the user supplied. Each message names the cause and the remedy."""

import difflib
import warnings
from collections.abc import Iterable


class SamedeviceError(ValueError):
    """Input that samedevice cannot work with. The command line prints it without a traceback."""


class OptionError(SamedeviceError):
    """An unknown option, or a value that it cannot take."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class DeviceError(OptionError):
    """A device that this machine does not have."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "device")


class EnvError(SamedeviceError):
    """An environment that cannot be made, or that breaks Gymnasium's contract."""


class NetworkError(SamedeviceError):
    """A user's network that would not train, or not on every device."""


class DivergedError(SamedeviceError):
    """Training produced numbers that are not finite."""

    def __str__(self) -> str:
        return (
            f"training diverged: {self.args[0]}. No checkpoint is written from such a state. "
            "Lower learning_rate, or set max_grad_norm, norm_obs and norm_reward."
        )


class RunError(SamedeviceError):
    """A run folder that cannot be read or written."""


class SamedeviceWarning(UserWarning):
    """Something that lets the run go on, but that the user should know."""


def warn(message: str) -> None:
    warnings.warn(message, SamedeviceWarning, stacklevel=2)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the known word nearest to `word`, or "" if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""
