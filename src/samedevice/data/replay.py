"""The replay buffer, for every space, with or without masks, memory and priorities.

Its rows are those of a `Ring`. Stacked observations are kept apart from them, in a `FrameRing`.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from samedevice.config import OffPolicyOptions
from samedevice.data.arrays import assign
from samedevice.data.frame_ring import CHUNK_BYTES, FrameRing
from samedevice.data.minibatches import WEIGHTS
from samedevice.data.parallel import DataParallelGroup
from samedevice.data.ring import BOOKKEEPING, Ring
from samedevice.data.rollout import Batch
from samedevice.data.sum_tree import SumTree
from samedevice.envs.spaces.actions import CHOICES, CONTROLS
from samedevice.envs.spaces.masks import MASK
from samedevice.envs.spaces.nested import Arrays
from samedevice.errors import warn
from samedevice.nn.memory import STATE, plan_sequences
from samedevice.nn.policy import READ_MASK, Policy
from samedevice.nn.spec import PolicySpec
from samedevice.placement import HOST, Request, download

DEFAULT_SIZE = 1_000_000
DEFAULT_BYTES = 2 * 2**30
# A reward, three flags, a priority and a stack's reach.
BOOKKEEPING_BYTES = 16
TERMINAL = "terminal"
# Writing or sampling a few rows costs as much as a small gradient step, so both are batched: new
# transitions wait until they are this share of the stored ones, and this many are drawn at once.
PENDING_SHARE = 0.1
SAMPLED_AT_ONCE = 4096


class ReplaySample(NamedTuple):
    """This learner's B transitions of a minibatch, chosen on the host and not yet fetched."""

    rows: np.ndarray
    next_rows: np.ndarray
    rewards: np.ndarray
    """The discounted sum of up to n rewards."""
    discounts: np.ndarray
    """The weight of the next state's value: 0 after a terminal step."""
    lengths: np.ndarray
    """How many rewards were summed."""
    weight: float
    """This learner's weight in the average of all learners' gradients."""
    shard: slice
    """Which of all the learners' transitions these are. The fields below cover all of them."""
    firsts: np.ndarray | None = None
    """The row that was drawn for each sequence, which without memory is one transition."""
    importance: np.ndarray | None = None
    """Each transition's weight in the loss, if they differ. Padding weighs nothing."""
    goals: np.ndarray | None = None
    """With HER, a goal for each of this learner's transitions, which counts where `relabelled`."""
    relabelled: np.ndarray | None = None
    is_known: np.ndarray | None = None
    """With HER and memory, false for a step whose effect for the new goal is unknown."""


