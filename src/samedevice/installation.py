"""Saying what to install, where the checker was installed without what training needs."""

from collections.abc import Iterator
from contextlib import contextmanager

from samedevice.errors import SamedeviceError

DEPENDENCIES = frozenset(
    """cloudpickle exceptiongroup filelock gymnasium llvmlite numba numpy psutil pydantic rich
    safetensors scipy tensorboard tomli torch typing_extensions yaml""".split()  # noqa: SIM905
)
"""The modules of the packages that `pip install .` brings."""


class NotInstalledError(SamedeviceError, ModuleNotFoundError):
    """A package that samedevice depends on is missing."""


@contextmanager
def naming_missing_packages(feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in DEPENDENCIES:
            raise
        raise NotInstalledError(
            f"{feature} needs {package}, which is not installed. `pip install --no-deps` gives the "
            "checker alone; for training, run in the project's folder: pip install ."
        ) from None
