"""SAC's losses and their gradients, for continuous actions. `algorithms.sac` is the definition."""

import math

from numpy import ndarray

from samedevice.accelerate.kernels.arrays import Columns, Model, Net, Sample
from samedevice.accelerate.kernels.compiling import inner, kernel, vectorised
from samedevice.accelerate.kernels.network import (
    backward,
    backward_layer,
    forward,
    read_actor,
    stage,
)
from samedevice.nn.distributions import LOG_SQRT_TAU, LOG_STD_RANGE

Twins = tuple[Net, Net]


@kernel
def backpropagate(
    model: Model,
    critics: tuple[Twins, Twins],
    replay: Columns,
    sample: Sample,
    normal: ndarray,
    temperature: float,
    results: ndarray,
) -> tuple[float, float, float]:
    """Write the gradients of the actor and the critics. Return their losses and the entropy.

    `critics` are the trained ones and then the targets. `results` gets three numbers for each
    step: its mean absolute error, its target and its log-probability.
    """
    (twins, targets), (now, after, rewards, discounts, weights) = critics, sample
    errors, td_targets, log_probs = results[0], results[1], results[2]
    count, reals, width = len(now), replay.controls.shape[1], model.critic.stages[0, 1]

    read_actor(model, replay, after)
    first, second = _evaluate(model, targets, normal[0], log_probs)
    for i in range(count):
        least = first[i, 0] if first[i, 0] < second[i, 0] else second[i, 0]
        td_targets[i] = rewards[i] + discounts[i] * (least - temperature * log_probs[i])
        errors[i] = 0

    read_actor(model, replay, now)
    first, second = _evaluate(model, twins, normal[1], log_probs)
    outputs, grads = stage(model.actor, model.actor.depth, count)
    value_loss = policy_loss = entropy = 0.0
    for twin, critic in enumerate(twins):
        _input_gradients(critic, first, second, twin)
        (x, input_grads), k = stage(critic, 0, count), 0
        for i in range(count):
            if (first[i, 0] < second[i, 0]) == twin:
                continue
            share = weights[i] / count
            policy_loss += share * (temperature * log_probs[i] - (second if twin else first)[i, 0])
            entropy -= share * log_probs[i]
            for j in range(reals):
                action, log_std = x[i, width + j], outputs[i, reals + j]
                through_q = input_grads[k, width + j] * (1 - action**2)
                grad = share * (2 * temperature * action - through_q)
                is_free = LOG_STD_RANGE[0] <= log_std <= LOG_STD_RANGE[1]
                spread = grad * math.exp(log_std) * normal[1, i, j] - share * temperature
                grads[i, j], grads[i, reals + j] = grad, spread if is_free else 0.0
            k += 1
    backward(model.actor, count)

    for critic in twins:
        x = stage(critic, 0, count)[0]
        for i in range(count):
            for j in range(reals):
                x[i, width + j] = replay.controls[now[i], j]
        values, grads = forward(critic, count)
        for i in range(count):
            error = values[i, 0] - td_targets[i]
            grads[i, 0] = error * weights[i] / count
            value_loss += grads[i, 0] * error / 2
            errors[i] += abs(error) / 2
        backward(critic, count)
    return value_loss, policy_loss, entropy


@inner
def _evaluate(
    model: Model, twins: Twins, normal: ndarray, log_probs: ndarray
) -> tuple[ndarray, ndarray]:
    """Return both values of a = tanh(μ + σ·normal) for the inputs read, and write log π(a)."""
    count, reals = normal.shape
    x, outputs = stage(model.critic, 0, count)[0], forward(model.actor, count)[0]
    first, second, width = stage(twins[0], 0, count)[0], stage(twins[1], 0, count)[0], x.shape[1]
    for i in range(count):
        for j in range(width):
            first[i, j] = second[i, j] = x[i, j]
        log_prob = 0.0
        for j in range(reals):
            log_std = min(max(outputs[i, reals + j], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])
            raw = outputs[i, j] + math.exp(log_std) * normal[i, j]
            log_jacobian = 2 * (math.log(2) - abs(raw) - math.log1p(math.exp(-2 * abs(raw))))
            log_prob -= 0.5 * normal[i, j] ** 2 + log_std + LOG_SQRT_TAU + log_jacobian
            first[i, width + j] = second[i, width + j] = math.tanh(raw)
        log_probs[i] = log_prob
    return forward(twins[0], count)[0], forward(twins[1], count)[0]


@vectorised
def _input_gradients(critic: Net, first: ndarray, second: ndarray, twin: int) -> None:
    """Each row goes back through its lower critic alone, so this one's rows move to the front."""
    own = 0
    for i in range(len(first)):
        if (first[i, 0] < second[i, 0]) != twin:
            for index in range(1, critic.depth):
                seen = stage(critic, index, len(first))[0]
                for j in range(seen.shape[1]):
                    seen[own, j] = seen[i, j]
            stage(critic, critic.depth, len(first))[1][own, 0] = 1
            own += 1
    for index in range(critic.depth - 1 if own else -1, -1, -1):
        backward_layer(critic, index, own)
