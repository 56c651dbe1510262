"""Choosing actions for a rollout, and recording what the policy thought of them."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samedevice.algorithms.batch import Batch
from samedevice.envs.actions import CHOICES, CONTROLS
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.placement import download, upload
from samedevice.policy.memory import STATE
from samedevice.policy.network import Features, Policy
from samedevice.policy.normaliser import Tensors
from samedevice.policy.plain import PlainActor

GOES_ON = "goes_on"
LATER = "later_memory"


class Actor:
    """Each step is one upload (observations, mask and noise) and one download (actions).

    What the steps leave behind stays on the device, and is worked on in one piece at the end.
    """

    def __init__(self, policy: Policy, n_envs: int) -> None:
        self.policy = policy
        self.device = policy.device
        shape = policy.trunk.state_shape
        self.state = policy.normaliser.scale.new_zeros((n_envs, *shape)) if shape else None
        self._actor, self._choose = policy.actor.forward, policy.head.choose
        # Inference mode is faster, but a tensor that a user's encoder keeps could not train.
        is_custom = policy.spec.custom_encoder
        self._without_gradients: Any = torch.no_grad if is_custom else torch.inference_mode
        self._trace: defaultdict[str, list[Tensor]] = defaultdict(list)

    def act(self, now: Arrays, starts: np.ndarray, *, keep: bool) -> Arrays:
        """With `keep`, remember what `estimates` needs."""
        with self._without_gradients():
            inputs, features = self._observe(now, starts)
            outputs = self._actor(features.policy)
            actions = self._choose(outputs, inputs.get(MASK), inputs)
        if keep:
            self._keep(features, outputs, inputs | actions)
        return download(actions)

    def observe(self, now: Arrays, starts: np.ndarray) -> None:
        """Advance the memory by one step."""
        with self._without_gradients():
            self._observe(now, starts)

    def _observe(self, now: Arrays, starts: np.ndarray) -> tuple[Tensors, Features]:
        inputs = self._upload(now, starts)
        features = self.policy.features(inputs)
        if self.state is not None:
            self._trace[STATE].append(inputs[STATE])
            self.state = features.state
        return inputs, features

    @torch.no_grad()
    def review(self, batch: Batch, kernel: PlainActor) -> None:
        """Add the estimates to a batch that a kernel acted on."""
        outputs = kernel.outputs
        masks = {MASK: batch.observations[MASK][:-1]} if MASK in batch.observations else {}
        rows = {k: a.reshape(len(outputs), -1) for k, a in (batch.actions | masks).items()}
        acted = upload(rows | {"outputs": outputs}, self.device)
        log_probs, _ = self.policy.head.log_prob(acted["outputs"], acted.get(MASK), acted)
        arrays = download({"log_probs": log_probs})
        if self.policy.spec.critic_widths is not None:
            lasts = [kernel.values(batch.last_observations, 1)] if batch.last_observations else []
            arrays["values"] = np.concatenate([kernel.values(batch.observations, 2), *lasts])
        batch.estimates = _by_step(arrays, batch)

    def note_truncation(self, row: int) -> None:
        if self.state is not None:
            self._trace["last_states"].append(self.state[row, None])

    def finish(self, batch: Batch, *, estimates: bool) -> None:
        """Add the memory, and if asked the estimates, to a batch that is otherwise complete."""
        trace = self._trace
        if trace:
            tensors = {STATE: torch.stack(trace[STATE])} if STATE in trace else {}
            arrays = download(tensors | (self._estimate(batch) if estimates else {}))
            batch.memory, batch.later_memory = arrays.get(STATE), arrays.get(LATER)
            batch.estimates = _by_step(arrays, batch) if estimates else {}
            trace.clear()

    def forget(self) -> None:
        """Drop what an unfinished rollout left."""
        self._trace.clear()

    def _upload(self, arrays: Arrays, starts: np.ndarray) -> Tensors:
        """Send a step's arrays, and add the memory, cleared where an episode begins."""
        if self.state is None:
            return upload(arrays, self.device)
        inputs = upload(arrays | {GOES_ON: ~starts[:, None, None, None]}, self.device)
        inputs[STATE] = self.state * inputs[GOES_ON]
        return inputs

    def _keep(self, features: Features, outputs: Tensor, step: Tensors) -> None:
        self._trace["features"].append(features.value)
        self._trace["outputs"].append(outputs)
        for name in step.keys() & {MASK, CHOICES, CONTROLS}:
            self._trace[name].append(step[name])

    @torch.no_grad()
    def _estimate(self, batch: Batch) -> Tensors:
        """Log-probabilities and values of a whole rollout at once, from what acting computed.

        Only the observations that no action was taken in need the encoder again: the newest, and
        the last of each truncated episode. Their pass does not advance the memory.
        """
        policy, trace = self.policy, self._trace
        unseen = {name: array[-1] for name, array in batch.observations.items()}
        for name, array in batch.last_observations.items():
            unseen[name] = np.concatenate([unseen[name], array])
        inputs = self._upload(unseen, batch.starts[-1])
        if STATE in inputs:
            inputs[STATE] = torch.cat([inputs[STATE], *trace["last_states"]])
        acted = {n: torch.cat(trace[n]) for n in ("outputs", MASK, *batch.actions) if n in trace}
        log_probs, _ = policy.head.log_prob(acted["outputs"], acted.get(MASK), acted)
        estimates = {"log_probs": log_probs}
        if policy.spec.critic_widths is None:  # a central critic goes on from here
            return estimates | ({LATER: inputs[STATE]} if STATE in inputs else {})
        features = torch.cat([*trace["features"], policy.features(inputs).value])
        return estimates | {"values": policy.critic(features).squeeze(1)}


def _by_step(arrays: Arrays, batch: Batch) -> Arrays:
    log_probs = arrays["log_probs"].reshape(batch.rewards.shape)
    if "values" not in arrays:
        return {"log_probs": log_probs}
    values, at_truncations = np.split(arrays["values"], [batch.starts.size])
    values = values.reshape(batch.starts.shape)
    next_values = np.where(batch.ended, np.float32(0), values[1:])
    next_values[batch.truncated] = at_truncations
    return {"log_probs": log_probs, "values": values[:-1], "next_values": next_values}
