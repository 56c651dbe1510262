"""What the kernels of SAC, TD3 and TQC share. A critic's inputs are features and then controls."""

import math

from numpy import ndarray

from samedevice.accelerate.kernels.arrays import Columns, Model, Net
from samedevice.accelerate.kernels.compiling import inner
from samedevice.accelerate.kernels.network import backward_layer, forward, stage
from samedevice.nn.distributions import LOG_SQRT_TAU, LOG_STD_RANGE

Critics = tuple[Net, ...]


@inner
def write_features(model: Model, critic: Net, count: int) -> None:
    """Give a critic the observations that `read_actor` has read."""
    x, inputs = stage(model.critic, 0, count)[0], stage(critic, 0, count)[0]
    for i in range(count):
        for j in range(x.shape[1]):
            inputs[i, j] = x[i, j]


@inner
def write_replayed(critic: Net, replay: Columns, rows: ndarray) -> None:
    """Give a critic the controls that were taken."""
    inputs, reals = stage(critic, 0, len(rows))[0], replay.controls.shape[1]
    for i, row in enumerate(rows):
        for j in range(reals):
            inputs[i, j - reals] = replay.controls[row, j]


@inner
def share_inputs(critics: Critics, count: int) -> None:
    """Copy the first critic's inputs to the others."""
    first = stage(critics[0], 0, count)[0]
    for index in range(1, len(critics)):
        inputs = stage(critics[index], 0, count)[0]
        for i in range(count):
            for j in range(first.shape[1]):
                inputs[i, j] = first[i, j]


@inner
def backward_to_inputs(critic: Net, count: int, output_gradient: float) -> None:
    """After a forward pass, carry one gradient back from every output to the inputs."""
    grads = stage(critic, critic.depth, count)[1]
    for i in range(count):
        for j in range(grads.shape[1]):
            grads[i, j] = output_gradient
    for index in range(critic.depth - 1, -1, -1):
        backward_layer(critic, index, count)


@inner
def squashed_sample(model: Model, critic: Net, normal: ndarray, log_probs: ndarray) -> None:
    """Give a critic the observations read and a = tanh(μ + σ·normal), and write log π(a)."""
    count, reals = normal.shape
    write_features(model, critic, count)
    inputs, outputs = stage(critic, 0, count)[0], forward(model.actor, count)[0]
    for i in range(count):
        log_prob = 0.0
        for j in range(reals):
            log_std = min(max(outputs[i, reals + j], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])
            raw = outputs[i, j] + math.exp(log_std) * normal[i, j]
            log_jacobian = 2 * (math.log(2) - abs(raw) - math.log1p(math.exp(-2 * abs(raw))))
            log_prob -= 0.5 * normal[i, j] ** 2 + log_std + LOG_SQRT_TAU + log_jacobian
            inputs[i, j - reals] = math.tanh(raw)
        log_probs[i] = log_prob


@inner
def squashed_gradient(
    share: float, temperature: float, slope: float, action: float, log_std: float, normal: float
) -> tuple[float, float]:
    """Of share · (temperature · log π(a) − Q) in one mean and log deviation. `slope` is ∂Q/∂a."""
    grad = share * (2 * temperature * action - slope * (1 - action**2))
    is_free = LOG_STD_RANGE[0] <= log_std <= LOG_STD_RANGE[1]
    return grad, grad * math.exp(log_std) * normal - share * temperature if is_free else 0.0
