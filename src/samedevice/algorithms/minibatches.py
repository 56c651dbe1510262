"""Dealing a rollout into minibatches of fixed sizes, with or without memory."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from samedevice.algorithms.base import Algorithm
from samedevice.algorithms.batch import Batch
from samedevice.envs.spaces import Arrays
from samedevice.placement import upload
from samedevice.policy.memory import STATE, plan_sequences
from samedevice.policy.normaliser import Tensors

ROWS = "rows"
FIRST_ROWS = "first_rows"


class Minibatches:
    """A rollout on the device. It crosses once, with the order of every epoch."""

    def __init__(
        self,
        batch: Batch,
        targets: Arrays,
        algorithm: Algorithm,
        *,
        batch_size: int,
        epochs: int = 1,
    ) -> None:
        """A minibatch holds observations, masks, actions, and the [T, N] `targets` as float32."""
        targets = {name: array.astype(np.float32) for name, array in targets.items()}
        observations = {name: array[:-1] for name, array in batch.observations.items()}
        columns = observations | batch.actions | targets
        self._columns = list(columns)
        if batch.memory is not None:
            columns[STATE] = batch.memory
        arrays = {name: array.reshape(-1, *array.shape[2:]) for name, array in columns.items()}

        length = None if batch.memory is None else algorithm.options.sequence_length
        self._plans = [
            deal(batch.starts[:-1], batch_size, length, algorithm.rng) for _ in range(epochs)
        ]
        for epoch, plans in enumerate(self._plans):
            for index, plan in enumerate(plans):
                arrays |= {f"{epoch}/{index}/{name}": array for name, array in plan.items()}
        self._arrays, self._device = arrays, algorithm.policy.device

    @cached_property
    def _tensors(self) -> Tensors:
        return upload(self._arrays, self._device)

    def epoch_on_host(self, epoch: int) -> Iterator[Arrays]:
        """The same minibatches for a kernel, which takes no memory."""
        for plan in self._plans[epoch]:
            yield {name: self._arrays[name].take(plan[ROWS], 0) for name in self._columns}

    def epoch(self, epoch: int = 0) -> Iterator[Tensors]:
        tensors = self._tensors
        for index, names in enumerate(self._plans[epoch]):
            minibatch = {name: tensors[f"{epoch}/{index}/{name}"] for name in names}
            rows = minibatch.pop(ROWS)
            minibatch |= {name: tensors[name].index_select(0, rows) for name in self._columns}
            if STATE in tensors:
                minibatch[STATE] = tensors[STATE].index_select(0, minibatch.pop(FIRST_ROWS))
            yield minibatch


def deal(
    starts: np.ndarray, batch_size: int, sequence_length: int | None, rng: np.random.Generator
) -> list[Arrays]:
    """Plan one epoch over a [T, N] rollout, whose row t·N + n is step t of environment n.

    Each plan has the minibatch's rows. With a `sequence_length` these are pieces of episodes,
    end to end, and the plan also says how to unroll them and where each takes its state from.
    """
    count = starts.size
    # A last minibatch of one row would have no deviation to normalise by.
    cuts = list(range(batch_size, count - 1, batch_size))
    if sequence_length is None:
        return [{ROWS: rows} for rows in np.split(rng.permutation(count), cuts)]

    by_env = np.arange(count).reshape(starts.shape).T.ravel()
    begins = starts.copy()
    begins[0] = True
    begins = begins.T.ravel()
    position = np.arange(count)
    since_begin = position - np.maximum.accumulate(np.where(begins, position, 0))
    begins = since_begin % sequence_length == 0
    sequence = np.cumsum(begins) - 1
    order = np.argsort(rng.permutation(sequence[-1] + 1)[sequence], kind="stable")

    plans = []
    for places in np.split(order, cuts):
        rows, firsts = by_env[places], begins[places]
        firsts[0] = True
        plans.append({ROWS: rows, FIRST_ROWS: rows[firsts], **plan_sequences(firsts)})
    return plans
