"""Adam on one flat buffer.

With small networks a step costs its calls rather than its arithmetic. Here zeroing, clipping and
stepping are one call each. `torch.optim.Adam` would also take a second and 70 MiB to import.
"""

import math
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from samedevice.nn.layers import flatten
from samedevice.nn.plain import kernels
from samedevice.placement import download, upload

BETAS = (0.9, 0.999)


class Adam:
    """Trains the modules' parameters, which must already be on their device.

    The learning rate is an argument of each step, so no restored state can bring an old one back.
    """

    def __init__(self, modules: Iterable[nn.Module], *, eps: float) -> None:
        self.eps = eps
        network = nn.ModuleList(modules)
        # cuDNN wants a recurrent layer's weights in a buffer of its own.
        recurrent = [m for m in network.modules() if isinstance(m, nn.RNNBase)]
        apart = [p for p in nn.ModuleList(recurrent).parameters() if p.requires_grad]
        known = set(apart)
        together = [p for p in network.parameters() if p.requires_grad and p not in known]
        flat = flatten(together, with_gradients=True)
        for parameter in apart:
            parameter.grad = torch.zeros_like(parameter)
        self.weights = [flat, *(parameter.detach() for parameter in apart)]
        self.gradients = [t.grad for t in (flat, *apart) if t.grad is not None]
        self.means = [torch.zeros_like(weights) for weights in self.weights]
        self.squares = [torch.zeros_like(weights) for weights in self.weights]
        self.count = flat.new_zeros(())
        self._one = flat.new_ones(())  # a Python 1 would become a new tensor at each step

    def backpropagate(self, loss: Tensor) -> None:
        torch._foreach_zero_(self.gradients)
        # Handing a small graph to the GPU's autograd thread takes longer than running it.
        with torch.autograd.set_multithreading_enabled(False):
            loss.backward()

    def step(self, learning_rate: float, max_grad_norm: float | None) -> None:
        excess = None
        if max_grad_norm is not None:
            norms = [torch.linalg.vector_norm(gradient) for gradient in self.gradients]
            norm = norms[0] if len(norms) == 1 else torch.linalg.vector_norm(torch.stack(norms))
            excess = norm.div_(max_grad_norm).clamp_(min=1.0)
        self.count += self._one
        counts = [self.count] * len(self.weights)
        torch._fused_adam_(
            *(self.weights, self.gradients, self.means, self.squares, [], counts),
            lr=learning_rate,
            beta1=BETAS[0],
            beta2=BETAS[1],
            weight_decay=0.0,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=excess,
        )

    def step_in_kernel(self, learning_rate: float, max_grad_norm: float | None) -> None:
        """The same step, for weights that are all in the flat buffer, on the CPU."""
        self._kernel(learning_rate, max_grad_norm or math.inf)

    @cached_property
    def _kernel(self) -> Callable[[float, float], None]:
        tensors = *self.weights, *self.gradients, *self.means, *self.squares, self.count.view(1)
        state = tuple(tensor.numpy() for tensor in tensors)
        given = state, BETAS, self.eps
        return partial(kernels("compiling").direct(kernels("adam").step, *given, 0.0, 0.0), *given)

    def forget(self) -> None:
        """Start afresh, as for another loss."""
        for tensor in self._moments().values():
            tensor.zero_()

    def _moments(self) -> dict[str, Tensor]:
        means = {f"mean{index}": mean for index, mean in enumerate(self.means)}
        squares = {f"square{index}": square for index, square in enumerate(self.squares)}
        return {"count": self.count, **means, **squares}

    def state(self) -> dict[str, Any]:
        return download(self._moments())

    def restore(self, state: dict[str, Any]) -> None:
        saved = upload(state, self.count.device)
        for name, tensor in self._moments().items():
            tensor.copy_(saved[name])
