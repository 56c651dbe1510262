"""What the policy thought of a whole rollout, worked out at once from what acting left."""

import numpy as np
import torch
from torch import Tensor

from samedevice.data.rollout import Batch
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.nn.memory import STATE
from samedevice.nn.network import Policy
from samedevice.nn.normaliser import Tensors
from samedevice.nn.plain import PlainActor
from samedevice.placement import download, upload
from samedevice.training.actor import FEATURES, OUTPUTS, Actor


@torch.no_grad()
def add_estimates(policy: Policy, batch: Batch, actor: Actor) -> None:
    """Only the observations that no action was taken in need the encoder again: the newest, and
    the last of each truncated episode. Their pass does not advance the memory.
    """
    unseen = {name: array[-1] for name, array in batch.observations.items() if name != MASK}
    for name in unseen.keys() & batch.last_observations.keys():
        unseen[name] = np.concatenate([unseen[name], batch.last_observations[name]])
    if batch.memory is not None:
        states = actor.met_with(batch.starts[-1]), actor.kept[STATE][batch.truncated]
        unseen[STATE] = np.concatenate(states)

    acted = _acted(batch, {name: actor.kept[name] for name in (OUTPUTS, FEATURES)})
    inputs = upload(unseen | acted, policy.device)
    estimates = {"log_probs": _log_probs(policy, inputs)}
    if policy.spec.critic_widths is None:  # a central critic goes on from here
        batch.later_memory = unseen.get(STATE)
    else:
        features = torch.cat([inputs[FEATURES], policy.features(inputs).value])
        estimates["values"] = policy.critic(features).squeeze(1)
    batch.estimates = _by_step(download(estimates), batch)


@torch.no_grad()
def add_kernels_estimates(policy: Policy, batch: Batch, kernel: PlainActor) -> None:
    acted = _acted(batch, {}) | {OUTPUTS: kernel.outputs}
    arrays = download({"log_probs": _log_probs(policy, upload(acted, policy.device))})
    if policy.spec.critic_widths is not None:
        lasts = [kernel.values(batch.last_observations, 1)] if batch.last_observations else []
        arrays["values"] = np.concatenate([kernel.values(batch.observations, 2), *lasts])
    batch.estimates = _by_step(arrays, batch)


def _acted(batch: Batch, others: Arrays) -> Arrays:
    """The actions, the masks and `others`, with a row for each step."""
    masks = {MASK: batch.observations[MASK][:-1]} if MASK in batch.observations else {}
    arrays = batch.actions | masks | others
    return {name: array.reshape(batch.rewards.size, -1) for name, array in arrays.items()}


def _log_probs(policy: Policy, acted: Tensors) -> Tensor:
    return policy.head.log_prob(acted[OUTPUTS], acted.get(MASK), acted)[0]


def _by_step(arrays: Arrays, batch: Batch) -> Arrays:
    log_probs = arrays["log_probs"].reshape(batch.rewards.shape)
    if "values" not in arrays:
        return {"log_probs": log_probs}
    values, at_truncations = np.split(arrays["values"], [batch.starts.size])
    values = values.reshape(batch.starts.shape)
    next_values = np.where(batch.ended, np.float32(0), values[1:])
    next_values[batch.truncated] = at_truncations
    return {"log_probs": log_probs, "values": values[:-1], "next_values": next_values}
