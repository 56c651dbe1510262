"""Acting: a policy and its environments in, batches of NumPy arrays out."""

from typing import Any

import numpy as np

from samedevice.algorithms.batch import Batch, Sampling
from samedevice.envs.group import EnvGroup
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.placement import download, upload
from samedevice.policy.memory import STATE
from samedevice.policy.network import Policy
from samedevice.policy.plain import plain_view
from samedevice.training.actor import Actor


class Collector:
    def __init__(self, envs: EnvGroup, policy: Policy) -> None:
        self.envs = envs
        self.policy = policy
        self.rng = envs.rng
        self._head = policy.head
        self._actor = Actor(policy, len(envs))
        self._kernel = plain_view(policy)
        self._starts = np.ones(len(envs), bool)

    def collect(self, order: Sampling) -> Batch:
        envs, actor = self.envs, self._actor
        shape = order.steps, len(envs)
        batch = self._empty_batch(*shape)
        if self._head.kind == "values":
            noise = envs.action_codec.draw_epsilon_noise(self.rng, order.epsilon, *shape)
        else:
            noise = envs.action_codec.draw_noise(self.rng, *shape)
        kernel = self._kernel if envs.options.fused else None
        by_step = (batch.observations | noise).items()
        actions, last_observations = [], []

        for t in range(order.steps):
            now = {name: array[t] for name, array in by_step}
            if order.random:
                if actor.state is not None:  # memory follows a warm-up too
                    actor.observe(now, batch.starts[t])
                actions.append(envs.action_codec.sample(len(envs), now.get(MASK), self.rng))
            elif kernel is not None:
                actions.append(kernel.act(now))
            else:
                actions.append(actor.act(now, batch.starts[t], keep=order.estimates))

            for ending in envs.step(actions[t], batch.rewards[t]):
                batch.starts[t + 1, ending.row] = True
                batch.episodes.append(ending.episode)
                if ending.last_observation is not None:
                    batch.truncated[t, ending.row] = True
                    last_observations.append(ending.last_observation)
                    actor.note_truncation(ending.row)
            for name, array in envs.observations.items():
                batch.observations[name][t + 1] = array

        self._starts = batch.starts[-1]
        batch.actions, batch.last_observations = _stacked(actions), _stacked(last_observations)
        if order.estimates and kernel is not None:
            actor.review(batch)
        actor.finish(batch, estimates=order.estimates)
        return batch

    def _empty_batch(self, steps: int, n_envs: int) -> Batch:
        observations = {}
        for name, array in self.envs.observations.items():
            observations[name] = np.empty((steps + 1, *array.shape), array.dtype)
            observations[name][0] = array
        starts = np.zeros((steps + 1, n_envs), bool)
        starts[0] = self._starts
        shape = steps, n_envs
        return Batch(observations, starts, {}, np.empty(shape), np.zeros(shape, bool))

    def restart(self) -> None:
        """Begin new episodes, after an exception left the environments part of the way."""
        self._actor.forget()
        self.envs.restart(list(range(len(self.envs))))
        self._starts = np.ones(len(self.envs), bool)

    def state(self) -> dict[str, Any]:
        memory = self._actor.state
        return {
            "envs": self.envs.state(),
            "rng": self.rng.bit_generator.state,
            "starts": self._starts,
            "memory": {} if memory is None else download({STATE: memory}),
        }

    def restore(self, state: dict[str, Any]) -> int:
        """Return how many environments could not rebuild their episode, and began a new one."""
        self.rng.bit_generator.state = state["rng"]
        if self._actor.state is not None:
            self._actor.state.copy_(upload(state["memory"], self._actor.device)[STATE])
        restarted = self.envs.restore(state["envs"])
        self._starts = state["starts"].copy()
        self._starts[restarted] = True
        return len(restarted)


def _stacked(rows: list[Arrays]) -> Arrays:
    return {name: np.array([row[name] for row in rows]) for name in rows[0]} if rows else {}
