"""The forward and backward pass of `Normaliser` and `MLP`."""

from numpy import float32, ndarray

from samedevice.kernels.arrays import Net, Reader, Steps
from samedevice.kernels.compiling import inner, vectorised
from samedevice.kernels.products import multiply, multiply_in_blas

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
    """`count` rows of what a layer takes in, and of the slopes in that. Last come the outputs."""
    width, start = net.stages[index, 1], net.stages[index, 2] * net.rows
    end = start + count * width
    return net.values[start:end].reshape(count, width), net.slopes[start:end].reshape(count, width)


@vectorised
def _layer(buffer: ndarray, stages: ndarray, index: int) -> tuple[ndarray, ndarray]:
    start, inputs, outputs = stages[index, 0], stages[index, 1], stages[index + 1, 1]
    end = start + inputs * outputs
    return buffer[start:end].reshape(inputs, outputs), buffer[end : end + outputs]


@inner
def read(net: Net, reader: Reader, steps: Steps, rows: ndarray) -> None:
    """Write the inputs. Each stacked frame in turn: standardised reals, then one-hot categories."""
    x, (shift, scale, clip, categories) = stage(net, 0, len(rows))[0], reader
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


@vectorised
def forward(net: Net, count: int) -> tuple[ndarray, ndarray]:
    """Run the inputs through. Return the outputs, and the room for the loss's slopes in them."""
    x, slopes = stage(net, 0, count)
    for index in range(net.depth):
        weight, bias = _layer(net.weights, net.stages, index)
        inputs, (x, slopes) = x, stage(net, index + 1, count)
        multiply(inputs, weight, x)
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
    return x, slopes


@vectorised
def backward(net: Net, count: int) -> None:
    """Write the layers' gradients, from the slopes in the outputs."""
    for index in range(net.depth - 1, -1, -1):
        weight, bias = _layer(net.gradients, net.stages, index)
        slopes = stage(net, index + 1, count)[1]
        multiply(stage(net, index, count)[0].T, slopes, weight)
        for j in range(len(bias)):
            bias[j] = ZERO
        for i in range(count):
            for j in range(len(bias)):
                bias[j] += slopes[i, j]
        if index:
            through(net, index, count)


@vectorised
def through(net: Net, index: int, count: int) -> None:
    """Carry slopes back through one layer, and through the activation before it."""
    (x, slopes), weight = stage(net, index, count), _layer(net.weights, net.stages, index)[0]
    multiply_in_blas(stage(net, index + 1, count)[1], weight.T, slopes)
    flat, seen = slopes.reshape(x.size), x.reshape(x.size)
    if index and net.is_tanh:
        for i in range(len(flat)):
            flat[i] *= ONE - seen[i] * seen[i]
    elif index:
        for i in range(len(flat)):
            flat[i] *= ONE if seen[i] > ZERO else ZERO
