"""TQC's losses and their gradients. `algorithms.tqc` is the definition."""

from numpy import float32, ndarray

from samedevice.accelerate.kernels.arrays import Columns, Model, Sample
from samedevice.accelerate.kernels.compiling import inner, kernel, vectorised
from samedevice.accelerate.kernels.critics import (
    Critics,
    backward_to_inputs,
    share_inputs,
    squashed_gradient,
    squashed_sample,
    write_replayed,
)
from samedevice.accelerate.kernels.network import (
    ONE,
    ZERO,
    backward,
    clamp,
    forward,
    read_actor,
    stage,
)


@kernel
def backpropagate(
    model: Model,
    critics: tuple[Critics, Critics],
    replay: Columns,
    sample: Sample,
    normal: ndarray,
    temperature: float,
    results: ndarray,
    td_targets: ndarray,
    kept: int,
) -> tuple[float, float, float]:
    """As SAC's. `td_targets` has room for every quantile of each step, of which `kept` count."""
    (trained, targets), (now, after, rewards, discounts, weights) = critics, sample
    errors, log_probs, count, reals = results[0], results[2], len(now), normal.shape[2]
    pooled = td_targets.shape[1]
    quantiles = pooled // len(trained)

    read_actor(model, replay, after)
    squashed_sample(model, targets[0], normal[0], log_probs)
    share_inputs(targets, count)
    for index in range(len(targets)):
        values = forward(targets[index], count)[0]
        for i in range(count):
            for k in range(quantiles):
                td_targets[i, index * quantiles + k] = values[i, k]
    for i in range(count):
        _drop_highest(td_targets[i], kept)
        errors[i] = 0
        for k in range(kept):
            soft_value = td_targets[i, k] - temperature * log_probs[i]
            td_targets[i, k] = rewards[i] + discounts[i] * soft_value
            errors[i] -= td_targets[i, k] / kept

    read_actor(model, replay, now)
    squashed_sample(model, trained[0], normal[1], log_probs)
    share_inputs(trained, count)
    x = stage(trained[0], 0, count)[0]
    outputs, grads = stage(model.actor, model.actor.depth, count)
    value_loss = policy_loss = entropy = 0.0
    for index in range(len(trained)):
        values, slopes = forward(trained[index], count)[0], stage(trained[index], 0, count)[1]
        backward_to_inputs(trained[index], count, 1 / pooled)
        for i in range(count):
            for k in range(quantiles):
                policy_loss -= values[i, k] * weights[i] / (count * pooled)
            for j in range(reals):  # the slopes add up where the means' gradients are to go
                grads[i, j] = slopes[i, j - reals] + (grads[i, j] if index else ZERO)
    for i in range(count):
        share = weights[i] / count
        entropy -= share * log_probs[i]
        for j in range(reals):
            slope, action = grads[i, j], x[i, j - reals]
            grads[i, j], grads[i, reals + j] = squashed_gradient(
                share, temperature, slope, action, outputs[i, reals + j], normal[1, i, j]
            )
    backward(model.actor, count)

    write_replayed(trained[0], replay, now)
    share_inputs(trained, count)
    for critic in trained:
        values, grads = forward(critic, count)
        for i in range(count):
            share = weights[i] / (count * pooled * kept)
            value_loss += share * _regress(values[i], grads[i], td_targets[i, :kept])
            for k in range(quantiles):
                grads[i, k] *= share
                errors[i] += values[i, k] / pooled
        backward(critic, count)
    for i in range(count):
        errors[i] = abs(errors[i])
    return value_loss, policy_loss - temperature * entropy, entropy


@inner
def _drop_highest(values: ndarray, kept: int) -> None:
    """Leave the `kept` lowest at the front. The loss needs them in no order."""
    for last in range(len(values) - 1, kept - 1, -1):
        highest, peak = last, values[last]
        for k in range(last):
            if values[k] > peak:
                highest, peak = k, values[k]
        values[highest] = values[last]


@vectorised
def _regress(quantiles: ndarray, grads: ndarray, targets: ndarray) -> float32:
    """Return the quantile Huber loss, summed over all pairs, and write its gradient."""
    total, spacing = ZERO, float32(1 / len(quantiles))
    for k in range(len(quantiles)):
        level, grad, own = (float32(k) + float32(0.5)) * spacing, ZERO, quantiles[k]
        for m in range(len(targets)):
            error = own - targets[m]
            clipped = clamp(error, ONE)
            slope = clipped * (ONE - level if error > ZERO else level)
            grad += slope
            total += slope * (error - float32(0.5) * clipped)
        grads[k] = grad
    return total
