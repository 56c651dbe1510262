"""From what the user asked for to a device that exists."""

import re
from dataclasses import dataclass

import torch
from torch import nn

from samedevice.errors import DeviceError

HOST = torch.device("cpu")

# Below this size a step is mostly call overhead, which a GPU adds to.
LARGE_NETWORK = 250_000


@dataclass(frozen=True)
class Placement:
    device: torch.device
    reason: str

    def __str__(self) -> str:
        return f"{self.device} ({self.reason})"


def resolve(name: str | torch.device) -> torch.device:
    """Return the device of that name, with its index, or say why there is none."""
    match = re.fullmatch(r"(cpu|cuda|mps)(?::(\d+))?", str(name).strip().lower())
    if match is None:
        raise DeviceError(f"unknown device {str(name)!r}. Use auto, cpu, cuda, cuda:N or mps.")
    kind, index = match.groups()
    if kind == "cpu":
        return HOST
    if kind == "mps":
        if not torch.backends.mps.is_available():
            raise DeviceError("device 'mps' needs a Mac with a Metal GPU. Use device 'cpu'.")
        return torch.device("mps", 0)
    if not torch.cuda.is_available():
        cause = "finds no GPU" if torch.backends.cuda.is_built() else "is a build without CUDA"
        raise DeviceError(
            f"device {str(name)!r} is not available: torch {torch.__version__} {cause}. Use device "
            "'cpu', or try the run on a simulated GPU with --simulate (in Python, sd.simulate())."
        )
    count = torch.cuda.device_count()
    if index is not None and int(index) >= count:
        present = ", ".join(f"cuda:{i}" for i in range(count))
        raise DeviceError(
            f"there is no {name}; this machine has {present}. Use one of those, or try the run "
            "on simulated GPUs with --simulate."
        )
    return torch.device("cuda", torch.cuda.current_device() if index is None else int(index))


def choose(name: str | torch.device, network: nn.Module) -> Placement:
    """Place a network. "auto" takes a CUDA GPU for convolutions and for large networks."""
    if str(name).strip().lower() != "auto":
        return Placement(resolve(name), "as asked")
    if not torch.cuda.is_available():
        return Placement(HOST, "auto: no CUDA GPU found")
    if is_small(network):
        return Placement(HOST, f"auto: {_size(network):,} parameters are too few to gain on a GPU")
    if _convolves(network):
        return Placement(resolve("cuda"), "auto: the network has convolutions")
    return Placement(resolve("cuda"), f"auto: the network has {_size(network):,} parameters")


def is_small(network: nn.Module) -> bool:
    return _size(network) < LARGE_NETWORK and not _convolves(network)


def _size(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def _convolves(network: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in network.modules())
