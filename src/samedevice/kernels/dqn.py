"""DQN's loss and its gradient. `algorithms.dqn` is the definition."""

from numpy import ndarray

from samedevice.kernels.acting import best
from samedevice.kernels.arrays import Drawn, Model, Net, Reader, Steps
from samedevice.kernels.compiling import inner, kernel
from samedevice.kernels.layers import ONE, backward, clamp, forward, read


@kernel
def backpropagate(
    online: Model, target: Model, replay: Steps, errors: ndarray, draw: Drawn, double: bool
) -> float:
    """Write the gradient of the mean Huber loss, and each step's error. Return that loss."""
    now, after, rewards, discounts, weights = draw
    count, reader, firsts = len(now), online.reader, online.branches
    branches, is_dueling = len(firsts) - 1, online.critic.depth > 0
    centring = branches / firsts[-1] if is_dueling else 0.0
    _fetch(replay.real, after, errors)
    _fetch(replay.real, now, errors)
    _fetch(replay.choices, now, errors)

    scores, bases = _run(target.actor, reader, replay, after)[0], errors[:0].reshape(0, 1)
    judged = _run(online.actor, reader, replay, after)[0] if double else scores
    if is_dueling:
        bases = _run(target.critic, reader, replay, after)[0]
    for i in range(count):
        future = _base(scores, bases, i, centring) if is_dueling else 0.0
        for k in range(branches):
            future += scores[i, best(judged[i], replay.mask, after[i], firsts[k], firsts[k + 1])]
        errors[i] = -rewards[i] - discounts[i] * future

    (scores, slopes), base_slopes, loss = _run(online.actor, reader, replay, now), bases, 0.0
    if is_dueling:
        bases, base_slopes = _run(online.critic, reader, replay, now)
    for i in range(count):
        errors[i] += _base(scores, bases, i, centring) if is_dueling else 0.0
        for k in range(branches):
            errors[i] += scores[i, firsts[k] + replay.choices[now[i], k]]
        clipped = clamp(errors[i], ONE)
        slope = clipped * weights[i] / count
        loss += slope * (errors[i] - 0.5 * clipped)
        for j in range(slopes.shape[1]):
            slopes[i, j] = -slope * centring
        for k in range(branches):
            slopes[i, firsts[k] + replay.choices[now[i], k]] += slope
        if is_dueling:
            base_slopes[i, 0] = slope
    backward(online.actor, count)
    backward(online.critic, count)
    return loss


@inner
def _fetch(column: ndarray, rows: ndarray, scratch: ndarray) -> None:
    """Bring scattered rows into the cache. In a loop this short, the waits for them overlap."""
    for i in range(len(rows) if column.size else 0):
        scratch[i] = column[rows[i], 0]


@inner
def _run(net: Net, reader: Reader, replay: Steps, rows: ndarray) -> tuple[ndarray, ndarray]:
    read(net, reader, replay, rows)
    return forward(net, len(rows))


@inner
def _base(scores: ndarray, values: ndarray, i: int, centring: float) -> float:
    """What a dueling network adds to the scores of any action."""
    total = 0.0
    for j in range(scores.shape[1]):
        total += scores[i, j]
    return values[i, 0] - centring * total
