"""Data parallelism. Every learner holds the same batch, and differentiates a share of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Peers:
    """The learners that take each gradient step together. Alone, it changes nothing.

    If a collective fails, this learner goes on alone, and `is_joined` tells the one in charge.
    """

    def __init__(self) -> None:
        self.leave()

    def join(self, group: Any) -> None:
        """`group` is a process group of torch.distributed."""
        self._group, self.rank, self.count = group, group.rank(), group.size()

    def leave(self) -> None:
        self._group, self.rank, self.count = None, 0, 1
        self.share: float | None = None
        """The weight of the gradient at hand. By default all learners weigh the same."""

    @property
    def is_joined(self) -> bool:
        return self._group is not None

    def part(self, firsts: np.ndarray, rows: int) -> tuple[slice, float | None]:
        """Return this learner's rows of a minibatch, cut only at `firsts`, and their weight."""
        if self._group is None:
            return slice(0, rows), None
        cuts = np.append(firsts, rows)
        start, stop = (int(cuts[len(firsts) * r // self.count]) for r in (self.rank, self.rank + 1))
        if start == stop:  # it still has to take part in the sum
            return slice(0, int(cuts[1])), 0.0
        return slice(start, stop), (stop - start) / rows

    def combine(self, gradients: Sequence[Tensor]) -> None:
        """Replace the gradients by the mean over all learners' rows."""
        if self._group is not None:
            self._sum(gradients, 1 / self.count if self.share is None else self.share)
            self.share = None

    def average(self, tensors: Sequence[Tensor]) -> None:
        if self._group is not None and tensors:
            self._sum(tensors, 1 / self.count)

    def assemble(self, own: Tensor, part: slice, rows: int) -> Tensor:
        """Return a number for each row of a minibatch, given those for this learner's `part`."""
        if self._group is None and len(own) == rows:
            return own
        values, counts = whole = own.new_zeros((2, rows))
        values[part], counts[part] = own, 1.0
        self.average([whole])
        return torch.where(counts > 0, values / counts, own.abs().mean())

    @torch.no_grad()
    def _sum(self, tensors: Sequence[Tensor], weight: float) -> None:
        # One message, and a copy, so that a failure leaves this learner's own values whole.
        message = torch.cat([tensor.reshape(-1).float() for tensor in tensors]).mul_(weight)
        try:
            self._group.allreduce([message]).wait()
        except RuntimeError:
            self.leave()
            return
        for tensor, total in zip(tensors, message.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(total.view(tensor.shape))
