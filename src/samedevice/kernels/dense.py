"""The forward and backward pass of an MLP."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ACTIVATIONS = ("relu", "tanh")
ZERO = np.zeros((), np.float32)


class Layer(NamedTuple):
    weight: np.ndarray
    """[inputs, outputs]"""
    bias: np.ndarray


class Dense:
    def __init__(
        self, layers: Sequence[Layer], gradients: Sequence[Layer], activation: str
    ) -> None:
        self._hidden, self._last = layers[:-1], layers[-1]
        self._backwards = list(zip(layers, gradients, strict=True))[::-1]
        self._is_tanh = activation == "tanh"
        self._inputs: list[np.ndarray] = []

    def forward(self, x: np.ndarray) -> np.ndarray:
        self._inputs = inputs = [x]
        for weight, bias in self._hidden:
            x = x.dot(weight)
            x += bias
            inputs.append(np.tanh(x, x) if self._is_tanh else np.maximum(x, ZERO, out=x))
        x = x.dot(self._last.weight)
        x += self._last.bias
        return x

    def backward(self, gradient: np.ndarray) -> None:
        """Write the weights' gradients, given that of the last `forward`'s outputs."""
        ones = np.ones(len(gradient), np.float32)
        for layer, target in self._backwards:
            x = self._inputs.pop()
            x.T.dot(gradient, target.weight)
            ones.dot(gradient, target.bias)  # several times faster than a sum over rows
            if self._inputs:
                gradient = gradient.dot(layer.weight.T)
                gradient *= 1 - x * x if self._is_tanh else x > ZERO
