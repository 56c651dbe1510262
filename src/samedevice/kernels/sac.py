"""SAC's losses and their gradients, for continuous actions. `algorithms.sac` is the definition."""

import math

import numpy as np
from numpy import float32, ndarray

from samedevice.kernels.arrays import LOG_SQRT_TAU, LOG_STD_RANGE, Drawn, Model, Steps
from samedevice.kernels.compiling import inner, kernel
from samedevice.kernels.layers import backward, forward, inputs, take, through

Twins = tuple[ndarray, ndarray]


@kernel
def backpropagate(
    models: tuple[Model, Model],
    critics: tuple[Twins, Twins],
    replay: Steps,
    draw: Drawn,
    normal: ndarray,
    temperature: float,
) -> tuple[float, float, float, ndarray]:
    """Write the gradients of the actor and the critics.

    Return the value loss, the policy loss, the entropy and each step's mean absolute error.
    `models` and `critics` are the trained ones and then the targets.
    """
    (online, target), (now, after, rewards, discounts, weights) = models, draw
    count, reals = len(now), replay.controls.shape[1]

    x = inputs(online, replay, after)
    x, log_probs = _sample(x, forward(online, online.actor, x)[-1], normal[0])
    first, second = forward(target, critics[1][0], x)[-1], forward(target, critics[1][1], x)[-1]
    aims = np.empty(count)
    for i in range(count):
        least = first[i, 0] if first[i, 0] < second[i, 0] else second[i, 0]
        aims[i] = rewards[i] + discounts[i] * (least - temperature * log_probs[i])

    x = inputs(online, replay, now)
    actor, width = forward(online, online.actor, x), x.shape[1]
    x, log_probs = _sample(x, actor[-1], normal[1])
    traces = forward(online, critics[0][0], x), forward(online, critics[0][1], x)
    slopes, policy_loss, entropy = np.empty_like(actor[-1]), 0.0, 0.0
    for twin in range(2):  # each row goes back through its lower critic alone
        own = [i for i in range(count) if (traces[0][-1][i, 0] < traces[1][-1][i, 0]) != twin]
        rises = _input_slopes(online, critics[0][twin], traces[twin], own)
        for k, i in enumerate(own):
            share = weights[i] / count
            policy_loss += share * (temperature * log_probs[i] - traces[twin][-1][i, 0])
            entropy -= share * log_probs[i]
            for j in range(reals):
                action, log_std = x[i, width + j], actor[-1][i, reals + j]
                slope = share * (2 * temperature * action - rises[k, width + j] * (1 - action**2))
                is_free = LOG_STD_RANGE[0] <= log_std <= LOG_STD_RANGE[1]
                spread = slope * math.exp(log_std) * normal[1, i, j] - share * temperature
                slopes[i, j], slopes[i, reals + j] = slope, spread if is_free else 0.0
    backward(online, online.actor, actor, slopes)

    for i in range(count):
        for j in range(reals):
            x[i, width + j] = replay.controls[now[i], j]
    errors, slopes, value_loss = np.zeros(count, float32), np.empty((count, 1), float32), 0.0
    for layers in critics[0]:
        trace = forward(online, layers, x)
        for i in range(count):
            error = trace[-1][i, 0] - aims[i]
            slopes[i, 0] = error * weights[i] / count
            value_loss += slopes[i, 0] * error / 2
            errors[i] += abs(error) / 2
        backward(online, layers, trace, slopes)
    return value_loss, policy_loss, entropy, errors


@inner
def _sample(x: ndarray, outputs: ndarray, normal: ndarray) -> tuple[ndarray, ndarray]:
    """Return the features with a = tanh(μ + σ·normal) beside them, and log π(a)."""
    (count, reals), width = normal.shape, x.shape[1]
    joined, log_probs = np.empty((count, width + reals), float32), np.zeros(count)
    for i in range(count):
        for j in range(width):
            joined[i, j] = x[i, j]
        for j in range(reals):
            log_std = min(max(outputs[i, reals + j], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])
            raw = outputs[i, j] + math.exp(log_std) * normal[i, j]
            log_slope = 2 * (math.log(2) - abs(raw) - math.log1p(math.exp(-2 * abs(raw))))
            log_probs[i] -= 0.5 * normal[i, j] ** 2 + log_std + LOG_SQRT_TAU + log_slope
            joined[i, width + j] = math.tanh(raw)
    return joined, log_probs


@inner
def _input_slopes(model: Model, layers: ndarray, trace: list[ndarray], rows: list[int]) -> ndarray:
    """The slopes of a critic's value in its inputs, for some of the rows that it has seen."""
    slopes, own = np.ones((len(rows), 1), float32), [take(seen, rows) for seen in trace]
    for index in range(len(layers) - 1, -1, -1):
        slopes = through(model, layers, index, own, slopes)
    return slopes
