"""Acting: a policy and its environments in, batches of NumPy arrays out."""

import copy
from collections.abc import Iterator
from functools import cached_property
from itertools import repeat
from typing import Any, Protocol

import numpy as np

from samedevice.algorithms.batch import Batch, Rollout, Sampling
from samedevice.envs.layout import Ending, Envs, Layout, View
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.envs.workers import WorkerGroup, WorkerReplaced
from samedevice.options import Options
from samedevice.placement import choose, copy_weights, download, move, upload
from samedevice.policy.memory import STATE
from samedevice.policy.network import AnyPolicy, Policy
from samedevice.policy.plain import PlainActor, plain_view
from samedevice.training.actor import Actor


class Collector(Protocol):
    """Steps the environments, here or elsewhere. One call runs at a time."""

    layout: Layout
    place: str
    """Where actions are chosen, for people to read."""

    def act_for(self, policy: AnyPolicy, options: Options) -> None:
        """Called once, with the learner's policy."""

    def catch_up(self) -> None:
        """Take over that policy's weights and normaliser, whole. It is not changing meanwhile."""

    def collect(self, order: Sampling) -> Rollout: ...

    def restart(self) -> None:
        """Begin new episodes, after an exception left the environments part of the way."""

    def set_options(self, options: Options) -> None: ...

    def state(self) -> dict[str, Any]:
        """The noise's generator as "rng", and an entry for each environment in "copies"."""

    def restore(self, state: dict[str, Any]) -> int:
        """Return how many environments could not rebuild their episode, and began a new one."""

    def close(self) -> None: ...


class LocalCollector:
    def __init__(self, envs: Envs, rng: np.random.Generator) -> None:
        self.envs, self.layout, self.rng = envs, envs.layout, rng

    def act_for(self, policy: AnyPolicy, options: Options) -> None:
        self._source = self.policy = policy
        device = choose(options.actor_device, policy).device if options.actor_device else None
        if options.threaded or device not in (None, policy.device):
            self.policy = move(copy.deepcopy(policy), device or policy.device)
        self.place, self._fused = str(self.policy.device), options.fused
        members = zip(self.policy.members, self.envs.views, strict=True)
        self._lanes = [_Lane(member, view) for member, view in members]

    def catch_up(self) -> None:
        if self.policy is not self._source:
            copy_weights(self._source, self.policy)

    @property
    def can_interleave(self) -> bool:
        """Whether the learner's own weights act, and every step is one agent's and has a result."""
        layout = self.layout
        is_simple = not (layout.is_team or layout.is_vector or isinstance(self.envs, WorkerGroup))
        return is_simple and self.policy is self._source

    def collect(self, order: Sampling, meanwhile: Iterator[None] | None = None) -> Rollout:
        """`meanwhile` is advanced after each step."""
        while True:
            try:
                return self._collect(order, meanwhile or repeat(None))
            except WorkerReplaced:  # the step has no result, and none is made up
                self.restart()

    def _collect(self, order: Sampling, meanwhile: Iterator[None]) -> Rollout:
        lanes, kinds = self._lanes, self.layout.kinds
        batches = [lane.begin(order, self.rng, self._fused) for lane in lanes]
        rollout = Rollout(batches, np.zeros((order.steps, self.layout.copies), bool), [])
        for t, (*rewards,) in enumerate(zip(*[each.rewards for each in batches], strict=True)):
            for ending in self.envs.step([lane.act(t) for lane in lanes], rewards):
                lanes[ending.kind].end(t, ending)
                if ending.episode is not None:
                    rollout.ended[t, ending.row // kinds[ending.kind].seats] = True
                    rollout.episodes.append(ending.episode)
            for lane in lanes:
                lane.observe(t + 1)
            next(meanwhile)
        for lane, batch in zip(lanes, batches, strict=True):
            lane.finish()
            is_dense = self.layout.is_team or batch.present is None
            batch.steps = rollout.ended.size if is_dense else len(batch.without_gaps(batch.rewards))
        return rollout

    def restart(self) -> None:
        self.envs.restart()
        for lane in self._lanes:
            lane.actor.forget()
            lane.starts[:] = True

    def set_options(self, options: Options) -> None:
        self._fused = options.fused
        self.envs.set_options(options)

    def state(self) -> dict[str, Any]:
        copies = self.envs.state()
        by_kind = [lane.state(len(copies)) for lane in self._lanes]
        each = zip(copies, *by_kind, strict=True)
        entries = [{"env": env, "agents": agents} for env, *agents in each]
        return {"rng": self.rng.bit_generator.state, "copies": entries}

    def restore(self, state: dict[str, Any]) -> int:
        self.rng.bit_generator.state = state["rng"]
        rebuilt = np.array(self.envs.restore([entry["env"] for entry in state["copies"]]))
        for kind, lane in enumerate(self._lanes):
            lane.restore([entry["agents"][kind] for entry in state["copies"]], rebuilt)
        return int((~rebuilt).sum())

    def close(self) -> None:
        self.envs.close()


class _Lane:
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
