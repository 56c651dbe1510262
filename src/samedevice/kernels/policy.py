"""A policy with the default encoder, no images and no memory: `Normaliser` and `ActionHead`."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from samedevice.envs.actions import CHOICES, CONTROLS, GUMBEL, NORMAL, ActionCodec
from samedevice.envs.masks import MASK
from samedevice.envs.observations import DISCRETE, REAL
from samedevice.envs.spaces import Arrays
from samedevice.kernels.dense import Dense

NEVER = np.full((), -np.inf, np.float32)


class Trained(NamedTuple):
    value: np.ndarray
    gradient: np.ndarray


@dataclass
class PlainInputs:
    shift: np.ndarray
    scale: np.ndarray
    clip: float | None
    """None where observations are not standardised."""
    offsets: np.ndarray
    categories: int

    def __call__(self, observations: Arrays) -> np.ndarray:
        x = observations.get(REAL)
        if x is not None and self.clip is not None:
            x = (x - self.shift) * self.scale
            np.maximum(np.minimum(x, self.clip, out=x), -self.clip, out=x)
        if self.categories:
            discrete = observations[DISCRETE]
            one_hot = np.zeros((*discrete.shape[:-1], self.categories), np.float32)
            np.put_along_axis(one_hot, discrete + self.offsets, 1.0, axis=-1)
            x = one_hot if x is None else np.concatenate([x, one_hot], axis=-1)
        assert x is not None
        return x if x.ndim == 2 else x.reshape(len(x), -1)


class PlainPolicy:
    def __init__(
        self,
        inputs: PlainInputs,
        actor: Dense,
        critic: Dense | None,
        actions: ActionCodec,
        log_std: Trained | None,
    ) -> None:
        self.inputs, self.actor, self.critic, self.actions = inputs, actor, critic, actions
        self.log_std = log_std
        self.branches = [slice(*span) for span in pairwise([*actions.offsets, actions.mask_width])]

    def act(self, now: Arrays) -> Arrays:
        """Choose from observations, mask and noise, as a "values" or "gaussian" head does."""
        outputs, actions = self.actor.forward(self.inputs(now)), {}
        if self.log_std is not None:
            width = self.actions.mask_width
            outputs, means = outputs[:, :width], outputs[:, width:]
            actions[CONTROLS] = means + np.exp(self.log_std.value) * now[NORMAL]
        if self.branches:
            actions[CHOICES] = self.best(outputs + now[GUMBEL], now.get(MASK))
        return actions

    def best(self, scores: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """Return the highest-scoring legal choice of each branch, [B, branches]."""
        if mask is not None:
            scores = np.where(mask, scores, NEVER)
        if len(self.branches) == 1:
            return scores.argmax(1, keepdims=True)
        return np.concatenate([scores[:, at].argmax(1, keepdims=True) for at in self.branches], 1)
