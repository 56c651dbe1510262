"""Acting: a policy and its environments in, batches of NumPy arrays out."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samedevice.algorithms.batch import Batch, Sampling
from samedevice.envs.group import EnvGroup
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.placement import download, upload
from samedevice.policy.memory import STATE
from samedevice.policy.network import Policy

GOES_ON = "goes_on"

# What each step of a rollout leaves on the device, to be worked on in one piece at its end.
Trace = defaultdict[str, list[Tensor]]


class Collector:
    """Each step is one upload (observations, mask and noise) and one download (actions)."""

    def __init__(self, envs: EnvGroup, policy: Policy, rng: np.random.Generator) -> None:
        self.envs = envs
        self.policy = policy
        self.rng = rng
        self._device = policy.device
        self._starts = np.ones(len(envs), bool)
        shape = policy.trunk.state_shape
        self._state = policy.normaliser.scale.new_zeros((len(envs), *shape)) if shape else None

    @torch.no_grad()
    def collect(self, order: Sampling) -> Batch:
        envs, head, shape = self.envs, self.policy.head, (order.steps, len(self.envs))
        batch = self._empty_batch(*shape)
        if head.kind == "values":
            noise = head.draw_epsilon_noise(self.rng, order.epsilon, *shape)
        else:
            noise = head.draw_noise(self.rng, *shape)
        trace: Trace = defaultdict(list)
        actions, last_observations = [], []

        for t in range(order.steps):
            now = {name: array[t] for name, array in (batch.observations | noise).items()}
            actions.append(self._act(now, order, trace))
            self._starts = batch.starts[t + 1]
            for ending in envs.step(actions[t], batch.rewards[t]):
                self._starts[ending.row] = True
                batch.episodes.append(ending.episode)
                if ending.last_observation is not None:
                    batch.truncated[t, ending.row] = True
                    last_observations.append(ending.last_observation)
                    if self._state is not None:
                        trace["last_states"].append(self._state[ending.row, None])
            for name, array in envs.observations.items():
                batch.observations[name][t + 1] = array

        batch.actions, batch.last_observations = _stacked(actions), _stacked(last_observations)
        if trace:
            self._add_what_the_actor_saw(batch, trace, order)
        return batch

    def _act(self, now: Arrays, order: Sampling, trace: Trace) -> Arrays:
        policy = self.policy
        if self._state is not None or not order.random:  # memory follows a warm-up too
            inputs = self._upload(now)
            features = policy.features(inputs)
            if self._state is not None:
                trace[STATE].append(inputs[STATE])
                self._state = features.state
        if order.random:
            return self.envs.action_codec.sample(len(self.envs), now.get(MASK), self.rng)
        outputs = policy.actor(features.policy)
        actions = policy.head.choose(outputs, inputs.get(MASK), inputs)
        if order.estimates:
            kept = {"features": features.value, "outputs": outputs, **actions}
            if MASK in inputs:
                kept[MASK] = inputs[MASK]
            for name, tensor in kept.items():
                trace[name].append(tensor)
        return download(actions)

    def _empty_batch(self, steps: int, n_envs: int) -> Batch:
        observations = {}
        for name, array in self.envs.observations.items():
            observations[name] = np.empty((steps + 1, *array.shape), array.dtype)
            observations[name][0] = array
        starts = np.zeros((steps + 1, n_envs), bool)
        starts[0] = self._starts
        shape = steps, n_envs
        return Batch(observations, starts, {}, np.empty(shape), np.zeros(shape, bool))

    def _upload(self, arrays: Arrays) -> dict[str, Tensor]:
        """Send the current step's arrays, and add the memory, cleared where an episode begins."""
        if self._state is None:
            return upload(arrays, self._device)
        inputs = upload(arrays | {GOES_ON: ~self._starts[:, None, None, None]}, self._device)
        inputs[STATE] = self._state * inputs[GOES_ON]
        return inputs

    def _add_what_the_actor_saw(self, batch: Batch, trace: Trace, order: Sampling) -> None:
        tensors = {STATE: torch.stack(trace[STATE])} if STATE in trace else {}
        if order.estimates:
            tensors |= self._estimates(batch, trace)
        arrays = download(tensors)
        batch.memory = arrays.get(STATE)
        if order.estimates:
            steps, n_envs = batch.rewards.shape
            values, at_cuts = np.split(arrays["values"], [(steps + 1) * n_envs])
            values = values.reshape(steps + 1, n_envs)
            next_values = np.where(batch.ended, np.float32(0), values[1:])
            next_values[batch.truncated] = at_cuts
            log_probs = arrays["log_probs"].reshape(steps, n_envs)
            batch.estimates = {
                "log_probs": log_probs,
                "values": values[:-1],
                "next_values": next_values,
            }

    def _estimates(self, batch: Batch, trace: Trace) -> dict[str, Tensor]:
        """Log-probabilities and values of a whole rollout at once, from what acting computed.

        Only the observations that no action was taken in need the encoder again: the newest, and
        the last of each truncated episode. Their pass does not advance the memory.
        """
        policy = self.policy
        unseen = {name: array[-1] for name, array in batch.observations.items()}
        for name, array in batch.last_observations.items():
            unseen[name] = np.concatenate([unseen[name], array])
        inputs = self._upload(unseen)
        if STATE in inputs:
            inputs[STATE] = torch.cat([inputs[STATE], *trace["last_states"]])
        features = torch.cat([*trace["features"], policy.features(inputs).value])

        acted = {n: torch.cat(trace[n]) for n in ("outputs", MASK, *batch.actions) if n in trace}
        log_probs, _ = policy.head.log_prob(acted["outputs"], acted.get(MASK), acted)
        return {"log_probs": log_probs, "values": policy.critic(features).squeeze(1)}

    def restart(self) -> None:
        """Begin new episodes, after an exception left the environments part of the way."""
        self.envs.restart(list(range(len(self.envs))))
        self._starts = np.ones(len(self.envs), bool)

    def state(self) -> dict[str, Any]:
        return {
            "envs": self.envs.state(),
            "rng": self.rng.bit_generator.state,
            "starts": self._starts,
            "memory": {} if self._state is None else download({STATE: self._state}),
        }

    def restore(self, state: dict[str, Any]) -> int:
        """Return how many environments could not rebuild their episode, and began a new one."""
        self.rng.bit_generator.state = state["rng"]
        if self._state is not None:
            self._state.copy_(upload(state["memory"], self._device)[STATE])
        restarted = self.envs.restore(state["envs"])
        self._starts = state["starts"].copy()
        self._starts[restarted] = True
        return len(restarted)


def _stacked(rows: list[Arrays]) -> Arrays:
    return {name: np.array([row[name] for row in rows]) for name in (rows[0] if rows else ())}
