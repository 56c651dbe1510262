"""PPO's loss and its gradient. `algorithms.ppo` is the definition."""

import numpy as np
from numpy import float32, ndarray

from samedevice.accelerate.kernels.arrays import Columns, LossSettings, Model
from samedevice.accelerate.kernels.compiling import inner, kernel
from samedevice.accelerate.kernels.network import backward, clamp, forward, read, read_actor
from samedevice.nn.distributions import LOG_SQRT_TAU

FORBIDDEN = float32(-1e30)


@kernel
def backpropagate(
    model: Model,
    steps: Columns,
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
    read_actor(model, steps, rows)
    outputs, grads = forward(actor, len(rows))
    share, scores, reals = 1 / len(rows), branches[-1], steps.controls.shape[1]
    log_std = actor.weights[model.log_std : model.log_std + reals]
    log_std_grads = actor.gradients[model.log_std : model.log_std + reals]
    policy_loss = value_loss = entropy = 0.0
    for j in range(reals):
        log_std_grads[j] = -loss.ent_coef
        entropy += log_std[j] + LOG_SQRT_TAU + 0.5

    for i, row in enumerate(rows):
        # Outputs become log-probabilities and standardised actions. `grads` holds probabilities and
        # reciprocal deviations.
        log_prob = 0.0
        for k in range(len(branches) - 1):
            _softmax(outputs[i], grads[i], steps.mask, row, branches[k], branches[k + 1])
            log_prob += outputs[i, branches[k] + steps.choices[row, k]]
        for j in range(reals):
            grads[i, scores + j] = np.exp(-log_std[j])
            standardised = (steps.controls[row, j] - outputs[i, scores + j]) * grads[i, scores + j]
            outputs[i, scores + j] = standardised
            log_prob -= 0.5 * standardised**2 + log_std[j] + LOG_SQRT_TAU

        log_ratios[i] = log_prob - old_log_probs[row]
        ratio = np.exp(log_ratios[i])
        gain, limit = ratio * advantages[i], advantages[i] + abs(advantages[i]) * loss.clip
        policy_loss -= share * (limit if gain > limit else gain)
        # The gradient in this row's log-probability. A clipped gain has none.
        grad = share * (loss.kl_coef * (ratio - 1) - (0 if gain > limit else gain))

        for k in range(len(branches) - 1):
            spread = 0.0
            for j in range(branches[k], branches[k + 1]):
                spread -= grads[i, j] * outputs[i, j]
            entropy += spread * share
            for j in range(branches[k], branches[k + 1]):
                grads[i, j] *= share * loss.ent_coef * (outputs[i, j] + spread) - grad
            grads[i, branches[k] + steps.choices[row, k]] += grad
        for j in range(reals):
            grads[i, scores + j] *= grad * outputs[i, scores + j]
            log_std_grads[j] += grad * (outputs[i, scores + j] ** 2 - 1)
    backward(actor, len(rows))

    if returns.size:
        read(model.critic, model.normalisation, steps, rows)
        values, grads = forward(model.critic, len(rows))
        value_loss = _fit_values(values, grads, rows, returns, old_values, loss)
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
    grads: ndarray,
    rows: ndarray,
    returns: ndarray,
    old: ndarray,
    loss: LossSettings,
) -> float:
    total, clip_range = 0.0, float32(loss.value_clip)
    for i, row in enumerate(rows):
        moved = values[i, 0] - old[row]
        is_clipped = abs(moved) > clip_range
        error = (old[row] + clamp(moved, clip_range) if is_clipped else values[i, 0]) - returns[row]
        grads[i, 0] = 0 if is_clipped else 2 * loss.vf_coef * error / len(rows)
        total += error * error
    return total / len(rows)
