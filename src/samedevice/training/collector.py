"""Acting: a policy and its environments in, batches of NumPy arrays out."""

import copy
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import Any, Protocol

import numpy as np

from samedevice.config import Options
from samedevice.data.rollout import Rollout, Sampling
from samedevice.envs.base import EnvSpec, VecEnv
from samedevice.envs.workers import WorkerReplaced
from samedevice.nn.network import AnyPolicy
from samedevice.placement import choose, copy_weights, move
from samedevice.training.lane import Lane


class Collector(Protocol):
    """Steps the environments, here or elsewhere. One call runs at a time."""

    spec: EnvSpec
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
    def __init__(self, envs: VecEnv, rng: np.random.Generator) -> None:
        self.envs, self.spec, self.rng = envs, envs.spec, rng

    def act_for(self, policy: AnyPolicy, options: Options) -> None:
        self._source = self.policy = policy
        device = choose(options.actor_device, policy).device if options.actor_device else None
        if options.threaded or device not in (None, policy.device):
            self.policy = move(copy.deepcopy(policy), device or policy.device)
        self.place, self._fused = str(self.policy.device), options.fused
        members = zip(self.policy.members, self.envs.views, strict=True)
        self._lanes = [Lane(member, view) for member, view in members]

    def catch_up(self) -> None:
        if self.policy is not self._source:
            copy_weights(self._source, self.policy)

    def collect(self, order: Sampling, meanwhile: Iterable[bool] = ()) -> Rollout:
        """`meanwhile` is advanced after each step, and says whether it changed the weights."""
        meanwhile = chain(meanwhile, repeat(False))
        while True:
            try:
                return self._collect(order, meanwhile)
            except WorkerReplaced:  # the step has no result, and none is made up
                self.restart()

    def _collect(self, order: Sampling, meanwhile: Iterator[bool]) -> Rollout:
        lanes, groups = self._lanes, self.spec.groups
        batches = [lane.begin(order, self.rng, self._fused) for lane in lanes]
        rollout = Rollout(batches, np.zeros((order.steps, self.spec.num_envs), bool), [])
        actions = zip(*[lane.actions() for lane in lanes], strict=True)
        rewards = zip(*[batch.rewards for batch in batches], strict=True)
        for t, (chosen, earned) in enumerate(zip(actions, rewards, strict=True)):
            for lane in lanes:
                lane.act(t)
            for ending in self.envs.step(chosen, earned):
                lanes[ending.group].end(t, ending)
                if ending.episode is not None:
                    rollout.ended[t, ending.row // groups[ending.group].slots] = True
                    rollout.episodes.append(ending.episode)
            for lane in lanes:
                lane.observe(t + 1)
            if next(meanwhile):
                self.catch_up()
        for lane, batch in zip(lanes, batches, strict=True):
            lane.finish()
            is_dense = self.spec.is_team or batch.present is None
            batch.steps = rollout.ended.size if is_dense else len(batch.without_gaps(batch.rewards))
        return rollout

    def restart(self) -> None:
        self.envs.restart()
        for lane in self._lanes:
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
