"""Choosing actions, as `ActionHead.choose` does."""

import numpy as np
from numpy import ndarray

from samedevice.kernels.arrays import LOG_STD_RANGE, Model, Steps
from samedevice.kernels.compiling import inner, kernel
from samedevice.kernels.layers import forward, inputs


@inner
def best(model: Model, scores: ndarray, mask: ndarray, row: int, branch: int) -> int:
    """Return the output with the highest legal score. It is legal even if the scores are NaN."""
    found = -1
    for j in range(model.branches[branch], model.branches[branch + 1]):
        if (not mask.size or mask[row, j]) and (found < 0 or scores[j] > scores[found]):
            found = j
    return found


@kernel
def act(
    model: Model, steps: Steps, noise: tuple[ndarray, ndarray], kept: ndarray, count: int, step: int
) -> None:
    """Fill in the actions of a step, which is `count` rows, and in `kept` the actor's outputs."""
    at = step * count
    outputs = forward(model, model.actor, inputs(model, steps, np.arange(at, at + count)))[-1]
    (gumbel, normal), scores, reals = noise, model.branches[-1], steps.controls.shape[1]
    for i in range(count):
        row, own = at + i, outputs[i]
        for j in range(len(own)):
            kept[row, j] = own[j]
        for j in range(scores):
            own[j] += gumbel[row, j]
        for k in range(len(model.branches) - 1):
            steps.choices[row, k] = best(model, own, steps.mask, row, k) - model.branches[k]
        for j in range(reals):
            if model.log_std >= 0:
                deviation = np.exp(model.weights[model.log_std + j])
                steps.controls[row, j] = own[scores + j] + deviation * normal[row, j]
            else:
                log_std = min(max(own[scores + reals + j], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])
                steps.controls[row, j] = np.tanh(own[scores + j] + np.exp(log_std) * normal[row, j])


@kernel
def values(model: Model, steps: Steps, count: int) -> ndarray:
    return forward(model, model.critic, inputs(model, steps, np.arange(count)))[-1]
