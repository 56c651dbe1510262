"""Whole batches between host and device, in one copy however many arrays they hold."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

# Every array starts at a multiple of this many bytes, so that any dtype can view it.
ALIGNMENT = 16

Key = TypeVar("Key")
Network = TypeVar("Network", bound=nn.Module)


def upload(arrays: Mapping[Key, np.ndarray], device: torch.device) -> dict[Key, Tensor]:
    """Return the arrays as tensors on `device`. On the CPU they share the arrays' memory."""
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if device.type == "cpu" or not tensors:
        return tensors
    spans, size = {}, 0
    for name, array in arrays.items():
        spans[name] = slice(size, size + array.nbytes)
        size += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
    # PyTorch holds back a pinned block until its copy is done, so nothing has to wait for it.
    pinned = device.type == "cuda"
    staging = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    staged = staging.numpy()
    for name, array in arrays.items():
        staged[spans[name]].view(array.dtype).reshape(array.shape)[...] = array
    moved = staging.to(device, non_blocking=pinned)
    return {
        name: moved[spans[name]].view(tensor.dtype).view(tensor.shape)
        for name, tensor in tensors.items()
    }


def download(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Return tensors of one device as arrays. On the CPU they share the tensors' memory."""
    if len(tensors) == 1 or all(tensor.is_cpu for tensor in tensors.values()):
        return {
            # Forcing takes four operators, which a plain tensor on the CPU does not need.
            name: tensor.numpy(force=tensor.requires_grad or not tensor.is_cpu)
            for name, tensor in tensors.items()
        }
    # Widest elements first, which keeps every array aligned without padding.
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())
    pieces = [tensors[name].detach().contiguous().view(-1).view(torch.uint8) for name in names]
    arrived = torch.cat(pieces).cpu().split([len(piece) for piece in pieces])
    arrays = {
        name: piece.view(tensors[name].dtype).view(tensors[name].shape).numpy()
        for name, piece in zip(names, arrived, strict=True)
    }
    return {name: arrays[name] for name in tensors}


def move(network: Network, device: torch.device) -> Network:
    """Move a network that was built on the host."""
    return network.to(device)


@torch.no_grad()
def copy_weights(source: nn.Module, target: nn.Module) -> None:
    """Set a network's parameters and buffers from those of its twin, on any device."""
    ours, theirs = ([*each.parameters(), *each.buffers()] for each in (target, source))
    if ours[0].device != theirs[0].device:
        arrays = download({str(index): tensor for index, tensor in enumerate(theirs)})
        theirs = list(upload(arrays, ours[0].device).values())
    torch._foreach_copy_(ours, theirs)


def load_weights(
    network: nn.Module, arrays: Mapping[str, np.ndarray], device: torch.device
) -> None:
    """Set the parameters and buffers of a network that is on `device`."""
    network.load_state_dict(upload(arrays, device))
