"""The one replay buffer, for every space, with or without masks, memory and priorities."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
from torch import Tensor

from samedevice.algorithms.draws import Draw, Transitions
from samedevice.algorithms.peers import Peers
from samedevice.algorithms.priorities import SumTree
from samedevice.algorithms.ring import FLAGS, Ring
from samedevice.config import OffPolicyOptions
from samedevice.data.rollout import Batch
from samedevice.envs.actions import CHOICES, CONTROLS
from samedevice.envs.frames import FrameStack
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.errors import OptionError
from samedevice.kernels.arrays import Steps
from samedevice.nn.memory import STATE, plan_sequences
from samedevice.nn.network import Policy
from samedevice.nn.normaliser import Tensors
from samedevice.placement import HOST, Columns, require_room

DEFAULT_SIZE = 1_000_000
DEFAULT_BYTES = 2 * 2**30
CHUNK_BYTES = 16 * 2**20
# A reward, three flags and a priority.
BOOKKEEPING_BYTES = 16
DRAWN_AT_ONCE = 64
MIN_PRIORITY = 1e-6
TERMINAL = "terminal"


class Replay:
    def __init__(self, policy: Policy, options: OffPolicyOptions, n_envs: int) -> None:
        self.device = policy.device
        self._has_memory = policy.trunk.state_shape is not None
        example = _example_row(policy)
        self._per_step = [name for name in (CHOICES, CONTROLS, MASK) if name in example]
        self._observed = [name for name in example if name not in (*self._per_step, STATE)]
        self._row_bytes = sum(array.nbytes for array in example.values()) + BOOKKEEPING_BYTES
        self.size = options.buffer_size or min(DEFAULT_SIZE, DEFAULT_BYTES // self._row_bytes)
        home = self.device if options.buffer_device == "device" else HOST
        what = f"buffer_size {self.size:,}, at {self._row_bytes:,} bytes a step,"
        require_room(what, self.size * self._row_bytes, home, "buffer_size")
        self.ring = Ring(self.size // n_envs + 1, n_envs)
        self.columns = Columns(example, self.ring.size, home)
        self._tree = SumTree(self.ring.size) if options.prioritized_replay else None
        self._top_priority = 1.0

    @cached_property
    def for_kernels(self) -> Steps:
        return Steps.of(self.columns.on_host(slice(None)))

    def check(self, options: OffPolicyOptions) -> None:
        """A batch must not wrap round onto itself, even if every step of it is truncated."""
        least = (2 * options.train_freq + 1) * self.ring.n_envs
        if self.size < least:
            raise OptionError(
                f"buffer_size {self.size:,} is too small for train_freq {options.train_freq} with "
                f"{self.ring.n_envs} environments. It must be at least {least:,}.",
                "buffer_size",
            )

    def add(self, batch: Batch) -> None:
        rows, last_rows = self.ring.add(batch)
        memory = {} if batch.memory is None else {STATE: batch.memory}
        self.columns.write(rows, batch.observations)
        self.columns.write(rows[:-1], batch.actions | memory)
        if len(last_rows):
            self.columns.write(last_rows, batch.last_observations)
        if self._tree is not None:
            changed = np.concatenate([rows.ravel(), last_rows])
            self._tree.set(changed, self._top_priority * self.ring.is_step[changed])

    def draws(
        self,
        count: int,
        options: OffPolicyOptions,
        progress: float,
        reward_scale: float,
        rng: np.random.Generator,
        peers: Peers,
    ) -> Iterator[Draw]:
        """Yield minibatches. Plain ones do not depend on each other, and are drawn many at once."""
        if self._has_memory or self._tree is not None:
            for _ in range(count):
                yield self._weighted_draw(options, progress, reward_scale, rng, peers)
            return
        size = options.batch_size
        own, share = peers.part(np.arange(size), size)
        for first in range(0, count, DRAWN_AT_ONCE):
            rows = self.ring.draw(min(count - first, DRAWN_AT_ONCE) * size, rng)
            columns = self._outcomes(rows, options, reward_scale)
            for draw in map(
                Draw, *[each.reshape(-1, size)[:, own] for each in columns], repeat(own)
            ):
                peers.share = share
                yield draw

    def _weighted_draw(
        self,
        options: OffPolicyOptions,
        progress: float,
        reward_scale: float,
        rng: np.random.Generator,
        peers: Peers,
    ) -> Draw:
        length = min(options.sequence_length, options.batch_size) if self._has_memory else 1
        firsts, weights = self._first_rows(options.batch_size // length, options, progress, rng)
        rows = firsts
        if self._has_memory:
            rows, is_real = self._sequences(firsts, length)
            weights = is_real / is_real.mean() * np.repeat(weights, length)
        own, peers.share = peers.part(np.arange(0, len(rows), length), len(rows))
        return Draw(*self._outcomes(rows[own], options, reward_scale), own, firsts, weights)

    def _outcomes(
        self, rows: np.ndarray, options: OffPolicyOptions, reward_scale: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The first fields of a `Draw`."""
        rewards, discounts, lengths = self.ring.returns(rows, options.n_steps, options.gamma)
        rewards /= np.float32(reward_scale)
        return rows, self.ring.ahead(rows, lengths), rewards, discounts, lengths

    def on_device(self, draw: Draw, options: OffPolicyOptions, along: Arrays) -> Transitions:
        """`along` crosses with the minibatch, and arrives in `now`."""
        targets = {"rewards": draw.rewards, "discounts": draw.discounts}
        if (weights := draw.weights) is not None:
            targets["weights"] = weights
        now = dict.fromkeys(self._observed + self._per_step, draw.steps)
        after = dict.fromkeys(self._observed + [MASK] * (MASK in now), draw.next_rows)
        requests = [(now, along), (after, {})]
        if self._has_memory:
            both = zip(requests, self._windows(draw, options), strict=True)
            requests = [(rows | window, sent | plan) for (rows, sent), (window, plan) in both]
        first, second, sent = self.columns.read([*requests, ({}, targets)], self.device)
        return Transitions(first, second, sent["rewards"], sent["discounts"], sent.get("weights"))

    def steps_at(self, rows: np.ndarray, along: Arrays) -> Tensors:
        """Return single steps on the device: observations, actions, and which are terminal."""
        wanted = dict.fromkeys([*self._observed, *self._per_step], rows)
        along = along | {TERMINAL: self.ring.is_terminal[rows]}
        return self.columns.read([(wanted, along)], self.device)[0]

    def summed(
        self, reward: Callable[[Tensors], Tensor], draw: Draw, options: OffPolicyOptions
    ) -> Tensor:
        """Sum another reward over the same steps as the draw's own rewards are summed over."""
        later, lengths = np.arange(options.n_steps), draw.lengths[:, None]
        rows = self.ring.ahead(draw.steps[:, None], np.minimum(later, lengths - 1))
        discounts = (options.gamma**later * (later < lengths)).astype(np.float32)
        steps = self.steps_at(rows.ravel(), {"discounts": discounts})
        return (reward(steps).view(rows.shape) * steps["discounts"]).sum(1)

    def _first_rows(
        self, count: int, options: OffPolicyOptions, progress: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._tree is None:
            return self.ring.draw(count, rng), np.ones(count)
        rows = self._tree.draw(count, rng)
        beta = options.prioritized_replay_beta + (1 - options.prioritized_replay_beta) * progress
        priorities = self._tree.leaves[rows]
        return rows, (priorities.min() / priorities) ** beta

    def _sequences(self, firsts: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of each sequence end to end, and which of them are steps rather than padding."""
        _, room = self.ring.room(firsts)
        rows = self.ring.ahead(
            firsts[:, None], np.minimum(np.arange(length), room[:, None])
        ).ravel()
        return rows, self.ring.is_step[rows]

    def _windows(self, draw: Draw, options: OffPolicyOptions) -> list[tuple[Arrays, Arrays]]:
        """One for the draw's steps, and one for what they led to."""
        assert draw.firsts is not None and draw.all_weights is not None
        length = len(draw.all_weights) // len(draw.firsts)
        firsts = draw.firsts[draw.own.start // length : draw.own.stop // length]
        steps = np.tile(np.arange(length), len(firsts))
        return [
            self._window(firsts, steps, length, options.burn_in),
            self._window(firsts, steps + draw.lengths, length + options.n_steps, options.burn_in),
        ]

    def _window(
        self, firsts: np.ndarray, wanted: np.ndarray, length: int, burn_in: int
    ) -> tuple[Arrays, Arrays]:
        """The rows that unroll to the `wanted` steps of each sequence, and the plan to do it.

        A window starts from the state that the actor had, and starts afresh with each episode.
        """
        before, after = self.ring.room(firsts)
        offsets = np.arange(-burn_in, length).clip(-before[:, None], after[:, None])
        rows = self.ring.ahead(firsts[:, None], offsets)
        # The newest row has no stored state yet, so it always continues from the row before.
        starts = self.ring.is_first[rows] & self.ring.is_step[rows] | (offsets == -before[:, None])
        starts[:, 0] = True
        windows = np.repeat(np.arange(len(firsts)), len(wanted) // len(firsts))
        plan = plan_sequences(starts.ravel(), windows * rows.shape[1] + burn_in + wanted)
        return dict.fromkeys(self._observed, rows.ravel()) | {STATE: rows[starts]}, plan

    def reprioritise(self, draw: Draw, errors: np.ndarray, alpha: float) -> None:
        """A sequence's priority is the mean error of its steps."""
        assert self._tree is not None and draw.firsts is not None and draw.all_weights is not None
        # Divergence is reported with the metrics. Until then the tree has to stay usable.
        sizes = np.nan_to_num(np.abs(errors, dtype=np.float64), posinf=0.0)
        sizes, weights = (a.reshape(len(draw.firsts), -1) for a in (sizes, draw.all_weights))
        priorities = (np.average(sizes, axis=1, weights=weights) + MIN_PRIORITY) ** alpha
        self._tree.set(draw.firsts, priorities)
        self._top_priority = max(self._top_priority, float(priorities.max()))

    def state(self) -> dict[str, Any]:
        """In chunks, which are views, so that saving takes no second copy of the buffer."""
        ring, stride = self.ring, max(CHUNK_BYTES // self._row_bytes, 1)
        chunks = []
        for start in range(0, ring.rows_in_use, stride):
            rows = slice(start, min(start + stride, ring.rows_in_use))
            chunk = {name: getattr(ring, name)[rows] for name in ("rewards", *FLAGS)}
            if self._tree is not None:
                chunk["priorities"] = self._tree.leaves[rows]
            chunks.append(chunk | self.columns.on_host(rows))
        return {"chunks": chunks, "newest": ring.newest, "top_priority": self._top_priority}

    def restore(self, state: dict[str, Any]) -> None:
        self.ring.newest, self._top_priority = state["newest"], state["top_priority"]
        start = 0
        for stored in state["chunks"]:
            chunk = {name: np.asarray(array) for name, array in stored.items()}
            rows = np.arange(start, start + len(chunk["rewards"]))
            start += len(rows)
            for name in ("rewards", *FLAGS):
                getattr(self.ring, name)[rows] = chunk.pop(name)
            if self._tree is not None:
                self._tree.set(rows, chunk.pop("priorities"))
            self.columns.write(rows, chunk)


def _example_row(policy: Policy) -> Arrays:
    spec, actions = policy.spec, policy.spec.actions
    row = FrameStack(spec.observations.allocate(1), spec.frame_stack).arrays
    if spec.masked:
        row[MASK] = np.zeros((1, actions.mask_width), bool)
    row |= actions.allocate(1)
    if policy.trunk.state_shape is not None:
        row[STATE] = np.zeros((1, *policy.trunk.state_shape), np.float32)
    return row
