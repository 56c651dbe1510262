"""What a policy makes of one observation, beside its action: probabilities and values."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from samedevice.envs.actions import CHOICES, CONTROLS, ActionCodec
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.errors import EnvError, SamedeviceError
from samedevice.nn.distributions import LOG_SQRT_TAU, USUAL_NOISE
from samedevice.nn.policy import ACTIVATIONS, Policy
from samedevice.placement import download, upload

CRITICS = "critics."
# A squashed action on its bound would have an infinite density.
NEAREST_TO_BOUND = 1 - 1e-6


class Estimates:
    """Values are in the units in which they were learned. `epsilon` is for action values."""

    @torch.no_grad()
    def __init__(
        self, policy: Policy, inputs: Arrays, epsilon: float, *, actor_only: bool = True
    ) -> None:
        self._policy, self._actions, self._epsilon = policy, policy.spec.actions, epsilon
        tensors = upload(inputs, policy.device)
        self._features = policy.features(tensors, actor_only=actor_only)
        self._outputs = policy.actor(self._features.policy)
        greedy = policy.head.choose(self._outputs, tensors.get(MASK), {})
        self._greedy = download(greedy)
        width = self._actions.mask_width
        self._scores = _numbers(self._outputs)[:width]
        self._legal = inputs[MASK][0] if MASK in inputs else np.ones(width, bool)

    def probabilities(self) -> np.ndarray:
        """[mask_width]: of each choice, within its branch."""
        if not self._actions.branches:
            raise SamedeviceError(
                f"{self._actions.space} has no discrete choice to give probabilities of. "
                "log_prob(obs, action) gives an action's density."
            )
        if self._policy.head.kind != "values":
            return np.exp(self._log_softmax(self._scores))
        greedy = np.zeros(len(self._scores))
        greedy[self._columns(self._greedy)] = 1 - self._epsilon
        return greedy + self._epsilon * np.exp(self._log_softmax(np.zeros_like(greedy)))

    def log_prob(self, action: Any) -> float:
        taken, head = _encoded(action, self._actions), self._policy.head
        if head.kind == "values":  # a random action is random in all branches at once
            uniform = self._log_softmax(np.zeros_like(self._scores))[self._columns(taken)].sum()
            is_greedy = (taken[CHOICES] == self._greedy[CHOICES]).all()
            with np.errstate(divide="ignore"):
                return float(
                    np.log(is_greedy * (1 - self._epsilon) + self._epsilon * np.exp(uniform))
                )
        total = self._log_softmax(self._scores)[self._columns(taken)].sum() if head.scores else 0.0
        return float(total + (self._log_density(taken[CONTROLS][0]) if head.reals else 0.0))

    @torch.no_grad()
    def _log_density(self, controls: np.ndarray) -> float:
        """In the environment's units, and before any clipping."""
        head, radius = self._policy.head, self._actions.radius
        if head.kind == "deterministic":
            mean, log_std = self._greedy[CONTROLS][0], np.log(np.full(head.reals, USUAL_NOISE))
        else:
            mean, log_std = map(_numbers, head._gaussian(self._outputs))
        log_scale = log_std + np.log(np.where(radius > 0, radius, 1))
        if head.kind == "squashed":
            controls = controls.astype(np.float64).clip(-NEAREST_TO_BOUND, NEAREST_TO_BOUND)
            log_scale, controls = log_scale + np.log1p(-(controls**2)), np.arctanh(controls)
        return -(log_scale + LOG_SQRT_TAU + ((controls - mean) / np.exp(log_std)) ** 2 / 2).sum()

    @torch.no_grad()
    def value(self, networks: Mapping[str, Tensor]) -> float:
        """V, or where only Q is learned, that of the greedy action."""
        policy = self._policy
        if policy.head.kind == "gaussian" and policy.spec.critic_widths is not None:
            return _numbers(policy.critic(self._features.value)).item()
        return self.q_value(self._greedy, networks)

    def q_values(self, action: Any, networks: Mapping[str, Tensor]) -> np.ndarray | float:
        if action is not None:
            return self.q_value(_encoded(action, self._actions), networks)
        if not self._actions.branches:
            return self.q_value(self._greedy, networks)
        scores, greedy = self._terms(self._greedy, networks), self._columns(self._greedy)
        # Each choice takes the place of the greedy one of its branch.
        others = scores[:, greedy].sum(1, keepdims=True) - scores[:, greedy]
        values = (scores + np.repeat(others, self._actions.branches, axis=1)).min(0)
        return np.where(self._legal, values, -np.inf)

    def q_value(self, action: Arrays, networks: Mapping[str, Tensor]) -> float:
        terms = self._terms(action, networks)
        if not self._actions.branches:
            # The least of the critics, or for TQC the mean of their quantiles.
            return float(terms.min() if terms.shape[1] == 1 else terms.mean())
        return float(terms[:, self._columns(action)].sum(1).min())

    @torch.no_grad()
    def _terms(self, action: Arrays, networks: Mapping[str, Tensor]) -> np.ndarray:
        """[critics, mask_width], of which Q sums one from each branch; or [critics, quantiles]."""
        policy, features = self._policy, self._features.value
        if policy.head.kind == "values":
            if policy.spec.critic_widths is None:
                return self._scores[None]
            share = _numbers(policy.critic(features)) / len(self._actions.branches)
            return (self._scores - self._scores.mean() + share)[None]
        if not (critics := critic_layers(networks)):
            raise SamedeviceError(_why_no_critic(policy))
        if CONTROLS in action:
            features = torch.cat([features, upload(action, policy.device)[CONTROLS]], 1)
        activation, terms = ACTIVATIONS[policy.spec.activation](), []
        for layers in critics:
            hidden = features
            for index, layer in enumerate(layers):
                weights = networks[f"{layer}.weight"], networks[f"{layer}.bias"]
                hidden = F.linear(activation(hidden) if index else hidden, *weights)
            terms.append(_numbers(hidden))
        return np.stack(terms)

    def _columns(self, action: Arrays) -> np.ndarray:
        return action[CHOICES][0] + self._actions.offsets

    def _log_softmax(self, scores: np.ndarray) -> np.ndarray:
        scores = np.where(self._legal, scores, -np.inf)
        totals = np.logaddexp.reduceat(scores, self._actions.offsets)
        return scores - np.repeat(totals, self._actions.branches)


