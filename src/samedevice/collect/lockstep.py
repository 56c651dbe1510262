"""The collector for environments in which every agent acts at every step."""

from typing import Any, Literal

import numpy as np
import torch

from samedevice.accelerate import Actor, ActorAccelerator
from samedevice.collect.base import LocalCollector
from samedevice.collect.estimates import (
    VALUED_AT_ONCE,
    bootstrapped,
    critic_inputs,
    has_values,
    log_probs_of,
    values_of,
)
from samedevice.config import Options
from samedevice.data.rollout import Batch, Rollout, Sampling
from samedevice.envs.base import EpisodeEnd, VecEnv, View, WorkerReplaced
from samedevice.envs.spaces.masks import MASK
from samedevice.envs.spaces.nested import Arrays
from samedevice.nn.distributions import CorrelatedNoise
from samedevice.nn.memory import STATE
from samedevice.nn.policy import FEATURES, OUTPUTS, AnyPolicy, Policy
from samedevice.placement import download, own_settings, upload

# Short rollouts are allocated together, up to so many transitions.
PREALLOCATED_ROWS = 256

Acting = Literal["exploring", "sampled", "greedy"]
"""The last two are an agent's ways: with no critic, and with noise that is drawn step by step."""


class LockstepCollector(LocalCollector[VecEnv]):
    def __init__(
        self, envs: VecEnv, rng: np.random.Generator, acting: Acting = "exploring"
    ) -> None:
        super().__init__(envs, rng)
        self._acting = acting

    def attach(self, policy: AnyPolicy, options: Options) -> None:
        self._follow(policy, options)
        members = zip(self.policy.members, self.envs.views, strict=True)
        self._builders = [RolloutBuilder(member, view, self._acting) for member, view in members]
        self.begin_iteration()

    def begin_iteration(self) -> None:
        for builder in self._builders:
            builder.begin_iteration(self._options)

    def prepare(self, sampling: Sampling) -> None:
        if self.policy is not self._source:
            self._take_weights()
            for builder in self._builders:  # now, since a capture would disturb the learner
                builder.actor(sampling)

    def collect(self, sampling: Sampling) -> Rollout:
        while True:
            try:
                if not self._switches_back:  # even an empty block shows in a rollout of four steps
                    return self._collect(sampling)
                with self._stepping():
                    return self._collect(sampling)
            except WorkerReplaced:
                self.restart()

    def _collect(self, sampling: Sampling) -> Rollout:
        builders, step, spec = self._builders, self._step, self.spec
        ended, episodes, batches = np.zeros((sampling.steps, spec.num_envs), bool), [], []
        outcomes = []  # [T, policy groups, N]
        for builder in builders:
            builder.begin(sampling, self.rng)
        for t in range(sampling.steps):
            actions: list[Arrays] = []
            rewards: list[np.ndarray] = []
            for builder in builders:
                builder.act(actions, rewards)
            for end in step(actions, rewards):
                builders[end.group].end_episode(end)
                if end.episode is not None:
                    ended[t, end.row // spec.groups[end.group].slots] = True
                    episodes.append(end.episode)
            for builder in builders:
                builder.observe()
            if self.envs.outcomes:
                outcomes.append([*map(list, self.envs.outcomes)])
        for builder in builders:
            batches.append(batch := builder.finish())
            # A team's step counts once. A vector environment's autoreset step does not count.
            is_dense = batch.present is None or spec.is_team
            batch.steps = ended.size if is_dense else len(batch.unpadded(batch.rewards))
        for group, batch in enumerate(batches) if outcomes else ():
            batch.outcomes = [each[group] for each in outcomes]
        return Rollout(batches, ended, episodes)

    def restart(self) -> None:
        self.envs.restart()
        for builder in self._builders:
            builder.start_from(np.ones_like(builder.starts))

    def state(self) -> dict[str, Any]:
        envs = self.envs.state()
        each = zip(envs, *(builder.state(len(envs)) for builder in self._builders), strict=True)
        entries = [{"env": env, "agents": agents} for env, *agents in each]
        return {"rng": self.rng.bit_generator.state, "copies": entries}

    def restore(self, state: dict[str, Any]) -> int:
        self.rng.bit_generator.state = state["rng"]
        rebuilt = np.array(self.envs.restore([entry["env"] for entry in state["copies"]]))
        for group, builder in enumerate(self._builders):
            builder.restore([entry["agents"][group] for entry in state["copies"]], rebuilt)
        return int((~rebuilt).sum())


class RolloutBuilder:
    """Chooses the actions of one policy group's N agents, and fills its batches.

    Allocating and drawing noise cost as much as a few steps. So short rollouts with one `Sampling`
    are consecutive slices of a longer batch, `_whole`, in which `_t` is the current step.
    """

    def __init__(self, policy: Policy, view: View, acting: Acting) -> None:
        self._policy, self._accelerator = policy, ActorAccelerator(policy)
        self._for_policy, self._written = policy.spec.observations.for_policy, view.observations
        view = self._view = View(self._for_policy(view.observations), view.present)
        self._converted = [k for k, a in view.observations.items() if a is not self._written.get(k)]
        trunk, rows = policy.trunk, len(next(iter(view.observations.values())))
        shape = trunk.state_shape if acting == "exploring" else trunk.agent_state_shape
        self._memory = np.zeros((rows, *shape), np.float32) if shape else None
        self._actions = policy.spec.actions.allocate(rows)
        self._inputs, self._acting = dict(view.observations), acting
        if acting != "greedy":
            self._inputs |= policy.head.draw_noise(np.random.default_rng(0), rows)
        if self._memory is not None:
            self._inputs[STATE] = self._memory.copy()
        self._noise = policy.correlated_noise(rows) if acting == "exploring" else None
        if self._noise:
            self._inputs[self._noise.name] = self._noise.values.copy()
        self.start_from(np.ones(rows, bool))

    @property
    def starts(self) -> np.ndarray:
        """[N]: whether the current observation is an episode's first."""
        return self._starts[self._t]

    def start_from(self, starts: np.ndarray) -> None:
        """Discard the preallocated batch."""
        self._starts, self._t, self._sampling = starts[None], 0, Sampling(0)

    def begin_iteration(self, options: Options) -> None:
        self._accelerator.refresh(options)
        self.start_from(self.starts)  # so that a checkpoint need not hold noise drawn ahead

    def actor(self, sampling: Sampling) -> Actor:
        return self._accelerator.actor(self._inputs, sampling.estimates)

    def begin(self, sampling: Sampling, rng: np.random.Generator) -> None:
        if self._converted:
            self._convert()
        is_repeated = sampling is self._sampling or sampling == self._sampling
        if not is_repeated or self._t == len(self._whole.rewards):
            count = PREALLOCATED_ROWS // (sampling.steps * len(self.starts))
            is_single = not is_repeated or sampling.estimates or self._acting == "sampled"
            count = 1 if is_single else max(count, 1)
            self._allocate(sampling, count * sampling.steps, rng)
        self._finals: list[Arrays] = []

    def _convert(self) -> None:
        latest = self._for_policy(self._written)
        for name in self._converted:
            self._view.observations[name][...] = latest[name]

    def _allocate(self, sampling: Sampling, steps: int, rng: np.random.Generator) -> None:
        policy, seen, shape = self._policy, self._view.observations, (steps, len(self.starts))
        observations = {k: np.empty((steps + 1, *a.shape), a.dtype) for k, a in seen.items()}
        actions = {k: np.empty((steps, *a.shape), a.dtype) for k, a in self._actions.items()}
        starts = np.concatenate([self.starts[None], np.zeros(shape, bool)])
        whole = Batch(observations, starts, actions, np.empty(shape), np.zeros(shape, bool))
        sizes = {"epsilon": sampling.epsilon, "noise_std": sampling.noise_std}
        fed = dict(observations)
        if self._acting != "greedy":
            fed |= policy.head.draw_noise(rng, *shape, **sizes)
        self._kept: Arrays = {}  # what acting returns beside actions
        if sampling.estimates:
            widths = {OUTPUTS: policy.head.width, FEATURES: policy.trunk.widths[-1]}
            self._kept = {k: np.empty((*shape, width), np.float32) for k, width in widths.items()}
        if self._memory is not None:
            fed[STATE], self._kept[STATE] = np.empty((2, steps, *self._memory.shape), np.float32)
            whole.memory = fed[STATE]
        inputs, self._run = self.actor(sampling)
        self._correlated: tuple[CorrelatedNoise, np.ndarray] | None = None
        if self._noise and (sampling.noise_kept or policy.head.has_sde):
            self._correlated = self._noise, inputs[self._noise.name]
        # Pairs of a [T, N, ...] column and the [N, ...] array that its steps pass through.
        self._fed = [(a, inputs[k]) for k, a in fed.items() if inputs[k] is not seen.get(k)]
        self._observed = [(observations[name], latest) for name, latest in seen.items()]
        if self._view.present is not None:
            whole.present = np.empty(starts.shape, bool)
            self._observed.append((whole.present, self._view.present))
        self._whole, self._starts, self._t = whole, starts, 0
        self._sampling, self._rng = sampling, rng
        for column, latest in self._observed:
            column[0] = latest

    def act(self, actions: list[Arrays], rewards: list[np.ndarray]) -> None:
        """Append this step's actions, and the row that its rewards are to be written in."""
        whole, t, own, is_random = self._whole, self._t, {}, self._sampling.random
        if whole.memory is not None:
            whole.memory[t] = self._next_memory()
        if not is_random or whole.memory is not None:  # memory follows a warm-up too
            for column, buffer in self._fed:
                buffer[...] = column[t]
            if self._correlated:
                noise, buffer = self._correlated
                noise.advance(buffer, self.starts, self._sampling, self._rng)
            results = self._run()
            if self._kept:
                for name, column in self._kept.items():
                    column[t] = results[name]
                self._memory = None if whole.memory is None else self._kept[STATE][t]
        if is_random:
            mask = whole.observations[MASK][t] if MASK in whole.observations else None
            results = self._policy.spec.actions.sample(len(self.starts), mask, self._rng)
        for name, column in whole.actions.items():
            own[name] = row = column[t]
            row[...] = results[name]
        actions.append(own)
        rewards.append(whole.rewards[t])

    def _next_memory(self) -> np.ndarray:
        """The state for the current observations, cleared where an episode starts."""
        return self._memory * ~self.starts[:, None, None, None]

    def end_episode(self, end: EpisodeEnd) -> None:
        self._starts[self._t + 1, end.row] = True
        if end.final_observation is not None:
            self._whole.truncated[self._t, end.row] = True
            self._finals.append(self._for_policy(end.final_observation))

    def observe(self) -> None:
        t = self._t = self._t + 1
        if self._converted:
            self._convert()
        for column, latest in self._observed:
            column[t] = latest
        if self._whole.present is not None:
            self._starts[t] |= ~self._whole.present[t - 1]

    def finish(self) -> Batch:
        batch, finals = self._whole.during(self._t - self._sampling.steps, self._t), self._finals
        if finals:
            batch.last_observations = {k: np.array([row[k] for row in finals]) for k in finals[0]}
        if self._sampling.estimates:
            batch.estimates = self._estimates(batch)
        return batch

    @torch.no_grad()
    @own_settings()
    def _estimates(self, batch: Batch) -> Arrays:
        """Log-probabilities and values of the whole rollout at once, from what acting returned.

        Only observations in which no action was taken need the encoder: the newest, and the final
        one of each truncated episode. Their pass does not advance the memory.
        """
        policy, shape = self._policy, batch.rewards.shape
        if batch.memory is not None:
            states = self._next_memory(), self._kept[STATE][batch.truncated]
            batch.later_memory = np.concatenate(states)
        acted = batch.actions | {name: self._kept[name] for name in (OUTPUTS, FEATURES)}
        if MASK in batch.observations:
            acted[MASK] = batch.observations[MASK][:-1]
        flat = {name: array.reshape(batch.rewards.size, -1) for name, array in acted.items()}
        if not has_values(policy):
            log_probs = log_probs_of(policy, upload(flat, policy.device))
            return {"log_probs": download({"": log_probs})[""].reshape(shape)}
        unseen = critic_inputs(policy, batch, first=shape[0])
        rows = upload(unseen | flat, policy.device)
        later = upload(unseen, policy.device) if MASK in unseen else rows  # whose masks differ
        features = torch.cat([rows[FEATURES], policy.features(later).value]).split(VALUED_AT_ONCE)
        masks: Any = [None] * len(features)
        if MASK in unseen:
            masks = torch.cat([rows[MASK], later[MASK]]).split(VALUED_AT_ONCE)
        values = [values_of(policy, *each) for each in zip(features, masks, strict=True)]
        numbers = download({"": torch.cat([log_probs_of(policy, rows), *values])})[""]
        estimates = bootstrapped(batch, numbers[batch.rewards.size :])
        return estimates | {"log_probs": numbers[: batch.rewards.size].reshape(shape)}

    def state(self, num_envs: int) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]]
        entries = [{"starts": starts} for starts in self.starts.reshape(num_envs, -1).tolist()]
        if self._memory is not None:
            for entry, own in zip(entries, np.split(self._memory, num_envs), strict=True):
                entry[STATE] = own
        if self._noise:
            for entry, noise in zip(entries, self._noise.state(num_envs), strict=True):
                entry["noise"] = noise
        return entries

    def restore(self, entries: list[dict[str, Any]], rebuilt: np.ndarray) -> None:
        self.start_from((np.array([e["starts"] for e in entries]) | ~rebuilt[:, None]).ravel())
        if self._memory is not None:
            self._memory = np.concatenate([entry[STATE] for entry in entries])
        if self._noise and entries[0]["noise"]:
            self._noise.restore([entry["noise"] for entry in entries])
