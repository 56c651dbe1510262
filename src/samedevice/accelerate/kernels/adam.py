"""A step of `algorithms.trainable.Adam`."""

import math

from numpy import float32, ndarray

from samedevice.accelerate.kernels.compiling import vectorised_kernel

# Moments that decay further would become subnormal, which is many times slower to work with.
NEGLIGIBLE = float32(1e-30)

State = tuple[ndarray, ndarray, ndarray, ndarray, ndarray, ndarray]


@vectorised_kernel
def step(state: State, betas: tuple[float, float], eps: float, rate: float, most: float) -> None:
    """`state` is the flat weights, gradients and both moments, then each parameter's count of steps
    and its end in those buffers. `most` limits the gradient's norm.
    """
    weights, gradients, means, squares, counts, ends = state
    total = float32(0)
    for i in range(len(gradients)):
        total += gradients[i] * gradients[i]
    excess = math.sqrt(total) / most
    shrink, floor = float32(1 if excess < 1 else 1 / excess), float32(eps)
    first, second, start = float32(1 - betas[0]), float32(1 - betas[1]), 0

    for index, end in enumerate(ends):
        counts[index] += 1
        if index + 1 < len(ends) and counts[index + 1] + 1 == counts[index]:
            continue  # parameters differ in their counts only if some were once frozen
        stride = float32(rate / (1 - betas[0] ** counts[index]))
        unbias = float32(1 / (1 - betas[1] ** counts[index]))
        w, g, m, v = weights[start:end], gradients[start:end], means[start:end], squares[start:end]
        for i in range(len(w)):
            gradient = g[i] * shrink
            mean = m[i] + first * (gradient - m[i])
            square = v[i] + second * (gradient * gradient - v[i])
            m[i] = float32(0) if abs(mean) < NEGLIGIBLE else mean
            v[i] = float32(0) if square < NEGLIGIBLE else square
            w[i] -= stride * mean / (math.sqrt(square * unbias) + floor)
        start = end
