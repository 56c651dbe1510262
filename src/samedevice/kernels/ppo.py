"""PPO's loss and its gradient. `algorithms.ppo` is the definition."""

import math
from typing import NamedTuple

import numpy as np

from samedevice.envs.actions import CHOICES, CONTROLS
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.kernels.policy import PlainPolicy

FORBIDDEN = np.float32(-1e30)
LOG_SQRT_TAU = 0.5 * math.log(math.tau)


class LossSettings(NamedTuple):
    """PPO's options as they stand at one moment of the run."""

    clip: float
    value_clip: float | None
    vf_coef: float
    ent_coef: float
    kl_coef: float


def backpropagate(policy: PlainPolicy, rows: Arrays, loss: LossSettings) -> Arrays:
    """Write the gradients. Return the parts of the loss, and the log of each row's ratio."""
    x = policy.inputs(rows)
    outputs = policy.actor.forward(x)
    parts = _parts(policy, outputs, rows)
    log_ratio = sum(part.log_prob for part in parts) - rows["old_log_probs"]

    advantages = rows["advantages"]
    ratio = np.exp(log_ratio)
    gain = ratio * advantages
    surrogate = np.minimum(gain, ratio.clip(1 - loss.clip, 1 + loss.clip) * advantages)
    # The loss's slope in each row's log-probability. A row that is clipped has none.
    slopes = (loss.kl_coef * (ratio - 1) - gain * (gain == surrogate)) / len(x)
    gradients = [part.gradient(slopes, loss.ent_coef) for part in parts]
    policy.actor.backward(gradients[0] if len(parts) == 1 else np.concatenate(gradients, 1))

    value = {"value_loss": _backpropagate_values(policy, x, rows, loss)} if policy.critic else {}
    return value | {
        "log_ratio": log_ratio,
        "policy_loss": np.array(-surrogate.sum() / len(x)),
        "entropy": np.array(sum(part.entropy for part in parts), np.float32),
    }


def _backpropagate_values(
    policy: PlainPolicy, x: np.ndarray, rows: Arrays, loss: LossSettings
) -> np.ndarray:
    assert policy.critic is not None
    values = policy.critic.forward(x)[:, 0]
    slopes = errors = values - rows["returns"]
    if loss.value_clip is not None:
        moved = values - rows["old_values"]
        errors = (
            rows["old_values"] + moved.clip(-loss.value_clip, loss.value_clip) - rows["returns"]
        )
        slopes = errors * (np.abs(moved) <= loss.value_clip)
    policy.critic.backward(slopes[:, None] * (2 * loss.vf_coef / len(x)))
    return np.array(errors.dot(errors) / len(x))


class _Branch:
    """A masked categorical distribution. Its arrays are [choices, B], which sums fastest."""

    def __init__(self, logits: np.ndarray, mask: np.ndarray | None, chosen: np.ndarray) -> None:
        logits = (logits if mask is None else np.where(mask, logits, FORBIDDEN)).T.copy()
        logits -= logits.max(0)
        self._probs = np.exp(logits)
        total = self._probs.sum(0)
        self._probs /= total
        self._log_probs = logits - np.log(total)
        self._taken = chosen, np.arange(len(chosen))
        self._entropies = -(self._probs * self._log_probs).sum(0)
        self.log_prob = self._log_probs[self._taken]
        self.entropy = self._entropies.sum() / len(chosen)

    def gradient(self, slopes: np.ndarray, ent_coef: float) -> np.ndarray:
        gradient = self._probs * -slopes
        gradient[self._taken] += slopes
        if ent_coef:
            gradient += self._probs * (self._log_probs + self._entropies) * (ent_coef / len(slopes))
        return gradient.T


class _Gaussian:
    def __init__(self, policy: PlainPolicy, means: np.ndarray, taken: np.ndarray) -> None:
        assert policy.log_std is not None
        log_std, self._log_std_gradient = policy.log_std
        self._precision = np.exp(-log_std)
        self._standardised = (taken - means) * self._precision
        constant = log_std.sum() + len(log_std) * LOG_SQRT_TAU
        self.log_prob = -0.5 * np.square(self._standardised).sum(1) - constant
        self.entropy = constant + 0.5 * len(log_std)

    def gradient(self, slopes: np.ndarray, ent_coef: float) -> np.ndarray:
        self._log_std_gradient[:] = slopes.dot(np.square(self._standardised) - 1) - ent_coef
        return self._standardised * self._precision * slopes[:, None]


def _parts(policy: PlainPolicy, outputs: np.ndarray, rows: Arrays) -> list[_Branch | _Gaussian]:
    """The independent parts of an action, in the order of the outputs."""
    mask = rows.get(MASK)
    parts: list[_Branch | _Gaussian] = [
        _Branch(outputs[:, at], None if mask is None else mask[:, at], rows[CHOICES][:, index])
        for index, at in enumerate(policy.branches)
    ]
    if CONTROLS in rows:
        parts.append(_Gaussian(policy, outputs[:, policy.actions.mask_width :], rows[CONTROLS]))
    return parts
