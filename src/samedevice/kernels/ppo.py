"""PPO's loss and its gradient. `algorithms.ppo` is the definition."""

import math

import numpy as np
from numpy import float32, ndarray

from samedevice.kernels.arrays import LOG_SQRT_TAU, LossSettings, Model, Steps
from samedevice.kernels.compiling import inner, kernel
from samedevice.kernels.layers import backward, clamp, forward, inputs

FORBIDDEN = float32(-1e30)


@kernel
def backpropagate(
    model: Model,
    steps: Steps,
    targets: tuple[ndarray, ndarray, ndarray],
    rows: ndarray,
    advantages: ndarray,
    loss: LossSettings,
) -> tuple[float, float, float, ndarray]:
    """Write the gradients. Return the policy loss, value loss, entropy and the rows' log ratios.

    `advantages` has an entry for each of `rows`; `targets` have one for each of `steps`.
    """
    old_log_probs, returns, old_values = targets
    x, share = inputs(model, steps, rows), 1 / len(rows)
    trace = forward(model, model.actor, x)
    outputs, scores, reals = trace[-1], model.branches[-1], steps.controls.shape[1]
    slopes, log_ratios = np.empty_like(outputs), np.empty(len(rows), float32)
    log_std = model.weights[model.log_std : model.log_std + reals]
    log_std_slopes = model.gradients[model.log_std : model.log_std + reals]
    entropies, precisions = np.empty(len(model.branches) - 1), np.empty(reals)
    policy_loss = entropy = 0.0
    for j in range(reals):
        precisions[j], log_std_slopes[j] = math.exp(-log_std[j]), -loss.ent_coef
        entropy += log_std[j] + LOG_SQRT_TAU + 0.5

    for i, row in enumerate(rows):
        # Outputs become log-probabilities and standardised actions. Slopes hold probabilities.
        log_prob = 0.0
        for k in range(len(entropies)):
            entropies[k] = _softmax(outputs, slopes, i, steps.mask, row, model.branches, k)
            entropy += entropies[k] * share
            log_prob += outputs[i, model.branches[k] + steps.choices[row, k]]
        for j in range(reals):
            standardised = (steps.controls[row, j] - outputs[i, scores + j]) * precisions[j]
            outputs[i, scores + j] = standardised
            log_prob -= 0.5 * standardised**2 + log_std[j] + LOG_SQRT_TAU

        log_ratios[i] = log_prob - old_log_probs[row]
        ratio = np.exp(log_ratios[i])
        gain, limit = ratio * advantages[i], advantages[i] + abs(advantages[i]) * loss.clip
        policy_loss -= share * (limit if gain > limit else gain)
        # The loss's slope in this row's log-probability. A clipped gain has none.
        slope = share * (loss.kl_coef * (ratio - 1) - (0 if gain > limit else gain))

        for k in range(len(entropies)):
            for j in range(model.branches[k], model.branches[k + 1]):
                slopes[i, j] *= share * loss.ent_coef * (outputs[i, j] + entropies[k]) - slope
            slopes[i, model.branches[k] + steps.choices[row, k]] += slope
        for j in range(reals):
            slopes[i, scores + j] = slope * outputs[i, scores + j] * precisions[j]
            log_std_slopes[j] += slope * (outputs[i, scores + j] ** 2 - 1)

    backward(model, model.actor, trace, slopes)
    value_loss = _fit_values(model, x, rows, returns, old_values, loss) if returns.size else 0.0
    return policy_loss, value_loss, entropy, log_ratios


@inner
def _softmax(
    logits: ndarray, probs: ndarray, i: int, mask: ndarray, row: int, branches: ndarray, k: int
) -> float:
    """Turn one branch's logits into log-probabilities, and return its entropy."""
    peak, total, entropy = FORBIDDEN, float32(0), 0.0
    for j in range(branches[k], branches[k + 1]):
        logits[i, j] = logits[i, j] if not mask.size or mask[row, j] else FORBIDDEN
        peak = max(peak, logits[i, j])
    for j in range(branches[k], branches[k + 1]):
        logits[i, j] -= peak
        probs[i, j] = np.exp(logits[i, j])
        total += probs[i, j]
    log_total = np.log(total)
    for j in range(branches[k], branches[k + 1]):
        logits[i, j] -= log_total
        probs[i, j] /= total
        entropy -= probs[i, j] * logits[i, j]
    return entropy


@inner
def _fit_values(
    model: Model, x: ndarray, rows: ndarray, returns: ndarray, old: ndarray, loss: LossSettings
) -> float:
    trace = forward(model, model.critic, x)
    values, total, reach = trace[-1], 0.0, float32(loss.value_clip)
    slopes = np.empty_like(values)
    for i, row in enumerate(rows):
        moved = values[i, 0] - old[row]
        is_clipped = abs(moved) > reach
        error = (old[row] + clamp(moved, reach) if is_clipped else values[i, 0]) - returns[row]
        slopes[i, 0] = 0 if is_clipped else 2 * loss.vf_coef * error / len(rows)
        total += error * error
    backward(model, model.critic, trace, slopes)
    return total / len(rows)
