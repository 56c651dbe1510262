"""DQN's loss and its gradient. `algorithms.dqn` is the definition."""

from numpy import ndarray

from samedevice.accelerate.kernels.arrays import Columns, Model, Net, Normalisation, Sample
from samedevice.accelerate.kernels.compiling import inner, kernel
from samedevice.accelerate.kernels.network import ONE, backward, best, clamp, forward, read


@kernel
def backpropagate(
    online: Model, target: Model, replay: Columns, errors: ndarray, sample: Sample, double: bool
) -> float:
    """Write the gradient of the mean Huber loss, and each step's error. Return that loss."""
    now, after, rewards, discounts, weights = sample
    count, normalisation, firsts = len(now), online.normalisation, online.branches
    branches, is_dueling = len(firsts) - 1, online.critic.depth > 0
    centring = branches / firsts[-1] if is_dueling else 0.0
    _fetch(replay.real, after, errors)
    _fetch(replay.real, now, errors)
    _fetch(replay.choices, now, errors)

    scores, bases = _run(target.actor, normalisation, replay, after)[0], errors[:0].reshape(0, 1)
    selecting = _run(online.actor, normalisation, replay, after)[0] if double else scores
    if is_dueling:
        bases = _run(target.critic, normalisation, replay, after)[0]
    for i in range(count):
        future = _base(scores, bases, i, centring) if is_dueling else 0.0
        for k in range(branches):
            future += scores[i, best(selecting[i], replay.mask, after[i], firsts[k], firsts[k + 1])]
        errors[i] = -rewards[i] - discounts[i] * future

    (scores, grads), base_grads, loss = _run(online.actor, normalisation, replay, now), bases, 0.0
    if is_dueling:
        bases, base_grads = _run(online.critic, normalisation, replay, now)
    for i in range(count):
        errors[i] += _base(scores, bases, i, centring) if is_dueling else 0.0
        for k in range(branches):
            errors[i] += scores[i, firsts[k] + replay.choices[now[i], k]]
        clipped = clamp(errors[i], ONE)
        grad = clipped * weights[i] / count
        loss += grad * (errors[i] - 0.5 * clipped)
        for j in range(grads.shape[1]):
            grads[i, j] = -grad * centring
        for k in range(branches):
            grads[i, firsts[k] + replay.choices[now[i], k]] += grad
        if is_dueling:
            base_grads[i, 0] = grad
    backward(online.actor, count)
    backward(online.critic, count)
    return loss


@inner
def _fetch(column: ndarray, rows: ndarray, scratch: ndarray) -> None:
    """Bring scattered rows into the cache. In a loop this short, the waits for them overlap."""
    for i in range(len(rows) if column.size else 0):
        scratch[i] = column[rows[i], 0]


@inner
def _run(
    net: Net, normalisation: Normalisation, replay: Columns, rows: ndarray
) -> tuple[ndarray, ndarray]:
    read(net, normalisation, replay, rows)
    return forward(net, len(rows))


@inner
def _base(scores: ndarray, values: ndarray, i: int, centring: float) -> float:
    """What a dueling network adds to the scores of any action."""
    total = 0.0
    for j in range(scores.shape[1]):
        total += scores[i, j]
    return values[i, 0] - centring * total
