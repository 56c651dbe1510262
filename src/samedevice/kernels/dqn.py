"""DQN's loss and its gradient. `algorithms.dqn` is the definition."""

import numpy as np

from samedevice.envs.actions import CHOICES
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.kernels.policy import PlainPolicy


def next_values(
    online: PlainPolicy, target: PlainPolicy, after: Arrays, double: bool
) -> np.ndarray:
    """The target network's value of the best legal action."""
    x = online.inputs(after)
    scores = target.actor.forward(x)
    best = online.best(online.actor.forward(x) if double else scores, after.get(MASK))
    return _values(target, x, scores, _cells(target, best))


def backpropagate(
    online: PlainPolicy, now: Arrays, targets: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Write the gradient of the mean Huber loss. Return that loss and each step's error."""
    x = online.inputs(now)
    scores, cells = online.actor.forward(x), _cells(online, now[CHOICES])
    errors = _values(online, x, scores, cells) - targets

    clipped = np.maximum(np.minimum(errors, 1.0), -1.0)
    slopes = (clipped if weights is None else clipped * weights) / len(errors)
    gradient = np.zeros(scores.shape, np.float32)
    gradient.put(cells, slopes.repeat(cells.shape[1]))
    if online.critic is not None:
        gradient -= slopes[:, None] * (cells.shape[1] / scores.shape[1])
        online.critic.backward(slopes[:, None])
    online.actor.backward(gradient)
    return np.array(slopes.dot(errors - 0.5 * clipped)), errors


def _cells(policy: PlainPolicy, choices: np.ndarray) -> np.ndarray:
    """Where each choice lies in the flattened scores."""
    width = policy.actions.mask_width
    return choices + policy.actions.offsets + np.arange(0, len(choices) * width, width)[:, None]


def _values(
    policy: PlainPolicy, x: np.ndarray, scores: np.ndarray, cells: np.ndarray
) -> np.ndarray:
    chosen, branches = scores.take(cells), cells.shape[1]
    values = chosen[:, 0] if branches == 1 else chosen.sum(1)
    if policy.critic is None:
        return values
    return values - scores.sum(1) * (branches / scores.shape[1]) + policy.critic.forward(x)[:, 0]
