"""From what the user asked for to a device that exists, and has room."""

import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from samedevice.errors import DeviceError, OptionError, warn

HOST = torch.device("cpu")

# With fewer parameters, a call costs more than its arithmetic, and a GPU or threads add to that.
LARGE_NETWORK = 250_000
USUAL_BATCH = 512
# Against CUDA graphs on an H200, one core is level at 9,000 trained parameters and 12 times slower
# at 200,000. This lies between the two.
LARGE_TO_TRAIN = 50_000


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
        problem = _unusable_gpu() or f"torch {torch.__version__} {cause}"
        raise DeviceError(
            f"device {str(name)!r} is not available: {problem}. Use device 'cpu', or try the run "
            "on a simulated GPU with --simulate (in Python, sd.simulate())."
        )
    count = torch.cuda.device_count()
    if index is not None and int(index) >= count:
        present = ", ".join(f"cuda:{i}" for i in range(count))
        raise DeviceError(
            f"there is no {name}; this machine has {present}. Use one of those, or try the run "
            "on simulated GPUs with --simulate."
        )
    return torch.device("cuda", torch.cuda.current_device() if index is None else int(index))


def choose(
    name: str | torch.device,
    network: nn.Module,
    *,
    training: bool = False,
    env_device: torch.device | None = None,
) -> Placement:
    """Place a network. "auto" takes the environment's GPU, or one for large or convolving ones."""
    if str(name).strip().lower() != "auto":
        return Placement(resolve(name), "as asked")
    if env_device:
        return Placement(env_device, "auto: the environment is there")
    size = sum(p.numel() for p in network.parameters() if p.requires_grad or not training)
    gains = _convolves(network) or size >= (LARGE_TO_TRAIN if training else LARGE_NETWORK)
    if not torch.cuda.is_available():
        if (problem := _unusable_gpu()) and gains and training:
            warn(f"this network would train faster on the GPU: {problem}.")
        return Placement(HOST, f"auto: {problem or 'no CUDA GPU found'}")
    if not gains:
        return Placement(HOST, f"auto: {size:,} parameters are too few to gain on a GPU")
    has = "convolutions" if _convolves(network) else f"{size:,} parameters"
    return Placement(resolve("cuda"), f"auto: the network has {has}")


def _unusable_gpu() -> str | None:
    """Say what to install, if the machine has an NVIDIA GPU and this torch has no CUDA."""
    if torch.backends.cuda.is_built() or not (tool := shutil.which("nvidia-smi")):
        return None
    try:
        subprocess.run([tool, "-L"], capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return (
        f"this machine has an NVIDIA GPU, but torch {torch.__version__} is a build without CUDA. "
        "Install a CUDA build from pytorch.org/get-started/locally"
    )


def is_small(network: nn.Module, batch_size: int = 1) -> bool:
    """A batch of thousands makes a small network's arithmetic that of a large one."""
    size = sum(parameter.numel() for parameter in network.parameters())
    return size * max(batch_size / USUAL_BATCH, 1) < LARGE_NETWORK and not _convolves(network)


def _convolves(network: nn.Module) -> bool:
    return any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in network.modules())


def require_room(what: str, needed: int, device: torch.device, option: str) -> None:
    """Refuse, with the figures, what would not fit in a device's free memory."""
    if needed > (free := _free_bytes(device)):
        raise OptionError(
            f"{what} needs {needed / 2**30:,.1f} GiB, but {device} has {free / 2**30:,.1f} GiB "
            f"free. It has to be {needed / max(free, 1):,.1f} times smaller.",
            option,
        )


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        # The driver counts as used what PyTorch's allocator only keeps cached.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil  # here, so that `to_device` works where the checker is installed alone

    limits = [psutil.virtual_memory().available]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (limit := container.read_text().strip()).isdigit():
        limits.append(int(limit))
    return min(limits)
