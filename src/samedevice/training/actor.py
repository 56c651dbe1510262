"""Choosing the actions of a rollout with PyTorch, on any device."""

from functools import partial

import numpy as np

from samedevice.data.rollout import Batch
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.nn.memory import STATE
from samedevice.nn.network import Policy
from samedevice.nn.normaliser import Tensors
from samedevice.placement import RoundTrip

OUTPUTS = "outputs"
FEATURES = "features"


def _step(policy: Policy, estimates: bool, inputs: Tensors) -> Tensors:
    features = policy.features(inputs)
    outputs = policy.actor.forward(features.policy)
    results = policy.head.choose(outputs, inputs.get(MASK), inputs)
    if features.state is not None:
        results[STATE] = features.state
    return results | {OUTPUTS: outputs, FEATURES: features.value} if estimates else results


class Actor:
    """Each step is one upload (observations, mask, noise and memory) and one download."""

    def __init__(self, policy: Policy, rows: int) -> None:
        self._policy = policy
        shape = policy.trunk.state_shape
        self.state = np.zeros((rows, *shape), np.float32) if shape else None
        self.kept: Arrays = {}
        """[T, N, ...]: the memory after each step, and what estimates are made from."""
        self._trips: dict[bool, RoundTrip] = {}

    def begin(self, batch: Batch, noise: Arrays, *, estimates: bool) -> None:
        policy, given, self._batch = self._policy, batch.observations | noise, batch
        shapes: dict[str, tuple[int, ...]] = {}
        if estimates:
            shapes = {OUTPUTS: (policy.head.width,), FEATURES: (policy.trunk.widths[-1],)}
        if self.state is not None:
            shapes[STATE] = self.state.shape[1:]
        self.kept = {k: np.empty(batch.rewards.shape + s, np.float32) for k, s in shapes.items()}
        if self.state is not None:
            given[STATE] = batch.memory = np.empty_like(self.kept[STATE])

        if estimates not in self._trips:
            self._trips[estimates] = RoundTrip(
                partial(_step, policy, estimates),
                {name: array[0] for name, array in given.items()},
                policy.device,
                is_fixed=not policy.spec.custom_encoder,
            )
        self._trip = self._trips[estimates]
        self._inputs = [(self._trip.inputs[name], array) for name, array in given.items()]
        self._results = list((batch.actions | self.kept).items())

    def act(self, t: int) -> None:
        """Fill in the actions of step `t`."""
        if (memory := self._batch.memory) is not None:
            memory[t] = self.met_with(self._batch.starts[t])
        for slot, array in self._inputs:
            slot[...] = array[t]
        results = self._trip()
        for name, array in self._results:
            array[t] = results[name]
        if memory is not None:
            self.state = self.kept[STATE][t]

    def met_with(self, starts: np.ndarray) -> np.ndarray:
        """The memory for the next observations, cleared where an episode begins."""
        return self.state * ~starts[:, None, None, None]
