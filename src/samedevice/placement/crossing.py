"""Whole batches between host and device, in one copy however many arrays they hold."""

from collections.abc import Mapping
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

# Every array starts at a multiple of this many bytes, so that any dtype can view it.
ALIGNMENT = 16

Key = TypeVar("Key")
Network = TypeVar("Network", bound=nn.Module)


class Inlet(Generic[Key]):
    """Room for arrays like `example`. After `send`, `tensors` hold what was written in `arrays`."""

    def __init__(self, example: Mapping[Key, np.ndarray], device: torch.device) -> None:
        spans, size = {}, 0
        for name, array in example.items():
            spans[name] = slice(size, size + array.nbytes)
            size += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        self._is_pinned = device.type == "cuda"
        host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._is_pinned)
        block = (
            host if device.type == "cpu" else torch.empty(size, dtype=torch.uint8, device=device)
        )
        self._host, self._block, staged = host, block, host.numpy()
        self.arrays = {
            k: staged[spans[k]].view(a.dtype).reshape(a.shape) for k, a in example.items()
        }
        self.tensors = {
            name: block[spans[name]].view(torch.from_numpy(array).dtype).view(array.shape)
            for name, array in self.arrays.items()
        }

    def send(self) -> None:
        """It does not wait, so `arrays` must not be written again before the next download."""
        if self._block is not self._host:
            self._block.copy_(self._host, non_blocking=self._is_pinned)


class Outlet:
    """The way back, for contiguous tensors of one device that may change in place."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._pieces: list[Tensor] = []
        if not all(tensor.is_cpu for tensor in tensors.values()):
            # Widest elements first, which keeps every array aligned without padding.
            names = sorted(tensors, key=lambda name: -tensors[name].element_size())
            self._pieces = [tensors[name].view(-1).view(torch.uint8) for name in names]
            sizes, first = [len(piece) for piece in self._pieces], self._pieces[0]
            self._block = first.new_empty(sum(sizes)) if len(sizes) > 1 else first
            self._host = torch.empty_like(self._block, device="cpu")
            parts = dict(zip(names, self._host.split(sizes), strict=True))
            tensors = {k: parts[k].view(t.dtype).view(t.shape) for k, t in tensors.items()}
        self._arrays = {name: tensor.numpy() for name, tensor in tensors.items()}

    def fetch(self) -> dict[str, np.ndarray]:
        """Return the same arrays each time, up to date."""
        if len(self._pieces) > 1:
            torch.cat(self._pieces, out=self._block)
        if self._pieces:
            self._host.copy_(self._block)
        return self._arrays


def upload(arrays: Mapping[Key, np.ndarray], device: torch.device) -> dict[Key, Tensor]:
    """Return the arrays as tensors on `device`. On the CPU they share the arrays' memory."""
    if device.type == "cpu" or not arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
    # PyTorch holds back a freed pinned block until its copy is done.
    inlet = Inlet(arrays, device)
    for name, array in arrays.items():
        inlet.arrays[name][...] = array
    inlet.send()
    return inlet.tensors


def download(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Return tensors of one device as arrays. On the CPU they share the tensors' memory."""
    if len(tensors) == 1 or all(tensor.is_cpu for tensor in tensors.values()):
        return {
            # Forcing takes four operators, which a plain tensor on the CPU does not need.
            name: tensor.numpy(force=tensor.requires_grad or not tensor.is_cpu)
            for name, tensor in tensors.items()
        }
    return Outlet({name: tensor.detach().contiguous() for name, tensor in tensors.items()}).fetch()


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
