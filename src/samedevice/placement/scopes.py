"""PyTorch's global state, borrowed for a block and then given back."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController

from samedevice.placement.choice import HOST


@contextmanager
def seeded_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators that layers on `device` draw from."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if gpus:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def building_on_host(seed: int) -> Iterator[None]:
    """Build layers on the CPU in float32, so that a seed gives the same weights on any device."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        # One thread, or an orthogonal matrix would round differently with the number of cores.
        with HOST, seeded_torch(seed, HOST), torch.enable_grad(), _threads([(torch, 1)]):
            yield
    finally:
        torch.set_default_dtype(dtype)


@contextmanager
def threads_for(*, small: bool, in_kernels: bool = False) -> Iterator[None]:
    """Use one thread for a `small` network, where waking others costs more than they save.

    A large one gets the cores: for torch, or `in_kernels` for BLAS. Idle threads of either spin,
    and would halve the other's speed.
    """
    _keep_freed_memory()
    if not (small or in_kernels):
        yield
        return
    cores, libraries = torch.get_num_threads(), _blas("scipy.linalg" in sys.modules)
    with _threads([(torch, 1), *((blas, 1 if small else cores) for blas in libraries)]):
        yield


@contextmanager
def _threads(wanted: list[tuple[Any, int]]) -> Iterator[None]:
    """Give each library its number of threads."""
    with ExitStack() as restoring:
        for library, threads in wanted:
            if (before := library.get_num_threads()) != threads:
                restoring.callback(library.set_num_threads, before)
                library.set_num_threads(threads)
        yield


@cache
def _blas(with_scipy: bool) -> list[Any]:
    """Looked up again once SciPy, whose BLAS the kernels use, has been loaded."""
    return ThreadpoolController().select(user_api="blas").lib_controllers


@cache
def _keep_freed_memory() -> None:
    """glibc returns freed blocks to the system until it has seen a larger one freed, so each
    update would fault its temporaries in anew. Showing it one, never touched, costs nothing.
    """
    np.empty(30 * 2**20, np.uint8)
