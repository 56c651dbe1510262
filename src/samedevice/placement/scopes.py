"""PyTorch's global state, changed for a block and then restored."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic

from samedevice.placement.choice import HOST

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]
"""A global setting's getter and setter."""
DETERMINISTIC_MODE: Setting = torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode


def override(scope: ExitStack, setting: Setting, value: Any) -> None:
    """Give a setting a value until `scope` closes."""
    get, put = setting
    if (before := get()) != value:
        scope.callback(put, before)
        put(value)


def _attribute(owner: Any, name: str) -> Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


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


def device_generator(rng: np.random.Generator, device: torch.device) -> torch.Generator:
    """Seeded from `rng` for each use, so that saved state need hold no device's generator."""
    return torch.Generator(device).manual_seed(int(rng.integers(2**63)))


@contextmanager
def building_on_host(seed: int) -> Iterator[None]:
    """Build layers on the CPU in float32, so that a seed gives the same weights on any device."""
    with ExitStack() as scope, HOST, seeded_torch(seed, HOST), torch.enable_grad():
        override(scope, (torch.get_default_dtype, torch.set_default_dtype), torch.float32)
        # An orthogonal matrix would round differently with the number of threads.
        override(scope, (torch.get_num_threads, torch.set_num_threads), 1)
        yield


@contextmanager
def deterministic_cuda() -> Iterator[None]:
    """Use kernels that add in a fixed order, in full float32.

    An operator that has no such kernel gets PyTorch's warning, and does not end the run.
    """
    backends: Any = torch.backends
    cuda, cudnn = backends.cuda, backends.cudnn
    with ExitStack() as scope:
        if not torch.are_deterministic_algorithms_enabled():
            override(scope, DETERMINISTIC_MODE, "warn")
        override(scope, _attribute(torch.utils.deterministic, "fill_uninitialized_memory"), False)
        override(scope, _attribute(cudnn, "deterministic"), True)
        override(scope, _attribute(cudnn, "benchmark"), False)
        # Fused attention turns deterministic only in the mode that raises.
        for kernel in ("flash", "mem_efficient", "cudnn", "math"):
            switch = getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, f"enable_{kernel}_sdp")
            override(scope, switch, kernel == "math")

        # TF32 has older switches and newer ones. Setting an older one sets newer ones too, and
        # reading it raises if they disagree.
        has_newer = hasattr(backends, "fp32_precision")  # since PyTorch 2.9
        newer = (cudnn.conv, cudnn.rnn, cuda.matmul) if has_newer else ()
        for operator in (*newer, backends.mkldnn.matmul) if has_newer else ():
            scope.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
        with suppress(RuntimeError):
            override(scope, _attribute(cudnn, "allow_tf32"), False)
        with suppress(RuntimeError):
            precision = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
            override(scope, precision, "highest")
        for operator in newer:
            operator.fp32_precision = "ieee"
        yield


@contextmanager
def writing_distinct_rows() -> Iterator[None]:
    """Deterministic mode sorts the indices of every write, which distinct ones do not need."""
    with ExitStack() as scope:
        override(scope, DETERMINISTIC_MODE, 0)
        yield
