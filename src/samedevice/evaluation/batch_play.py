"""Playing whole episodes in a vector environment, a batch at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from samedevice.envs.actions import ActionCodec
from samedevice.envs.base import Episode, PolicyGroup, View
from samedevice.envs.masks import MASK
from samedevice.envs.observations import ObservationCodec
from samedevice.envs.spaces import Arrays
from samedevice.envs.vector import VectorEnvAdapter
from samedevice.nn.agent import act
from samedevice.nn.memory import STATE
from samedevice.nn.policy import Policy

ChooseBatch = Callable[[Arrays, np.ndarray], Arrays]
"""Takes observations, [N, ...], and where an episode begins, [N]. Returns actions, [N, ...]."""


def play_batch(
    envs: VectorEnvAdapter,
    choose: ChooseBatch,
    count: int,
    max_steps: int,
    watch: Callable[[], object] | None = None,
) -> list[Episode]:
    """Play `count` episodes: episode i is the (i // N)-th of sub-environment i % N.

    Taking the first to end instead would favour short ones. `watch` is called at each observation
    of sub-environment 0's episodes.
    """
    (view,), rows = envs.views, envs.spec.num_envs
    played: dict[int, Episode] = {}
    numbers = np.arange(rows)  # of the episode that each row is in
    starts, rewards = np.ones(rows, bool), np.empty(rows)
    is_playing = numbers < count
    if watch:
        watch()
    while len(played) < count:
        if not is_playing.any():  # a row that was cut can only be reset together with all others
            envs.restart()
            starts[:], is_playing = True, numbers < count
        actions = choose(view.observations, starts)
        starts = _padding(view, rows)
        ends = envs.step([actions], [rewards])
        if watch and is_playing[0]:
            watch()
        for _, row, _, episode in ends:
            starts[row] = True
            if episode is not None and is_playing[row]:
                played[int(numbers[row])] = episode
                numbers[row] += rows
        is_playing &= numbers < count
        if len(cut := np.flatnonzero(is_playing & (envs.stats.lengths >= max_steps))):
            played.update(zip(numbers[cut].tolist(), envs.stats.so_far(cut), strict=True))
            numbers[cut] += rows
            is_playing[cut] = False
    return [played[number] for number in range(count)]


def _padding(view: View, rows: int) -> np.ndarray:
    return np.zeros(rows, bool) if view.present is None else ~view.present


class BatchAgent:
    """What `Agent` is to one environment: it keeps each row's memory."""

    epsilon = 0.0

    def __init__(
        self, policy: Policy, envs: VectorEnvAdapter, seed: int, *, deterministic: bool
    ) -> None:
        (group,), rows, shape = envs.spec.groups, envs.spec.num_envs, policy.trunk.state_shape
        self._policy, self._rng = policy, None if deterministic else np.random.default_rng(seed)
        self._memory = np.zeros((rows, *shape), np.float32) if shape else None
        self._observed = ObservationCodec(group.observation_space)
        self._actions = ActionCodec(group.action_space)

    def __call__(self, observations: Arrays, starts: np.ndarray) -> Arrays:
        spec = self._policy.spec
        inputs = rearranged(observations, self._observed, spec.observations, spec.frame_stack)
        if self._memory is not None:
            inputs[STATE] = self._memory * ~starts[:, None, None, None]
        if self._rng is not None:
            inputs |= self._policy.head.draw_noise(self._rng, len(starts), epsilon=self.epsilon)
        results = act(self._policy, inputs)
        self._memory = results.pop(STATE, None)
        if _layout(self._actions) == _layout(spec.actions):
            return results
        return self._actions.encode(spec.actions.decode_batch(results))  # keys in another order


def rearranged(
    arrays: Mapping[str, np.ndarray], source: ObservationCodec, target: ObservationCodec, depth: int
) -> Arrays:
    """Lay [N, ...] out for `target`. Entries that `source` lacks, such as a critic's, are 0."""
    if _layout(source) == _layout(target):
        return dict(arrays)
    batch = next(array for name, array in arrays.items() if name != MASK).shape[: 1 + (depth > 1)]
    result = {k: np.zeros((*batch, *a.shape[1:]), a.dtype) for k, a in target.allocate(1).items()}
    found = {(field.path, field.space.shape): field for field in source.fields}
    for field in target.fields:
        if own := found.get((field.path, field.space.shape)):
            result[field.array][..., field.columns] = arrays[own.array][..., own.columns]
    return result | {name: arrays[name] for name in arrays.keys() & {MASK}}


def _layout(codec: ObservationCodec | ActionCodec) -> list[Any]:
    return [(field.path, field.array, field.columns) for field in codec.fields]


def choosing_batches_at_random(group: PolicyGroup, seed: int) -> ChooseBatch:
    """Uniformly among the legal actions."""
    codec, rng = ActionCodec(group.action_space), np.random.default_rng(seed)
    return lambda observations, starts: codec.sample(len(starts), observations.get(MASK), rng)
