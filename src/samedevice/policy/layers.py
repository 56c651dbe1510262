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


class MLP(nn.Module):
    """Linear layers of the given widths, input first, with an activation between them."""

    def __init__(self, widths: Sequence[int], activation: str) -> None:
        super().__init__()
        layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths)]
        self.layers = nn.ModuleList(layers)
        self.activation = activation
        # At these sizes, calling a module and looking up its parameters costs as much as its sums.
        self._weights = [(layer.weight, layer.bias) for layer in layers]

    def forward(self, x: Tensor, *, frozen: bool = False) -> Tensor:
        """With `frozen`, gradients reach `x` but not the weights."""
        weights = [(w.detach(), b.detach()) for w, b in self._weights] if frozen else self._weights
        activate = ACTIVATIONS[self.activation]
        for weight, bias in weights[:-1]:
            x = activate(F.linear(x, weight, bias))
        return F.linear(x, *weights[-1])


def initialise_orthogonally(network: nn.Module, last_gain: float = math.sqrt(2)) -> None:
    """The usual start for policy gradients. A small `last_gain` makes actions equally likely."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    with torch.no_grad():
        for layer in layers:
            gain = last_gain if layer is layers[-1] else math.sqrt(2)
            # Through a copy, because a channels-last weight cannot be viewed as a matrix.
            layer.weight.copy_(nn.init.orthogonal_(layer.weight.contiguous(), gain))
            if layer.bias is not None:
                layer.bias.zero_()
