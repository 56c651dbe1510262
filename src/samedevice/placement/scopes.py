"""PyTorch's global state, borrowed for a block and then given back."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from torch import nn

from samedevice.placement.choice import HOST, is_small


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
        with HOST, seeded_torch(seed, HOST), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)


@contextmanager
def threads_for(network: nn.Module, *, in_kernels: bool = False) -> Iterator[None]:
    """Use one thread for a small network, where waking others costs more than they save.

    A large one gets the cores: for torch, or `in_kernels` for BLAS. Idle threads of either spin,
    and would halve the other's speed.
    """
    _keep_freed_memory()
    small, before = is_small(network), torch.get_num_threads()
    if not (small or in_kernels):
        yield
        return
    torch.set_num_threads(1)
    try:
        with _numpy_threads("scipy.linalg" in sys.modules).limit(limits=1 if small else before):
            yield
    finally:
        torch.set_num_threads(before)


@cache
def _numpy_threads(with_scipy: bool) -> ThreadpoolController:
    """Looked up again once SciPy, whose BLAS the kernels use, has been loaded."""
    return ThreadpoolController().select(user_api="blas")


@cache
def _keep_freed_memory() -> None:
    """glibc returns freed blocks to the system until it has seen a larger one freed, so each
    update would fault its temporaries in anew. Showing it one, never touched, costs nothing.
    """
    np.empty(30 * 2**20, np.uint8)