def critic_layers(names: Mapping[str, Any]) -> list[list[str]]:
    """The linear layers of each Q network among an algorithm's networks, first to last."""
    critics = defaultdict(list)
    for name in names:
        path, _, kind = name.rpartition(".")
        critic, _, index = path.rpartition(".")
        if name.startswith(CRITICS) and kind == "weight" and index.isdecimal():
            critics[critic].append(int(index))
    return [[f"{name}.{index}" for index in sorted(critics[name])] for name in sorted(critics)]


def _why_no_critic(policy: Policy) -> str:
    if policy.head.kind != "gaussian":
        return (
            "this agent was stored without its critics. If its run can be resumed, "
            "sd.resume(run).agent has them."
        )
    if policy.spec.critic_widths is None:
        return "this agent has no values of its own: its team's critic stays with the trainer."
    return "this agent has learned the value of a state, and no Q-values. Use value(obs)."


def _encoded(action: Any, codec: ActionCodec) -> Arrays:
    try:
        taken = codec.encode(action)
    except (LookupError, TypeError, ValueError):
        taken = {}
    choices = taken.get(CHOICES, np.zeros((1, 0)))
    is_one = bool(taken) and all(len(part) == 1 for part in taken.values())
    if not is_one or not ((choices >= 0) & (choices < codec.branches)).all():
        raise EnvError(f"{action!r:.80} is no action of {codec.space}.")
    return taken


def _numbers(tensor: Tensor) -> np.ndarray:
    return download({"": tensor})[""].astype(np.float64).ravel()
