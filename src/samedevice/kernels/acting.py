"""Choosing actions, as `ActionHead.choose` does."""

import numpy as np
from numpy import ndarray

from samedevice.kernels.arrays import LOG_STD_RANGE, Model, Steps
from samedevice.kernels.compiling import inner, kernel
from samedevice.kernels.layers import forward, read


@inner
def best(scores: ndarray, mask: ndarray, row: int, first: int, end: int) -> int:
    """Return a branch's output with the highest legal score. It is legal even if they are NaN."""
    found = -1
    for j in range(first, end):
        if (not mask.size or mask[row, j]) and (found < 0 or scores[j] > scores[found]):
            found = j
    return found


@kernel
def act(
    model: Model, steps: Steps, noise: tuple[ndarray, ndarray], kept: ndarray, rows: ndarray, t: int
) -> None:
    """Fill in the actions of `rows[t]`, and in `kept` the actor's outputs."""
    read(model.actor, model.reader, steps, rows[t])
    outputs, branches = forward(model.actor, rows.shape[1])[0], model.branches
    (gumbel, normal), scores, reals = noise, branches[-1], steps.controls.shape[1]
    for i, row in enumerate(rows[t]):
        own = outputs[i]
        for j in range(len(own)):
            kept[row, j] = own[j]
        for j in range(scores):
            own[j] += gumbel[row, j]
        for k in range(len(branches) - 1):
            chosen = best(own, steps.mask, row, branches[k], branches[k + 1])
            steps.choices[row, k] = chosen - branches[k]
        for j in range(reals):
            if model.log_std >= 0:
                deviation = np.exp(model.actor.weights[model.log_std + j])
                steps.controls[row, j] = own[scores + j] + deviation * normal[row, j]
            else:
                log_std = min(max(own[scores + reals + j], LOG_STD_RANGE[0]), LOG_STD_RANGE[1])
                steps.controls[row, j] = np.tanh(own[scores + j] + np.exp(log_std) * normal[row, j])


@kernel
def appraise(model: Model, steps: Steps, rows: ndarray, values: ndarray) -> None:
    """Write the critic's `values` of any number of rows, as many at a time as it has room for."""
    for first in range(0, len(rows), model.critic.rows):
        some = rows[first : first + model.critic.rows]
        read(model.critic, model.reader, steps, some)
        outputs = forward(model.critic, len(some))[0]
        for i, row in enumerate(some):
            values[row] = outputs[i, 0]
