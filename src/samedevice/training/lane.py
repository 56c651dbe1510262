"""One kind of agent's part in a rollout."""

from collections.abc import Callable
from typing import Any

import numpy as np

from samedevice.data.rollout import Batch, Sampling
from samedevice.envs.base import EpisodeEnd, View
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.nn.memory import STATE
from samedevice.nn.network import Policy
from samedevice.nn.plain import PlainActor, plain_view
from samedevice.training.actor import Actor
from samedevice.training.estimates import add_estimates, add_kernels_estimates


class Lane:
    """Chooses the actions of one kind of agent, and fills its batch."""

    act: Callable[[int], None]
    """Fills in the actions of a step. `begin` decides how."""

    def __init__(self, policy: Policy, view: View) -> None:
        self._policy, self._view = policy, view
        self.starts = np.ones(len(next(iter(view.observations.values()))), bool)
        self._actor = Actor(policy, len(self.starts))
        model = plain_view(policy)
        self._plain_actor = model and PlainActor(model, len(self.starts))

    def begin(self, order: Sampling, rng: np.random.Generator, fused: bool) -> Batch:
        steps, rows = shape = order.steps, len(self.starts)
        spec, view = self._policy.spec, self._view
        observations = {
            name: np.empty((steps + 1, *array.shape), array.dtype)
            for name, array in view.observations.items()
        }
        starts, actions = np.zeros((steps + 1, rows), bool), spec.actions.allocate(*shape)
        starts[0] = self.starts
        self._batch = Batch(observations, starts, actions, np.empty(shape), np.zeros(shape, bool))
        if view.present is not None:
            self._batch.present = np.empty(starts.shape, bool)
        self._columns = [(observations[name], array) for name, array in view.observations.items()]
        self.observe(0)

        if spec.head == "values":
            noise = spec.actions.draw_epsilon_noise(rng, order.epsilon, *shape)
        else:
            noise = spec.actions.draw_noise(rng, *shape)
        self._order, self._rng = order, rng
        self._kernel = self._plain_actor if fused and not order.random else None
        if self._kernel:
            self.act = self._kernel.begin(observations | noise | actions)
        else:
            self._actor.begin(self._batch, noise, estimates=order.estimates)
            self.act = self._act_at_random if order.random else self._actor.act
        self._lasts: list[Arrays] = []
        return self._batch

    def actions(self) -> list[Arrays]:
        """Views of each step's actions."""
        steps: list[Arrays] = [{} for _ in range(self._order.steps)]
        for name, array in self._batch.actions.items():
            for step, view in zip(steps, array, strict=True):
                step[name] = view
        return steps

    def _act_at_random(self, t: int) -> None:
        batch = self._batch
        if batch.memory is not None:  # which follows a warm-up too
            self._actor.act(t)
        mask = batch.observations[MASK][t] if MASK in batch.observations else None
        drawn = self._policy.spec.actions.sample(len(self.starts), mask, self._rng)
        for name, array in drawn.items():
            batch.actions[name][t] = array

    def end(self, t: int, ending: EpisodeEnd) -> None:
        self._batch.starts[t + 1, ending.row] = True
        if ending.final_observation is not None:
            self._batch.truncated[t, ending.row] = True
            self._lasts.append(ending.final_observation)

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
        if self._order.estimates and self._kernel:
            add_kernels_estimates(self._policy, batch, self._kernel)
        elif self._order.estimates:
            add_estimates(self._policy, batch, self._actor)

    def state(self, copies: int) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]]
        entries = [{"starts": starts} for starts in self.starts.reshape(copies, -1).tolist()]
        if self._actor.state is not None:
            for entry, own in zip(entries, np.split(self._actor.state, copies), strict=True):
                entry[STATE] = own
        return entries

    def restore(self, entries: list[dict[str, Any]], rebuilt: np.ndarray) -> None:
        self.starts[:] = (np.array([e["starts"] for e in entries]) | ~rebuilt[:, None]).ravel()
        if self._actor.state is not None:
            self._actor.state = np.concatenate([entry[STATE] for entry in entries])


def _stacked(rows: list[Arrays]) -> Arrays:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]} if rows else {}
