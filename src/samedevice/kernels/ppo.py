"""PPO's loss and its gradient. `algorithms.ppo` is the definition."""

import numpy as np
from numpy import float32, ndarray

from samedevice.kernels.arrays import LOG_SQRT_TAU, LossSettings, Model, Steps
from samedevice.kernels.compiling import inner, kernel
from samedevice.kernels.layers import backward, clamp, forward, read

FORBIDDEN = float32(-1e30)


@kernel
def backpropagate(
    model: Model,
    steps: Steps,
    targets: tuple[ndarray, ndarray, ndarray],
    rows: ndarray,
    advantages: ndarray,
    loss: LossSettings,
    log_ratios: ndarray,
) -> tuple[float, float, float]:
    """Write the gradients and the rows' log ratios. Return the two losses and the entropy.

    `advantages` has an entry for each of `rows`; `targets` have one for each of `steps`.
    """
    (old_log_probs, returns, old_values), actor, branches = targets, model.actor, model.branches
    read(actor, model.reader, steps, rows)
    outputs, slopes = forward(actor, len(rows))
    share, scores, reals = 1 / len(rows), branches[-1], steps.controls.shape[1]
    log_std = actor.weights[model.log_std : model.log_std + reals]
    log_std_slopes = actor.gradients[model.log_std : model.log_std + reals]
    policy_loss = value_loss = entropy = 0.0
    for j in range(reals):
        log_std_slopes[j] = -loss.ent_coef
        entropy += log_std[j] + LOG_SQRT_TAU + 0.5

    for i, row in enumerate(rows):
        # Outputs become log-probabilities and standardised actions. Slopes hold probabilities and
        # reciprocal deviations.
        log_prob = 0.0
        for k in range(len(branches) - 1):
            _softmax(outputs[i], slopes[i], steps.mask, row, branches[k], branches[k + 1])
            log_prob += outputs[i, branches[k] + steps.choices[row, k]]
        for j in range(reals):
            slopes[i, scores + j] = np.exp(-log_std[j])
            standardised = (steps.controls[row, j] - outputs[i, scores + j]) * slopes[i, scores + j]
            outputs[i, scores + j] = standardised
            log_prob -= 0.5 * standardised**2 + log_std[j] + LOG_SQRT_TAU

        log_ratios[i] = log_prob - old_log_probs[row]
        ratio = np.exp(log_ratios[i])
        gain, limit = ratio * advantages[i], advantages[i] + abs(advantages[i]) * loss.clip
        policy_loss -= share * (limit if gain > limit else gain)
        # The loss's slope in this row's log-probability. A clipped gain has none.
        slope = share * (loss.kl_coef * (ratio - 1) - (0 if gain > limit else gain))

        for k in range(len(branches) - 1):
            spread = 0.0
            for j in range(branches[k], branches[k + 1]):
                spread -= slopes[i, j] * outputs[i, j]
            entropy += spread * share
            for j in range(branches[k], branches[k + 1]):
                slopes[i, j] *= share * loss.ent_coef * (outputs[i, j] + spread) - slope
            slopes[i, branches[k] + steps.choices[row, k]] += slope
        for j in range(reals):
            slopes[i, scores + j] *= slope * outputs[i, scores + j]
            log_std_slopes[j] += slope * (outputs[i, scores + j] ** 2 - 1)
    backward(actor, len(rows))

    if returns.size:
        read(model.critic, model.reader, steps, rows)
        values, slopes = forward(model.critic, len(rows))
        value_loss = _fit_values(values, slopes, rows, returns, old_values, loss)
        backward(model.critic, len(rows))
    return policy_loss, value_loss, entropy


@inner
def _softmax(
    logits: ndarray, probs: ndarray, mask: ndarray, row: int, first: int, end: int
) -> None:
    """Turn one branch's logits into log-probabilities, and write its probabilities."""
    peak, total = FORBIDDEN, float32(0)
    for j in range(first, end):
        logits[j] = logits[j] if not mask.size or mask[row, j] else FORBIDDEN
        peak = logits[j] if logits[j] > peak else peak
    for j in range(first, end):
        logits[j] -= peak
        probs[j] = np.exp(logits[j])
        total += probs[j]
    log_total = np.log(total)
    for j in range(first, end):
        logits[j] -= log_total
        probs[j] /= total


@inner
def _fit_values(
    values: ndarray,
    slopes: ndarray,
    rows: ndarray,
    returns: ndarray,
    old: ndarray,
    loss: LossSettings,
) -> float:
    total, reach = 0.0, float32(loss.value_clip)
    for i, row in enumerate(rows):
        moved = values[i, 0] - old[row]
        is_clipped = abs(moved) > reach
        error = (old[row] + clamp(moved, reach) if is_clipped else values[i, 0]) - returns[row]
        slopes[i, 0] = 0 if is_clipped else 2 * loss.vf_coef * error / len(rows)
        total += error * error
    return total / len(rows)
