"""Environment variables, which child processes inherit."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

SIMULATING = "SAMEDEVICE_SIMULATED_RUN"
"""Set by `--simulate`, so that a run's folder can record that it holds no real training."""


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
