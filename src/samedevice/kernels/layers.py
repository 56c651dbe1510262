"""The forward and backward pass of `Normaliser` and `MLP`."""

import numpy as np
from numpy import float32, ndarray

from samedevice.kernels.arrays import Model, Steps
from samedevice.kernels.compiling import inner, vectorised
from samedevice.kernels.products import multiply

ZERO, ONE = float32(0), float32(1)
# Beyond this, tanh rounds to 1 in float32.
SATURATION = float32(9)


@vectorised
def clamp(x: float32, limit: float32) -> float32:
    """Unlike min and max, this lets NaN through."""
    x = limit if x > limit else x
    return -limit if x < -limit else x


@vectorised
def tanh(x: float32) -> float32:
    """(e^2x − 1) / (e^2x + 1) in plain arithmetic, which vectorises where a library call cannot.

    The series gives e^(2x/32) − 1, and each (u + 1)² − 1 = u(u + 2) then doubles the exponent.
    """
    y = clamp(x, SATURATION) * float32(2 / 32)
    u = float32(1 / 120) + y * (float32(1 / 720) + y * float32(1 / 5040))
    u = y * (ONE + y * (float32(1 / 2) + y * (float32(1 / 6) + y * (float32(1 / 24) + y * u))))
    for _ in range(5):
        u *= u + float32(2)
    return u / (u + float32(2))


@inner
def inputs(model: Model, steps: Steps, rows: ndarray) -> ndarray:
    """Each stacked frame in turn: standardised reals, then one-hot categories."""
    reals, discretes = len(model.shift), len(model.categories) - 1
    width = reals + model.categories[-1]
    frames = steps.real.shape[1] // reals if reals else steps.discrete.shape[1] // discretes
    x = np.zeros((len(rows), frames * width), float32)
    for i, row in enumerate(rows):
        for frame in range(frames):
            for j in range(reals):
                value = (steps.real[row, frame * reals + j] - model.shift[j]) * model.scale[j]
                x[i, frame * width + j] = clamp(value, model.clip)
            for j in range(discretes):
                category = model.categories[j] + steps.discrete[row, frame * discretes + j]
                x[i, frame * width + reals + category] = ONE
    return x


@vectorised
def _layer(buffer: ndarray, layers: ndarray, index: int) -> tuple[ndarray, ndarray]:
    start, inputs, outputs = layers[index, 0], layers[index, 1], layers[index, 2]
    end = start + inputs * outputs
    return buffer[start:end].reshape(inputs, outputs), buffer[end : end + outputs]


@vectorised
def forward(model: Model, layers: ndarray, x: ndarray) -> list[ndarray]:
    """Return what each layer took in, and last the outputs."""
    trace = [x]
    for index in range(len(layers)):
        weight, bias = _layer(model.weights, layers, index)
        x = np.empty((len(x), len(bias)), float32)
        multiply(trace[index], weight, x)
        is_last = index == len(layers) - 1
        for i in range(len(x)):  # a loop for each case, so that each vectorises
            if is_last:
                for j in range(len(bias)):
                    x[i, j] += bias[j]
            elif model.is_tanh:
                for j in range(len(bias)):
                    x[i, j] = tanh(x[i, j] + bias[j])
            else:
                for j in range(len(bias)):
                    x[i, j] = ZERO if x[i, j] + bias[j] < ZERO else x[i, j] + bias[j]
        trace.append(x)
    return trace


@vectorised
def backward(model: Model, layers: ndarray, trace: list[ndarray], slopes: ndarray) -> None:
    """Write the layers' gradients, given the loss's slopes in the outputs."""
    for index in range(len(layers) - 1, -1, -1):
        weight, bias = _layer(model.gradients, layers, index)
        multiply(trace[index].T, slopes, weight)
        for j in range(len(bias)):
            bias[j] = ZERO
        for i in range(len(slopes)):
            for j in range(len(bias)):
                bias[j] += slopes[i, j]
        if index:
            slopes = through(model, layers, index, trace, slopes)


@vectorised
def through(
    model: Model, layers: ndarray, index: int, trace: list[ndarray], slopes: ndarray
) -> ndarray:
    """Carry slopes back through one layer, and through the activation before it."""
    slopes = np.dot(slopes, _layer(model.weights, layers, index)[0].T)
    flat, x = slopes.reshape(slopes.size), trace[index].reshape(slopes.size)
    if index and model.is_tanh:
        for i in range(len(x)):
            flat[i] *= ONE - x[i] * x[i]
    elif index:
        for i in range(len(x)):
            flat[i] *= ONE if x[i] > ZERO else ZERO
    return slopes


@vectorised
def take(array: ndarray, rows: list[int]) -> ndarray:
    taken = np.empty((len(rows), array.shape[1]), float32)
    for i, row in enumerate(rows):
        for j in range(array.shape[1]):
            taken[i, j] = array[row, j]
    return taken
