"""One kind of agent's part in a rollout."""

from functools import cached_property
from typing import Any

import numpy as np

from samedevice.algorithms.batch import Batch, Sampling
from samedevice.envs.layout import Ending, View
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.placement import download, upload
from samedevice.policy.memory import STATE
from samedevice.policy.network import Policy
from samedevice.policy.plain import PlainActor, plain_view
from samedevice.training.actor import Actor


class Lane:
    """Chooses the actions of one kind of agent, and fills its batch."""

    def __init__(self, policy: Policy, view: View) -> None:
        self._policy, self._view = policy, view
        self._model = plain_view(policy)
        self._values = policy.head.kind == "values"
        self.starts = np.ones(len(next(iter(view.observations.values()))), bool)
        self.actor = Actor(policy, len(self.starts))

    @cached_property
    def _plain_actor(self) -> PlainActor | None:
        return self._model and PlainActor(self._model)

    def begin(self, order: Sampling, rng: np.random.Generator, fused: bool) -> Batch:
        steps, rows = shape = order.steps, len(self.starts)
        codec, view = self._policy.spec.actions, self._view
        observations = {
            name: np.empty((steps + 1, *array.shape), array.dtype)
            for name, array in view.observations.items()
        }
        starts, actions = np.zeros((steps + 1, rows), bool), codec.allocate(*shape)
        starts[0] = self.starts
        self._batch = Batch(observations, starts, actions, np.empty(shape), np.zeros(shape, bool))
        if view.present is not None:
            self._batch.present = np.empty(starts.shape, bool)
        self._columns = [(observations[name], array) for name, array in view.observations.items()]
        self.observe(0)

        if self._values:
            noise = codec.draw_epsilon_noise(rng, order.epsilon, *shape)
        else:
            noise = codec.draw_noise(rng, *shape)
        self._order, self._rng, self._by_step = order, rng, observations | noise
        self._kernel = self._plain_actor if fused and not order.random else None
        if self._kernel:
            self._kernel.begin(self._by_step | actions, rows)
        self._lasts: list[Arrays] = []
        return self._batch

    def act(self, t: int) -> Arrays:
        if self._kernel:
            self._kernel.act(t)
            return {name: array[t] for name, array in self._batch.actions.items()}
        now = {name: array[t] for name, array in self._by_step.items()}
        if self._order.random:
            if self.actor.state is not None:  # memory follows a warm-up too
                self.actor.observe(now, self._batch.starts[t])
            actions = self._policy.spec.actions.sample(len(self.starts), now.get(MASK), self._rng)
        else:
            actions = self.actor.act(now, self._batch.starts[t], keep=self._order.estimates)
        for name, array in actions.items():
            self._batch.actions[name][t] = array
        return actions

    def end(self, t: int, ending: Ending) -> None:
        self._batch.starts[t + 1, ending.row] = True
        if ending.last_observation is not None:
            self._batch.truncated[t, ending.row] = True
            self._lasts.append(ending.last_observation)
            self.actor.note_truncation(ending.row)

    def observe(self, t: int) -> None:
        batch = self._batch
        for column, latest in self._columns:
            column[t] = latest
        if batch.present is not None:
            batch.present[t] = self._view.present
            if t:
                batch.starts[t] |= ~batch.present[t - 1]

    def finish(self) -> None:
        batch = self._batch
        self.starts = batch.starts[-1].copy()
        batch.last_observations = _stacked(self._lasts)
        if self._order.estimates and self._kernel is not None:
            self.actor.review(batch, self._kernel)
        self.actor.finish(batch, estimates=self._order.estimates)

    def state(self, copies: int) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]]
        entries = [{"starts": starts} for starts in self.starts.reshape(copies, -1).tolist()]
        if self.actor.state is not None:
            memory = download({STATE: self.actor.state})[STATE]
            for entry, own in zip(entries, np.split(memory, copies), strict=True):
                entry[STATE] = own
        return entries

    def restore(self, entries: list[dict[str, Any]], rebuilt: np.ndarray) -> None:
        self.starts[:] = (np.array([e["starts"] for e in entries]) | ~rebuilt[:, None]).ravel()
        if self.actor.state is not None:
            memory = np.concatenate([entry[STATE] for entry in entries])
            self.actor.state = upload({STATE: memory}, self.actor.device)[STATE]


def _stacked(rows: list[Arrays]) -> Arrays:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]} if rows else {}