class ReplayBuffer(Ring):
    """Rows are chosen on the host. With a `group` of learners, each takes its shard of them."""

    def __init__(
        self,
        policy: Policy,
        options: OffPolicyOptions,
        n_envs: int,
        group: DataParallelGroup | None = None,
    ) -> None:
        spec, depth = policy.spec, policy.spec.frame_stack
        example, frame = example_row(spec, policy.trunk.state_shape), spec.observations.allocate(1)
        row_bytes = _bytes_of(example) + BOOKKEEPING_BYTES
        # Only a run that an earlier release began has no size. It has to keep the one that it had,
        # which was chosen for whole stacks.
        size = options.buffer_size or _fitting_size(row_bytes + (depth - 1) * _bytes_of(frame))
        super().__init__(policy, size, n_envs, None)
        self.check(options)
        self._group = group or DataParallelGroup()
        self._bucketed = policy.device.type == "cuda" or options.fused
        if depth > 1:
            example = {name: array for name, array in example.items() if name not in frame}
        self._observed = [k for k in example if k not in (CHOICES, CONTROLS, MASK, STATE)]
        self._masks, self._reads_mask = [MASK] * spec.masked, spec.reads_mask
        self._transition = [name for name in example if name != STATE]

        home = policy.device if options.buffer_device == "device" else HOST
        self._allocate(example, row_bytes, home)
        self.frames = FrameRing(spec, self._length, n_envs, home) if depth > 1 else None
        self.rewards = np.zeros(self._rows, np.float32)
        self.is_step, self.is_first, self.is_terminal = np.zeros((3, self._rows), bool)
        self._tree = SumTree(self._rows) if options.prioritized_replay else None
        self._top_priority, self.rows_in_use = 1.0, 0
        self._pending: list[Batch] = []
        self._pending_rows = 0
        self._sampled: list[ReplaySample] = []

    def is_empty(self) -> bool:
        return not self.is_step[: self.rows_in_use].any()

    def add(self, batch: Batch) -> None:
        """The batch may wait, before it can be sampled, until the next `flush`."""
        if self._pending and self._pending[-1].starts[-1].tobytes() != batch.starts[0].tobytes():
            self.flush()  # the environments were restarted in between
        self._pending.append(batch)
        self._pending_rows += batch.rewards.size
        if self._pending_rows >= PENDING_SHARE * self.rows_in_use:
            self.flush()

    def fill(self, batch: Batch) -> None:
        """Write a part of a dataset."""
        self.add(batch)
        self.end_iteration([batch])

    def flush(self) -> None:
        """Write what was added, and forget what was sampled ahead."""
        pending, self._pending, self._pending_rows, self._sampled = self._pending, [], 0, []
        if pending:
            self._write(pending[0] if len(pending) == 1 else _in_sequence(pending))

    def end_iteration(self, batches: list[Batch]) -> None:
        self.flush()
        if (rewards := np.concatenate([batch.rewards for batch in batches])).any():
            self.reward_sizes.update(np.abs(rewards[rewards != 0]))

    def _write(self, batch: Batch) -> np.ndarray:
        """Return the [T, N] rows of its steps."""
        positions, rows = self._advance(batch)
        self.rows_in_use = self._in_use(self._newest)
        steps, finals = rows[:-1], self.ahead(rows[:-1][batch.truncated], 1)

        self.rewards[steps] = batch.rewards
        self.is_terminal[steps] = batch.starts[1:] & ~batch.truncated
        self.is_first[rows] = batch.starts
        self.is_step[steps] = True if batch.present is None else batch.present[:-1]
        self.is_step[rows[-1]] = self.is_step[finals] = self.is_first[finals] = False
        observations, last_observations = batch.observations, batch.last_observations
        if self.frames:
            self.frames.write(positions, batch)
            observations, last_observations = map(_masks_in, (observations, last_observations))
        if observations:
            self.storage.write(rows, observations)
        memory = {} if batch.memory is None else {STATE: batch.memory}
        self.storage.write(steps, batch.actions | memory)
        if len(finals) and last_observations:
            self.storage.write(finals, last_observations)
        if self._tree is not None:
            changed = np.concatenate([rows.ravel(), finals])
            self._tree.set(changed, self._top_priority * self.is_step[changed])
        return steps

    def uniform_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw rows that have a transition."""
        rows = (rng.random(count) * self.rows_in_use).astype(np.int64)
        while missing := count - np.count_nonzero(has_step := self.is_step[rows]):
            rows[~has_step] = rng.random(missing) * self.rows_in_use
        return rows

    def sample(
        self, options: OffPolicyOptions, rng: np.random.Generator, progress: float = 0.0
    ) -> ReplaySample:
        """Draw a minibatch of n-step transitions. `flush` before changing any argument."""
        if self._sampled:
            return self._sampled.pop()
        length = self._sequence_length(options)
        count, shard, weight = options.batch_size // length, slice(0, None), 1.0
        if self._group.size > 1:
            shard, weight = self._group.shard(np.arange(count) * length, count * length)
        if self._tree is None and not self._has_memory:
            rows = self.uniform_rows(max(SAMPLED_AT_ONCE // count, 1) * count, rng)
            columns = self._summed(rows, options)
            fields = (column.reshape(-1, count)[:, shard] for column in columns)
            self._sampled = list(map(ReplaySample, *fields, repeat(weight), repeat(shard)))
            return self._sampled.pop()

        if self._tree is None:
            firsts, importance = self.uniform_rows(count, rng), np.ones(count)
        else:
            firsts, beta = self._tree.draw(count, rng), options.prioritized_replay_beta
            beta += (1 - beta) * progress
            importance = (self._tree.leaves[firsts].min() / self._tree.leaves[firsts]) ** beta
        rows = self.sequences(firsts, length).T.ravel()
        importance = self.is_step[rows] / self.is_step[rows].mean() * np.repeat(importance, length)
        own = self._summed(rows[shard], options)
        return ReplaySample(*own, weight, shard, firsts, importance.astype(np.float32))

    def _summed(
        self, rows: np.ndarray, options: OffPolicyOptions
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The first fields of a sample."""
        rewards, discounts, lengths = self.n_step(rows, options.n_steps, np.float32(options.gamma))
        if options.norm_reward:
            rewards /= np.float32(self.reward_scale())
        return rows, self.ahead(rows, lengths), rewards, discounts, lengths

    def noise(self, sample: ReplaySample, shape: tuple[int, ...], rng: np.random.Generator) -> Any:
        """This learner's part of standard normal noise [draws, batch_size, width]."""
        return rng.standard_normal(shape, np.float32)[:, sample.shard][:, : len(sample.rows)]

    def request(self, sample: ReplaySample, options: OffPolicyOptions) -> Request:
        """What to fetch for a sample.

        "now" is the observations, masks and actions, and "next" the observations and masks up to
        `n_steps` later. "rewards", "discounts" and any "weights" are [B].
        """
        now = self.storage.take(sample.rows, self._transition)
        after = self.storage.take(sample.next_rows, self._observed + self._masks)
        if self.frames and not self._has_memory:
            now |= self._stacks(sample.rows)
            after |= self._stacks(sample.next_rows)
        request: Request = {"now": now, "next": after}
        request["rewards"], request["discounts"] = sample.rewards, sample.discounts
        if sample.importance is None or sample.firsts is None:
            return request
        if self._has_memory:
            length = len(sample.importance) // len(sample.firsts)
            firsts = np.repeat(sample.firsts, length)[sample.shard][::length]
            steps = np.tile(np.arange(length), len(firsts))
            now |= self._unrolled(firsts, steps, length, options.burn_in)
            longer = length + options.n_steps
            after |= self._unrolled(firsts, steps + sample.lengths, longer, options.burn_in)
        return request | {WEIGHTS: sample.importance[sample.shard]}

    def new_goals(self, sample: ReplaySample) -> Request:
        """With HER, what to add to a request for observations, as many for each transition."""
        return {}

    def relabel(self, *parts: Any) -> None:
        """With HER, write the new goals into those parts of a fetched minibatch that have any."""

    def transitions(self, rows: np.ndarray) -> Request:
        """Single transitions: observations, masks, actions, and which are terminal."""
        taken = self.storage.take(rows, self._transition) | self._stacks(rows)
        return taken | {TERMINAL: self.is_terminal[rows]}

    def gather(self, rows: np.ndarray) -> Arrays:
        """Copy the observations, masks and actions of some rows out of a buffer on the host."""
        taken = self.storage.take(rows, self._transition) | self._stacks(rows)
        return {name: column.take(indices, 0) for name, (column, indices) in taken.items()}

    def _stacks(self, rows: np.ndarray) -> Request:
        """Nothing, if the observations are not stacked and so lie in the rows themselves."""
        return self.frames.take(*self._locate(rows)) if self.frames else {}

    def _locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's position, counted without wrapping round, and its agent."""
        wrapped, agents = np.divmod(rows, self.n_envs)
        newest = self._newest[agents]
        return newest - (newest - wrapped) % self._length, agents

    def _unrolled(
        self, firsts: np.ndarray, wanted: np.ndarray, length: int, burn_in: int
    ) -> Request:
        """The observations that unroll to the `wanted` steps of each sequence, and their plan.

        A window starts from the state that the actor had, and starts afresh with each episode.
        """
        rows, starts = (each.T for each in self.windows(firsts, burn_in, length))
        starts[:, 0] = True
        windows = np.repeat(np.arange(len(firsts)), len(wanted) // len(firsts))
        cells, rows = windows * rows.shape[1] + burn_in + wanted, rows.ravel()
        begins, plan = plan_sequences(starts.ravel(), cells, bucketed=self._bucketed)
        states = self.storage.take(rows[begins], [STATE])
        if self._reads_mask:
            states |= {READ_MASK: self.storage.take(rows)[MASK]}
        return self.storage.take(rows, self._observed) | self._stacks(rows) | states | plan

    def update_priorities(self, sample: ReplaySample, errors: Tensor, alpha: float) -> None:
        assert self._tree and sample.firsts is not None and sample.importance is not None
        if len(errors) < len(sample.importance) or self._group.size > 1:
            errors = self._group.all_gather(errors, sample.shard, len(sample.importance))
        by_sequence = download({"": errors})[""].reshape(len(sample.firsts), -1)
        priorities = self._priorities(sample.firsts, by_sequence.T, alpha)
        self._tree.set(sample.firsts, priorities)
        self._top_priority = max(self._top_priority, float(priorities.max()))

    def state(self) -> dict[str, Any]:
        """In chunks, which are views, so that saving takes no second copy of the buffer."""
        self.flush()
        chunks, stride = [], max(CHUNK_BYTES // self._row_bytes, 1)
        for start in range(0, self.rows_in_use, stride):
            rows = slice(start, min(start + stride, self.rows_in_use))
            chunk = {name: getattr(self, name)[rows] for name in BOOKKEEPING}
            if self._tree is not None:
                chunk["priorities"] = self._tree.leaves[rows]
            chunks.append(chunk | self.storage.on_host(rows))
        state = {"chunks": chunks, "newest": self._newest, "top_priority": self._top_priority}
        if self.frames:
            state["frames"] = self.frames.state(int(self._newest.max()))
        return state

    def restore(self, state: dict[str, Any]) -> None:
        assign(self._newest, state["newest"])
        self.rows_in_use = self._in_use(self._newest)
        self._top_priority, start = state["top_priority"], 0
        for stored in state["chunks"]:
            chunk = {name: np.asarray(array) for name, array in stored.items()}
            rows = np.arange(start, start + len(chunk["rewards"]))
            start += len(rows)
            for name in BOOKKEEPING:
                getattr(self, name)[rows] = chunk.pop(name)
            if self._tree is not None:
                self._tree.set(rows, chunk.pop("priorities"))
            if self.frames and "frames" not in state:
                self._restore_stacks(self.frames, rows, chunk)
            self.storage.write(rows, chunk)
        if self.frames and "frames" in state:
            self.frames.restore(state["frames"])
        elif self.frames:
            positions = self._oldest() + np.arange(self._length)[:, None]
            rows = positions % self._length * self.n_envs + np.arange(self.n_envs)
            self.frames.find_reach(positions, self.is_first[rows])

    def _restore_stacks(self, frames: FrameRing, rows: np.ndarray, chunk: Arrays) -> None:
        """Take whole stacks out of a chunk. `TensorReplayBuffer` saves such, as 0.1.0 did."""
        positions, agents = self._locate(rows)
        is_used = positions >= 0  # one ring can be shorter than the others
        stacks = {name: chunk.pop(name)[is_used] for name in frames.storage.columns}
        positions, agents = positions[is_used], agents[is_used]
        frames.restore_stacks(positions, agents, stacks, positions == self._oldest()[agents])

    def _oldest(self) -> np.ndarray:
        """The oldest position that each ring holds."""
        return np.maximum(self._newest + 1 - self._length, 0)


def _fitting_size(row_bytes: int) -> int:
    return max(min(DEFAULT_SIZE, DEFAULT_BYTES // row_bytes), 1)


def default_size(specs: Sequence[PolicySpec], stores_stacks: bool) -> int:
    """A million steps, or as many as fit in DEFAULT_BYTES for every policy group."""

    def row_bytes(spec: PolicySpec) -> int:
        # A user's encoder, which is not built yet, may return two streams, each with a memory.
        streams = 1 + (spec.custom_encoder or spec.is_asymmetric)
        state = streams, 1 + (spec.memory == "lstm"), spec.memory_size
        row = _bytes_of(example_row(spec, state if spec.memory else None)) + BOOKKEEPING_BYTES
        further_frames = spec.frame_stack - 1 if stores_stacks else 0
        return row + further_frames * _bytes_of(spec.observations.allocate(1))

    largest = max(map(row_bytes, specs))
    if (size := _fitting_size(largest)) < DEFAULT_SIZE:
        warn(
            f"buffer_size is {size:,}, which at {largest:,} bytes a step is what fits in "
            f"{DEFAULT_BYTES / 2**30:g} GiB. Set buffer_size for another size: the usual "
            f"{DEFAULT_SIZE:,} would take {DEFAULT_SIZE * largest / 2**30:,.1f} GiB."
        )
    return size


def _in_sequence(batches: list[Batch]) -> Batch:
    """Concatenate consecutive batches along time."""

    def joined(parts: list[Any], overlap: bool = False) -> Any:
        """With `overlap` they are [T + 1, ...], and each one's last row is the next one's first."""
        if isinstance(parts[0], dict):
            return {name: joined([part[name] for part in parts], overlap) for name in parts[0]}
        if parts[0] is None:
            return None
        return np.concatenate([*(p[:-1] for p in parts[:-1]), parts[-1]] if overlap else parts)

    states = "observations", "starts", "present"
    names = *states, "actions", "rewards", "truncated", "memory"
    fields = {k: joined([getattr(each, k) for each in batches], k in states) for k in names}
    finals = [each.last_observations for each in batches if each.last_observations]
    outcomes = [step for each in batches for step in each.outcomes or ()]
    return Batch(**fields, last_observations=joined(finals or [{}]), outcomes=outcomes or None)


def _masks_in(observations: Arrays) -> Arrays:
    return {MASK: observations[MASK]} if MASK in observations else {}


def _bytes_of(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def example_row(spec: PolicySpec, state_shape: tuple[int, ...] | None) -> Arrays:
    """What one step adds to the buffer, which of a stack is one frame."""
    row, actions = spec.observations.allocate(1), spec.actions
    if spec.masked:
        row[MASK] = np.zeros((1, actions.mask_width), bool)
    row |= actions.allocate(1)
    if state_shape is not None:
        row[STATE] = np.zeros((1, *state_shape), np.float32)
    return row
