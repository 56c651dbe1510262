"""DQN's loss and its gradient. `algorithms.dqn` is the definition."""

import numpy as np
from numpy import float32, ndarray

from samedevice.kernels.acting import best
from samedevice.kernels.arrays import Drawn, Model, Steps
from samedevice.kernels.compiling import inner, kernel
from samedevice.kernels.layers import ONE, backward, clamp, forward, inputs


@kernel
def backpropagate(
    online: Model,
    target: Model,
    replay: Steps,
    draw: Drawn,
    double: bool,
) -> tuple[float, ndarray]:
    """Write the gradient of the mean Huber loss. Return that loss and each step's error."""
    now, after, rewards, discounts, weights = draw
    count, branches = len(now), len(online.branches) - 1
    picked = np.empty((count, branches), np.int64)

    x = inputs(online, replay, after)
    scores = forward(target, target.actor, x)[-1]
    judged = forward(online, online.actor, x)[-1] if double else scores
    for i in range(count):
        for k in range(branches):
            picked[i, k] = best(online, judged[i], replay.mask, after[i], k)
    future = _values(target, scores, forward(target, target.critic, x)[-1], picked)

    x = inputs(online, replay, now)
    actor, critic = forward(online, online.actor, x), forward(online, online.critic, x)
    for i in range(count):
        for k in range(branches):
            picked[i, k] = online.branches[k] + replay.choices[now[i], k]
    errors = _values(online, actor[-1], critic[-1], picked)

    slopes, value_slopes, loss = np.empty_like(actor[-1]), np.empty((count, 1), float32), 0.0
    centring = branches / slopes.shape[1] if len(online.critic) else 0.0
    for i in range(count):
        errors[i] -= rewards[i] + discounts[i] * future[i]
        clipped = clamp(errors[i], ONE)
        value_slopes[i, 0] = slope = clipped * weights[i] / count
        loss += slope * (errors[i] - 0.5 * clipped)
        for j in range(slopes.shape[1]):
            slopes[i, j] = -slope * centring
        for k in range(branches):
            slopes[i, picked[i, k]] += slope
    backward(online, online.actor, actor, slopes)
    backward(online, online.critic, critic, value_slopes)
    return loss, errors


@inner
def _values(model: Model, scores: ndarray, state_values: ndarray, picked: ndarray) -> ndarray:
    """Q for the picked outputs. Without a critic, `state_values` is not read."""
    values, centring = np.zeros(len(scores), float32), picked.shape[1] / scores.shape[1]
    for i in range(len(scores)):
        for k in range(picked.shape[1]):
            values[i] += scores[i, picked[i, k]]
        if len(model.critic):
            total = 0.0
            for j in range(scores.shape[1]):
                total += scores[i, j]
            values[i] += state_values[i, 0] - centring * total
    return values
