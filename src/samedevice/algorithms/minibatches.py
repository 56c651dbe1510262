"""Dealing a rollout into minibatches of fixed sizes, with or without memory."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from samedevice.algorithms.learnable import Learnable
from samedevice.data.rollout import Batch
from samedevice.envs.spaces import Arrays
from samedevice.nn.memory import STATE, plan_sequences
from samedevice.nn.normaliser import Tensors
from samedevice.placement import upload

ROWS = "rows"
FIRST_ROWS = "first_rows"


class Minibatches:
    """A rollout on the device. It crosses once, with the order of every epoch."""

    def __init__(
        self,
        batch: Batch,
        targets: Arrays,
        algorithm: Learnable,
        *,
        batch_size: int,
        epochs: int = 1,
        standardise: str | None = None,
    ) -> None:
        """A minibatch holds observations, masks, actions, and the [T, N] `targets` as float32.

        The target named by `standardise` gets mean 0 and deviation 1 in each. Gaps are left out.
        """
        targets = {name: array.astype(np.float32) for name, array in targets.items()}
        observations = {name: array[:-1] for name, array in batch.observations.items()}
        columns = observations | batch.actions | targets
        standardised = columns.pop(standardise).ravel() if standardise else None
        self._columns = list(columns)
        if batch.memory is not None:
            columns[STATE] = batch.memory
        self.arrays = {name: a.reshape(-1, *a.shape[2:]) for name, a in columns.items()}
        self._device, self._peers = algorithm.device, algorithm.peers

        length = None if batch.memory is None else algorithm.options.sequence_length
        self._plans: list[list[tuple[Arrays, float | None]]] = [[] for _ in range(epochs)]
        for plans in self._plans:
            for rows, firsts in deal(batch, batch_size, length, algorithm.rng):
                cuts = np.arange(len(rows)) if firsts is None else np.flatnonzero(firsts)
                own, share = self._peers.part(cuts, len(rows))
                plan = {ROWS: rows[own]}
                if firsts is not None:
                    plan |= {FIRST_ROWS: rows[own][firsts[own]], **plan_sequences(firsts[own])}
                if standardise and standardised is not None:
                    plan[standardise] = _standard(standardised[rows])[own]
                plans.append((plan, share))
        self.most_rows = max((len(p[ROWS]) for plans in self._plans for p, _ in plans), default=0)

    @cached_property
    def _tensors(self) -> Tensors:
        plans = {
            f"{epoch}/{index}/{name}": array
            for epoch, plans in enumerate(self._plans)
            for index, (plan, _) in enumerate(plans)
            for name, array in plan.items()
        }
        return upload(self.arrays | plans, self._device)

    def plans(self, epoch: int) -> Iterator[Arrays]:
        """Each minibatch on the host: its rows of `arrays`, and what is standardised."""
        for plan, share in self._plans[epoch]:
            self._peers.share = share
            yield plan
        self._peers.share = None

    def epoch(self, epoch: int = 0) -> Iterator[Tensors]:
        tensors = self._tensors
        for index, names in enumerate(self.plans(epoch)):
            minibatch = {name: tensors[f"{epoch}/{index}/{name}"] for name in names}
            rows = minibatch.pop(ROWS)
            minibatch |= {name: tensors[name].index_select(0, rows) for name in self._columns}
            if STATE in tensors:
                minibatch[STATE] = tensors[STATE].index_select(0, minibatch.pop(FIRST_ROWS))
            yield minibatch


def _standard(values: np.ndarray) -> np.ndarray:
    if len(values) == 1:
        return values
    centred = values - values.sum() / len(values)
    return centred / np.float32(math.sqrt(centred.dot(centred) / (len(values) - 1)) + 1e-8)


def deal(
    batch: Batch, batch_size: int, sequence_length: int | None, rng: np.random.Generator
) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """Plan one epoch over a [T, N] batch, whose row t·N + n is step t of agent n.

    Return each minibatch's rows. With a `sequence_length` these are pieces of episodes, end to
    end, and flags beside them say where each piece begins.
    """
    starts = batch.starts[:-1]
    every = np.arange(starts.size).reshape(starts.shape)
    steps = batch.without_gaps(every)
    if not (count := len(steps)):
        return []
    # A last minibatch of one row would have no deviation to normalise by.
    cuts = list(range(batch_size, count - 1, batch_size))
    if sequence_length is None:
        return [(rows, None) for rows in np.split(steps[rng.permutation(count)], cuts)]

    by_agent = every.T.ravel() if batch.present is None else every.T[batch.present[:-1].T]
    begins = starts.ravel()[by_agent] | (by_agent < starts.shape[1])
    position = np.arange(count)
    since_begin = position - np.maximum.accumulate(np.where(begins, position, 0))
    begins = since_begin % sequence_length == 0
    sequence = np.cumsum(begins) - 1
    order = np.argsort(rng.permutation(sequence[-1] + 1)[sequence], kind="stable")

    plans: list[tuple[np.ndarray, np.ndarray | None]] = []
    for places in np.split(order, cuts):
        firsts = begins[places]
        firsts[0] = True
        plans.append((by_agent[places], firsts))
    return plans
