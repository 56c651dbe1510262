"""Fully connected layers."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh_,
    "relu": torch.relu_,
    "elu": F.elu,
    "gelu": F.gelu,
    "silu": F.silu,
    "leakyrelu": F.leaky_relu,
}

HIDDEN_GAIN = math.sqrt(2)


class MLP(nn.Module):
    """Layers of the given widths, input first, with an activation between them.

    At these sizes a call costs as much as its sums. So the layers are no modules of their own, and
    a weight is [inputs, outputs], which spares autograd a transpose in each direction.
    """

    def __init__(self, widths: Sequence[int], activation: str) -> None:
        super().__init__()
        self.activation = activation
        self.layers: list[tuple[Tensor, Tensor]] = []
        for index, (inputs, outputs) in enumerate(pairwise(widths)):
            bound = 1 / math.sqrt(inputs)  # as nn.Linear starts
            weight = nn.Parameter(torch.empty(inputs, outputs).uniform_(-bound, bound))
            bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))
            self.register_parameter(f"weight{index}", weight)
            self.register_parameter(f"bias{index}", bias)
            self.layers.append((weight, bias))

    def forward(self, x: Tensor, *, frozen: bool = False) -> Tensor:
        """With `frozen`, gradients reach `x` but not the weights."""
        layers = [(w.detach(), b.detach()) for w, b in self.layers] if frozen else self.layers
        activate = ACTIVATIONS[self.activation]
        for weight, bias in layers[:-1]:
            x = activate(torch.addmm(bias, x, weight))
        weight, bias = layers[-1]
        return torch.addmm(bias, x, weight)


@torch.no_grad()
def initialise_orthogonally(network: nn.Module, last_gain: float = HIDDEN_GAIN) -> None:
    """The usual start for policy gradients. A small `last_gain` makes actions equally likely."""
    weights = [parameter for parameter in network.parameters() if parameter.dim() > 1]
    for parameter in network.parameters():
        if parameter.dim() == 1:
            parameter.zero_()
        else:
            gain = last_gain if parameter is weights[-1] else HIDDEN_GAIN
            # Through a copy, because a channels-last weight cannot be viewed as a matrix.
            parameter.copy_(nn.init.orthogonal_(parameter.contiguous(), gain))


def flatten(parameters: list[nn.Parameter], *, with_gradients: bool = False) -> Tensor:
    """Make the parameters views of one tensor, and their gradients views of its gradient."""
    flat = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
    flat.grad = torch.zeros_like(flat) if with_gradients else None
    offset = 0
    for parameter in parameters:
        # The strides of a dense copy, so that channels-last weights stay channels-last.
        layout = parameter.shape, torch.empty_like(parameter).stride(), offset
        parameter.data = flat.as_strided(*layout).copy_(parameter.data)
        parameter.grad = None if flat.grad is None else flat.grad.as_strided(*layout)
        offset += parameter.numel()
    return flat
