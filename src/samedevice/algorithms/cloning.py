"""Behavioural cloning: learning to take the demonstrator's actions."""

from typing import Any

import numpy as np
from torch import Tensor

from samedevice.algorithms.base import Algorithm
from samedevice.algorithms.learnable import Clock
from samedevice.data.rollout import Batch
from samedevice.envs.actions import CHOICES, CONTROLS
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.nn.memory import STATE, plan_sequences
from samedevice.nn.network import Policy
from samedevice.nn.normaliser import Tensors
from samedevice.placement import upload

MINIBATCH = 128


def cloning_loss(policy: Policy, steps: Tensors) -> Tensor:
    """Cross-entropy for choices, and the squared error of the greedy controls.

    The likelihood of controls would also shrink their deviation to nothing, and end exploration.
    """
    head, parts = policy.head, []
    outputs = policy.actor(policy.features(steps).policy)
    if head.scores:
        log_probs = head.by_branch(outputs, steps.get(MASK)).log_softmax(2)
        parts.append(-log_probs.gather(2, steps[CHOICES][:, :, None]).sum((1, 2)))
    if head.reals:
        parts.append((head.choose(outputs, None, {})[CONTROLS] - steps[CONTROLS]).square().sum(1))
    return sum(parts[1:], parts[0]).mean()


class Cloning:
    """Trains an algorithm's policy with the algorithm's own optimizer."""

    def __init__(self, algorithm: Algorithm[Any], demonstrations: Batch) -> None:
        self._algorithm, self._policy = algorithm, algorithm.policy
        observations = {name: array[:-1] for name, array in demonstrations.observations.items()}
        self._steps = {name: a[:, 0] for name, a in (observations | demonstrations.actions).items()}
        self._starts = demonstrations.starts[:-1, 0]
        # With memory a piece begins with its episode, so that its first state is the true one.
        position = np.arange(len(self._starts))
        since_start = position - np.maximum.accumulate(np.where(self._starts, position, 0))
        self._pieces = np.split(position, np.flatnonzero(since_start % MINIBATCH == 0)[1:])
        self.follow_options()

    def follow_options(self) -> None:
        options = self._algorithm.options
        is_needed = options.bc_coef != 0 or options.env_reward != 1
        self._algorithm.amend_loss = self._amended if is_needed else None

    def warm_start(self) -> None:
        algorithm, optimizer = self._algorithm, self._algorithm.optimizer
        with self._policy.learning(repeatable=False):
            for _ in range(algorithm.options.bc_steps):
                optimizer.backpropagate(self._loss())
                algorithm.peers.combine(optimizer.gradients)
                optimizer.step(algorithm.options.bc_learning_rate, None)
        optimizer.forget()

    def _amended(self, loss: Tensor, clock: Clock) -> Tensor:
        options = self._algorithm.options
        if not options.env_reward:  # with no reward, the algorithm's own loss is only noise
            return self._loss()
        return (options.env_reward * loss).add(self._loss(), alpha=clock.read(options.bc_coef))

    def _loss(self) -> Tensor:
        loss = cloning_loss(self._policy, upload(self._minibatch(), self._policy.device))
        self._algorithm.log(bc_loss=loss)
        return loss

    def _minibatch(self) -> Arrays:
        rng, shape = self._algorithm.rng, self._policy.trunk.state_shape
        if shape is None:
            rows = rng.integers(len(self._starts), size=MINIBATCH)
            return {name: array[rows] for name, array in self._steps.items()}
        pieces: list[np.ndarray] = []
        while sum(map(len, pieces)) < MINIBATCH:
            pieces.append(self._pieces[rng.integers(len(self._pieces))])
        rows = np.concatenate(pieces)
        firsts = np.concatenate([piece == piece[0] for piece in pieces])
        memory = {STATE: np.zeros((len(pieces), *shape), np.float32), **plan_sequences(firsts)}
        return {name: array[rows] for name, array in self._steps.items()} | memory
