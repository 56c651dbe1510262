"""The forward and backward pass of `Normaliser` and `MLP`, and `ActionHead.choose`."""

import numpy as np
from numpy import float32, ndarray

from samedevice.accelerate.kernels.arrays import Columns, Model, Net, Normalisation
from samedevice.accelerate.kernels.compiling import inner, kernel, vectorised
from samedevice.accelerate.kernels.products import multiply, multiply_transposed
from samedevice.nn.distributions import LOG_STD_RANGE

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


@vectorised
def stage(net: Net, index: int, count: int) -> tuple[ndarray, ndarray]:
    """[count, width] of a layer's inputs, and of their gradients. Last come the outputs."""
    width, start = net.stages[index, 1], 2 * net.stages[index, 2] * net.rows
    values, grads = net.scratch[start:], net.scratch[start + net.rows * width :]
    size = count * width
    return values[:size].reshape(count, width), grads[:size].reshape(count, width)


@vectorised
def _layer(buffer: ndarray, stages: ndarray, index: int) -> tuple[ndarray, ndarray]:
    start, inputs, outputs = stages[index, 0], stages[index, 1], stages[index + 1, 1]
    end = start + inputs * outputs
    return buffer[start:end].reshape(outputs, inputs), buffer[end : end + outputs]


@inner
def read(net: Net, normalisation: Normalisation, steps: Columns, rows: ndarray) -> None:
    """Write the inputs. Each stacked frame in turn: standardised reals, then one-hot categories."""
    x, (shift, scale, clip, categories) = stage(net, 0, len(rows))[0], normalisation
    reals, discretes = len(shift), len(categories) - 1
    width = reals + categories[-1]
    frames = steps.real.shape[1] // reals if reals else steps.discrete.shape[1] // discretes
    for i, row in enumerate(rows):
        for frame in range(frames):
            for j in range(reals):
                value = (steps.real[row, frame * reals + j] - shift[j]) * scale[j]
                x[i, frame * width + j] = clamp(value, clip)
            for j in range(reals, width):
                x[i, frame * width + j] = ZERO
            for j in range(discretes):
                category = categories[j] + steps.discrete[row, frame * discretes + j]
                x[i, frame * width + reals + category] = ONE


@inner
def read_actor(model: Model, steps: Columns, rows: ndarray) -> None:
    """Write the actor's inputs. With critic-only keys they are picked from the critic's."""
    columns = model.actor_columns
    read(model.critic if columns.size else model.actor, model.normalisation, steps, rows)
    if columns.size:
        x, whole = stage(model.actor, 0, len(rows))[0], stage(model.critic, 0, len(rows))[0]
        for i in range(len(rows)):
            for j in range(len(columns)):
                x[i, j] = whole[i, columns[j]]


@vectorised
def forward(net: Net, count: int) -> tuple[ndarray, ndarray]:
    """Run the inputs through. Return the outputs, and the memory for their gradients."""
    x, grads = stage(net, 0, count)
    spare = net.scratch[2 * (net.stages[net.depth, 1] + net.stages[net.depth, 2]) * net.rows :]
    for index in range(net.depth):
        weight, bias = _layer(net.weights, net.stages, index)
        inputs, (x, grads) = x, stage(net, index + 1, count)
        multiply_transposed(inputs, weight, x, spare)
        for i in range(count):  # a loop for each case, so that each vectorises
            if index == net.depth - 1:
                for j in range(len(bias)):
                    x[i, j] += bias[j]
            elif net.is_tanh:
                for j in range(len(bias)):
                    x[i, j] = tanh(x[i, j] + bias[j])
            else:
                for j in range(len(bias)):
                    x[i, j] = ZERO if x[i, j] + bias[j] < ZERO else x[i, j] + bias[j]
    return x, grads


@vectorised
def backward(net: Net, count: int) -> None:
    """Write the layers' gradients, from those of the outputs."""
    for index in range(net.depth - 1, -1, -1):
        weight, bias = _layer(net.gradients, net.stages, index)
        grads = stage(net, index + 1, count)[1]
        multiply(grads.T, stage(net, index, count)[0], weight)
        for j in range(len(bias)):
            bias[j] = ZERO
        for i in range(count):
            for j in range(len(bias)):
                bias[j] += grads[i, j]
        if index:
            backward_layer(net, index, count)


@vectorised
def backward_layer(net: Net, index: int, count: int) -> None:
    """Carry gradients back through one layer, and through the activation before it."""
    (x, grads), weight = stage(net, index, count), _layer(net.weights, net.stages, index)[0]
    multiply(stage(net, index + 1, count)[1], weight, grads)
    flat, seen = grads.reshape(x.size), x.reshape(x.size)
    if index and net.is_tanh:
        for i in range(len(flat)):
            flat[i] *= ONE - seen[i] * seen[i]
    elif index:
        for i in range(len(flat)):
            flat[i] *= ONE if seen[i] > ZERO else ZERO


@inner
def best(scores: ndarray, mask: ndarray, row: int, first: int, end: int) -> int:
    """Return a branch's output with the highest legal score. It is legal even if they are NaN."""
    found = -1
    for j in range(first, end):
        if (not mask.size or mask[row, j]) and (found < 0 or scores[j] > scores[found]):
            found = j
    return found


@kernel
def act(model: Model, steps: Columns, gumbel: ndarray, normal: ndarray, rows: ndarray) -> None:
    """Fill in the actions of `rows`. The inputs and the outputs stay in the actor's scratch."""
    read_actor(model, steps, rows)
    (outputs, noisy), branches = forward(model.actor, len(rows)), model.branches
    scores, reals = branches[-1], steps.controls.shape[1]
    for row in range(len(rows)):
        own = outputs[row]
        for j in range(scores):
            noisy[row, j] = own[j] + gumbel[row, j]
        for k in range(len(branches) - 1):
            chosen = best(noisy[row], steps.mask, row, branches[k], branches[k + 1])
            steps.choices[row, k] = chosen - branches[k]
        for j in range(reals):
            if model.log_std >= 0:
                deviation = np.exp(model.actor.weights[model.log_std + j])
                steps.controls[row, j] = own[scores + j] + deviation * normal[row, j]
            elif len(own) == reals:  # a deterministic policy
                steps.controls[row, j] = clamp(np.tanh(own[j]) + normal[row, j], ONE)
            else:
                log_std = min(max(own[scores + reals + j], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])
                steps.controls[row, j] = np.tanh(own[scores + j] + np.exp(log_std) * normal[row, j])
