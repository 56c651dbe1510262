"""SAC's losses and their gradients, for continuous actions. `algorithms.sac` is the definition."""

from numpy import ndarray

from samedevice.accelerate.kernels.arrays import Columns, Model, Net, Sample
from samedevice.accelerate.kernels.compiling import inner, kernel, vectorised
from samedevice.accelerate.kernels.critics import share_inputs, squashed_gradient, squashed_sample
from samedevice.accelerate.kernels.network import (
    backward,
    backward_layer,
    forward,
    read_actor,
    stage,
)

Twins = tuple[Net, Net]


@kernel
def backpropagate(
    model: Model,
    critics: tuple[Twins, Twins],
    replay: Columns,
    sample: Sample,
    normal: ndarray,
    temperature: float,
    results: ndarray,
) -> tuple[float, float, float]:
    """Write the gradients of the actor and the critics. Return their losses and the entropy.

    `critics` are the trained ones and then the targets. `results` gets three numbers for each
    step: its mean absolute error, its target and its log-probability.
    """
    (twins, targets), (now, after, rewards, discounts, weights) = critics, sample
    errors, td_targets, log_probs = results[0], results[1], results[2]
    count, reals, width = len(now), replay.controls.shape[1], model.critic.stages[0, 1]

    read_actor(model, replay, after)
    first, second = _evaluate(model, targets, normal[0], log_probs)
    for i in range(count):
        least = first[i, 0] if first[i, 0] < second[i, 0] else second[i, 0]
        td_targets[i] = rewards[i] + discounts[i] * (least - temperature * log_probs[i])
        errors[i] = 0

    read_actor(model, replay, now)
    first, second = _evaluate(model, twins, normal[1], log_probs)
    outputs, grads = stage(model.actor, model.actor.depth, count)
    value_loss = policy_loss = entropy = 0.0
    for twin, critic in enumerate(twins):
        _input_gradients(critic, first, second, twin)
        (x, input_grads), k = stage(critic, 0, count), 0
        for i in range(count):
            if (first[i, 0] < second[i, 0]) == twin:
                continue
            share = weights[i] / count
            policy_loss += share * (temperature * log_probs[i] - (second if twin else first)[i, 0])
            entropy -= share * log_probs[i]
            for j in range(reals):
                slope, action = input_grads[k, width + j], x[i, width + j]
                grads[i, j], grads[i, reals + j] = squashed_gradient(
                    share, temperature, slope, action, outputs[i, reals + j], normal[1, i, j]
                )
            k += 1
    backward(model.actor, count)

    for critic in twins:
        x = stage(critic, 0, count)[0]
        for i in range(count):
            for j in range(reals):
                x[i, width + j] = replay.controls[now[i], j]
        values, grads = forward(critic, count)
        for i in range(count):
            error = values[i, 0] - td_targets[i]
            grads[i, 0] = error * weights[i] / count
            value_loss += grads[i, 0] * error / 2
            errors[i] += abs(error) / 2
        backward(critic, count)
    return value_loss, policy_loss, entropy


@inner
def _evaluate(
    model: Model, twins: Twins, normal: ndarray, log_probs: ndarray
) -> tuple[ndarray, ndarray]:
    """Return both values of a = tanh(μ + σ·normal) for the inputs read, and write log π(a)."""
    squashed_sample(model, twins[0], normal, log_probs)
    count = len(normal)
    share_inputs(twins, count)
    return forward(twins[0], count)[0], forward(twins[1], count)[0]


@vectorised
def _input_gradients(critic: Net, first: ndarray, second: ndarray, twin: int) -> None:
    """Each row goes back through its lower critic alone, so this one's rows move to the front."""
    own = 0
    for i in range(len(first)):
        if (first[i, 0] < second[i, 0]) != twin:
            for index in range(1, critic.depth):
                seen = stage(critic, index, len(first))[0]
                for j in range(seen.shape[1]):
                    seen[own, j] = seen[i, j]
            stage(critic, critic.depth, len(first))[1][own, 0] = 1
            own += 1
    for index in range(critic.depth - 1 if own else -1, -1, -1):
        backward_layer(critic, index, own)
