"""How kernels are compiled, and where the result is kept."""

import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
import scipy.linalg  # noqa: F401  (now, so that its BLAS is there when threads are limited)
from numba.core import event
from numba.core.cpu import CPUTargetOptions
from numba.misc.appdirs import user_cache_dir

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# Sums may be reordered. `fastmath=True` would also assume that nothing is NaN or infinite.
SETTINGS = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy", "nogil": True}
# Kernels allocate nothing, so need no reference counts, which are slow to compile and to pass in.
UNCOUNTED = {"_nrt": False} if hasattr(CPUTargetOptions, "_nrt") else {}
SETTINGS |= UNCOUNTED
# Only those that Python calls need the wrapper for that, which is slow to compile.
INNER = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# What our folder, numba's own and the name of its temporary file add to a cache's path.
LONGEST_CACHED_NAME, WINDOWS_MAX_PATH = 140, 260


def inner(function: Kernel) -> Kernel:
    """For a function that only kernels call. Indices are checked: a checkpoint can supply them."""
    return numba.njit(**SETTINGS, **INNER, boundscheck=True)(function)


def vectorised(function: Kernel) -> Kernel:
    """Likewise, for loops that index by their arrays' own sizes alone, and need no checks."""
    return numba.njit(**SETTINGS, **INNER, boundscheck=False)(function)


def counting(function: Kernel) -> Kernel:
    """Likewise, for a call to NumPy that numba compiles only with reference counts."""
    return numba.njit(**SETTINGS | dict.fromkeys(UNCOUNTED, True), **INNER)(function)


def kernel(function: Kernel, *, boundscheck: bool = True) -> Kernel:
    """For a function that Python calls."""
    folder, before = cache_folder(), numba.config.CACHE_DIR
    numba.config.CACHE_DIR = folder or before
    settings = {"no_cfunc_wrapper": True, "boundscheck": boundscheck, "cache": bool(folder)}
    try:
        return numba.njit(**SETTINGS, **settings)(function)
    finally:
        numba.config.CACHE_DIR = before


def vectorised_kernel(function: Kernel) -> Kernel:
    return kernel(function, boundscheck=False)


@cache
def cache_folder() -> str | None:
    """It is named after all the sources, since numba notices a change only in a kernel's own."""
    here = Path(__file__).parent
    files = *sorted(here.glob("*.py")), here.parents[1] / "nn" / "distributions.py"
    sources = hashlib.sha256(b"".join(file.read_bytes() for file in files))
    beside = here / "__pycache__"
    fits = sys.platform != "win32" or len(str(beside)) + LONGEST_CACHED_NAME < WINDOWS_MAX_PATH
    homes = numba.config.CACHE_DIR, beside if fits else None, user_cache_dir("samedevice", False)
    for home in filter(None, homes):
        folder = Path(home, f"kernels-{sources.hexdigest()[:12]}")
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return str(folder)
    return None


class _Announcer(event.Listener):
    has_spoken = False

    def on_start(self, compilation: Any) -> None:
        if not _Announcer.has_spoken:
            _Announcer.has_spoken = True
            kept = "once" if cache_folder() else "on every run, as no cache folder is writable"
            with suppress(OSError):
                print(f"Compiling the CPU kernels, {kept}. That takes about 10 s.", file=sys.stderr)

    def on_end(self, compilation: Any) -> None:
        """Nothing to add."""


def compiled(function: Any, *example: Any, announce: bool) -> Callable[..., Any]:
    """A kernel for arguments typed exactly as these, which saves working that out at each call."""
    if numba.config.DISABLE_JIT:
        return function
    with event.install_listener("numba:compile", _Announcer()) if announce else nullcontext():
        return function.compile(tuple(map(numba.typeof, example)))
