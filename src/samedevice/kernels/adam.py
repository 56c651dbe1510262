"""A step of `algorithms.optimizer.Adam`."""

import math

from numpy import float32, ndarray

from samedevice.kernels.compiling import vectorised_kernel

# Moments that decay further would become subnormal, which is many times slower to work with.
NEGLIGIBLE = float32(1e-30)


State = tuple[ndarray, ndarray, ndarray, ndarray, ndarray]


@vectorised_kernel
def step(state: State, betas: tuple[float, float], eps: float, rate: float, most: float) -> None:
    """`state` is the weights, gradients, both moments and the count. `most` limits the norm."""
    weights, gradients, means, squares, count = state
    total = float32(0)
    for i in range(len(gradients)):
        total += gradients[i] * gradients[i]
    excess = math.sqrt(total) / most
    shrink = float32(1 if excess < 1 else 1 / excess)

    count[0] += 1
    stride = float32(rate / (1 - betas[0] ** count[0]))
    unbias, floor = float32(1 / (1 - betas[1] ** count[0])), float32(eps)
    first, second = float32(1 - betas[0]), float32(1 - betas[1])
    for i in range(len(weights)):
        gradient = gradients[i] * shrink
        mean = means[i] + first * (gradient - means[i])
        square = squares[i] + second * (gradient * gradient - squares[i])
        means[i] = float32(0) if abs(mean) < NEGLIGIBLE else mean
        squares[i] = float32(0) if square < NEGLIGIBLE else square
        weights[i] -= stride * mean / (math.sqrt(square * unbias) + floor)
