"""TD3's losses and their gradients. `algorithms.td3` is the definition."""

import numpy as np
from numpy import ndarray

from samedevice.accelerate.kernels.arrays import Columns, Model, Sample
from samedevice.accelerate.kernels.compiling import kernel
from samedevice.accelerate.kernels.critics import (
    Critics,
    backward_to_inputs,
    share_inputs,
    write_features,
    write_replayed,
)
from samedevice.accelerate.kernels.network import ONE, backward, clamp, forward, read_actor, stage


@kernel
def backpropagate(
    model: Model,
    target: Model,
    critics: tuple[Critics, Critics],
    replay: Columns,
    results: ndarray,
    sample: Sample,
    noise: ndarray,
    trains_actor: bool,
) -> tuple[float, float]:
    """Write the critics' gradients and, if it `trains_actor`, the actor's. Return their losses.

    `critics` are the trained ones and then the targets. `noise` is scaled and clipped already.
    `results` gets each step's mean absolute error, and its target.
    """
    (trained, targets), (now, after, rewards, discounts, weights) = critics, sample
    errors, td_targets, (count, reals) = results[0], results[1], noise.shape

    read_actor(target, replay, after)
    write_features(target, targets[0], count)
    x, outputs = stage(targets[0], 0, count)[0], forward(target.actor, count)[0]
    for i in range(count):
        for j in range(reals):
            x[i, j - reals] = clamp(np.tanh(outputs[i, j]) + noise[i, j], ONE)
    share_inputs(targets, count)
    for index in range(len(targets)):
        values = forward(targets[index], count)[0]
        for i in range(count):
            if index == 0 or values[i, 0] < td_targets[i]:
                td_targets[i] = values[i, 0]
    for i in range(count):
        td_targets[i], errors[i] = rewards[i] + discounts[i] * td_targets[i], 0

    read_actor(model, replay, now)
    write_features(model, trained[0], count)
    x, slopes = stage(trained[0], 0, count)
    value_loss = policy_loss = 0.0
    if trains_actor:
        outputs, grads = forward(model.actor, count)
        for i in range(count):
            for j in range(reals):
                x[i, j - reals] = np.tanh(outputs[i, j])
        values = forward(trained[0], count)[0]
        backward_to_inputs(trained[0], count, 1.0)
        for i in range(count):
            policy_loss -= values[i, 0] * weights[i] / count
            for j in range(reals):
                grads[i, j] = slopes[i, j - reals] * (x[i, j - reals] ** 2 - 1) * weights[i] / count
        backward(model.actor, count)

    write_replayed(trained[0], replay, now)
    share_inputs(trained, count)
    for critic in trained:
        values, grads = forward(critic, count)
        for i in range(count):
            error = values[i, 0] - td_targets[i]
            grads[i, 0] = 2 * error * weights[i] / (count * len(trained))
            value_loss += grads[i, 0] * error / 2
            errors[i] += abs(error) / len(trained)
        backward(critic, count)
    return value_loss, policy_loss
