"""The replay buffer of a tensor environment, written and sampled on its device with no wait.

Its rows are `ReplayBuffer`'s, so either restores what the other saved. Stacks are stored whole.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samedevice.config import OffPolicyOptions
from samedevice.data.arrays import assign
from samedevice.data.frame_ring import CHUNK_BYTES
from samedevice.data.minibatches import WEIGHTS
from samedevice.data.replay import ReplayBuffer, example_row
from samedevice.data.ring import BOOKKEEPING, Ring
from samedevice.data.rollout import Batch
from samedevice.envs.spaces.frames import FrameStack
from samedevice.envs.spaces.masks import MASK
from samedevice.errors import OptionError
from samedevice.nn.distributions import Tensors
from samedevice.nn.memory import RESTARTS, STATE, WANTED_CELLS
from samedevice.nn.policy import READ_MASK, Policy
from samedevice.placement import (
    GATHER,
    Request,
    device_generator,
    download,
    to_device,
    writing_distinct_rows,
)

PRIORITIES = "priorities"


class TensorSample(NamedTuple):
    """A minibatch before it is gathered."""

    firsts: Tensor
    """The row that was drawn for each sequence, which without memory is one transition."""
    ratios: Tensor
    """The lowest priority among those, over each one's own."""
    beta: float
    size: int
    weight: float = 1.0


class Gather(NamedTuple):
    """Makes a minibatch. Equal ones run the same operators, and so share a CUDA graph."""

    replay: "TensorReplayBuffer"
    length: int
    burn_in: int
    n_steps: int
    norm_reward: bool

    def __call__(self, request: dict[str, Any]) -> dict[str, Any]:
        replay, length = self.replay, self.length
        firsts, ratios, beta, gamma = map(request.pop, ("firsts", "ratios", "beta", "gamma"))
        rows = replay.sequences(firsts, length)  # [length, sequences]
        counts = replay.is_step[rows]
        weights = counts * ratios**beta * (counts.numel() / counts.sum().clamp(min=1))
        rows = rows.flatten()
        rewards, discounts, lengths = replay.n_step(rows, self.n_steps, gamma)
        if self.norm_reward:
            rewards = rewards / replay.reward_scale()

        now = replay.take(rows, replay.masks + replay.actions)
        after = replay.take(next_rows := replay.ahead(rows, lengths), replay.masks)
        if STATE in replay.storage.columns:
            cells = torch.arange(len(rows), device=rows.device) + self.burn_in * len(firsts)
            now |= replay.unrolled(firsts, self.burn_in, length) | {WANTED_CELLS: cells}
            after |= replay.unrolled(firsts, self.burn_in, length + self.n_steps)
            after[WANTED_CELLS] = cells + lengths * len(firsts)
        else:
            now |= replay.take(rows, replay.observed)
            after |= replay.take(next_rows, replay.observed)
        minibatch = {"now": now, "next": after, "rewards": rewards, "discounts": discounts}
        return request | minibatch | {WEIGHTS: weights.flatten().float()}


class TensorReplayBuffer(Ring):
    """A row with no transition can be drawn, and then weighs nothing."""

    def __init__(
        self, policy: Policy, options: OffPolicyOptions, n_envs: int, call: Callable[..., Any]
    ) -> None:
        """`call` runs a function of tensors that stay where they are: see `Backend.call`."""
        spec, device = policy.spec, policy.device
        assert options.buffer_size
        super().__init__(policy, options.buffer_size, n_envs, device)
        self.check(options)
        self._policy, self._options, self._call = policy, options, call
        stacks = FrameStack(spec.observations.allocate(1), spec.frame_stack).arrays
        example = example_row(spec, policy.trunk.state_shape) | stacks
        self.observed, self.masks = [*stacks], [MASK] * spec.masked
        self.actions = [*spec.actions.allocate(1)]
        example |= {k: np.zeros(1, np.float32 if k == "rewards" else bool) for k in BOOKKEEPING}
        if options.prioritized_replay:
            example[PRIORITIES] = np.zeros(1)
        self._allocate(example, sum(array.nbytes for array in example.values()), device)
        self.rewards, self.is_step, self.is_first, self.is_terminal = map(
            self.storage.columns.get, BOOKKEEPING
        )
        self._top_priority = torch.ones((), dtype=torch.float64, device=device)
        self._uniform, self._errors = self._top_priority.new_empty(0), torch.empty(0, device=device)

    def check(self, options: OffPolicyOptions) -> None:
        if options.train_freq_unit != "step":
            raise OptionError(
                "train_freq cannot count episodes while rollouts stay on the GPU, since finding "
                "their ends would wait for it at each step.",
                "train_freq_unit",
            )
        super().check(options)

    def is_empty(self) -> bool:
        """Finding out would wait, and drawing from an empty buffer does no harm."""
        return False

    def flush(self) -> None:
        """Nothing waits to be written."""

    def end_iteration(self, batches: list[Batch]) -> None:
        """The sizes of rewards are taken in as they are written."""

    def add(self, batch: Batch) -> None:
        self._call(self._write, batch)

    def fill(self, batch: Batch) -> None:
        """Write a part of a dataset, which is in NumPy arrays."""
        finals = {name: array[1:].copy() for name, array in batch.observations.items()}
        for name, array in batch.last_observations.items():
            finals[name][batch.truncated] = array
        arrays = replace(batch, last_observations=finals, rewards=batch.rewards.astype(np.float32))
        self._write(Batch(**to_device(vars(arrays), self._policy.device)))

    def _write(self, batch: Any) -> None:
        (_, rows), nowhere = self._advance(batch), torch.zeros_like(batch.truncated)
        is_step = ~nowhere if batch.present is None else batch.present[:-1]

        # A final observation follows every step, and is overwritten unless the step truncated.
        finals = batch.last_observations | {"is_first": nowhere, "is_step": nowhere}
        states = batch.observations | {"is_first": batch.starts}
        steps = batch.actions | {"rewards": batch.rewards, "is_terminal": batch.terminated}
        steps |= {"is_step": is_step} | ({} if batch.memory is None else {STATE: batch.memory})
        self._put(rows[-1:], self._with_priorities({"is_step": nowhere[:1]}))
        self._put(self.ahead(rows[:-1], 1), self._with_priorities(finals))
        self._put(rows, states)
        self._put(rows[:-1], self._with_priorities(steps))
        self.reward_sizes.update(batch.rewards.abs().flatten(), batch.rewards.flatten() != 0)

    def _with_priorities(self, values: Tensors) -> Tensors:
        if PRIORITIES not in self.storage.columns:
            return values
        return values | {PRIORITIES: values["is_step"].double() * self._top_priority}

    def _put(self, rows: Tensor, values: Tensors) -> None:
        with writing_distinct_rows():
            for name, each in values.items():
                self.storage.columns[name].index_copy_(0, rows.flatten(), each.flatten(0, 1))

    def take(self, rows: Tensor, names: list[str]) -> Tensors:
        return {name: self.storage.columns[name].index_select(0, rows) for name in names}

    def unrolled(self, firsts: Tensor, burn_in: int, length: int) -> Tensors:
        """The observations and stored states from `burn_in` steps before each sequence."""
        rows, restarts = self.windows(firsts, burn_in, length)
        taken = self.take(rows.flatten(), [*self.observed, STATE]) | {RESTARTS: restarts}
        if self._policy.spec.reads_mask:
            taken[READ_MASK] = self.take(rows.flatten(), self.masks)[MASK]
        return taken

    def sample(
        self, options: OffPolicyOptions, rng: np.random.Generator, progress: float
    ) -> TensorSample:
        length = self._sequence_length(options)
        if self._uniform.shape != (shape := (2, options.batch_size // length)):
            self._uniform = self._uniform.new_empty(shape)
        self._uniform.uniform_(generator=device_generator(rng, self._uniform.device))
        draw = self._draw_by_priority if options.prioritized_replay else self._draw_uniformly
        beta = options.prioritized_replay_beta + (1 - options.prioritized_replay_beta) * progress
        firsts, ratios = self._call(draw, self._uniform)
        return TensorSample(firsts, ratios, beta, shape[1] * length)

    def noise(self, sample: TensorSample, shape: tuple[int, ...], rng: np.random.Generator) -> Any:
        """Standard normal, [draws, the sample's size, width]."""
        noise = self.rewards.new_empty((shape[0], sample.size, shape[2]))
        return noise.normal_(generator=device_generator(rng, noise.device))

    def _draw_uniformly(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        agents = (uniform[0] * self.n_envs).long()
        newest = self._newest[agents]
        age = (uniform[1] * newest.clamp(max=self._length - 1)).long()
        return self.ahead(agents, newest - 1 - age), torch.ones_like(uniform[0])

    def _draw_by_priority(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """In whole numbers, which add up the same in any order."""
        priorities = self.storage.columns[PRIORITIES]
        unit = self._top_priority * len(priorities) / 2**52
        cumulative = (priorities / unit).ceil().long().cumsum(0)
        firsts = torch.searchsorted(cumulative, (uniform[0] * cumulative[-1]).long(), right=True)
        drawn = priorities[firsts]
        return firsts, drawn.min() / drawn

    def request(self, sample: TensorSample, options: OffPolicyOptions) -> Request:
        """The minibatch is as `ReplayBuffer.request` describes it."""
        length = self._sequence_length(options)
        gather = Gather(self, length, options.burn_in, options.n_steps, options.norm_reward)
        numbers = {"beta": np.array(sample.beta), "gamma": np.array(options.gamma, np.float32)}
        return {"firsts": sample.firsts, "ratios": sample.ratios, **numbers, GATHER: gather}

    def update_priorities(self, sample: TensorSample, errors: Tensor, alpha: float) -> None:
        if self._errors.shape != errors.shape:
            self._errors = torch.empty_like(errors)
        # A copy, since an algorithm may take turns between graphs, each with results of its own.
        self._call(self._set_priorities, sample.firsts, self._errors.copy_(errors.detach()), alpha)

    def _set_priorities(self, firsts: Tensor, errors: Tensor, alpha: float) -> None:
        priorities = self._priorities(firsts, errors.view(-1, len(firsts)), alpha)
        # A row that was drawn twice gets the higher, whichever is written first.
        self.storage.columns[PRIORITIES].scatter_reduce_(
            0, firsts, priorities, "amax", include_self=False
        )
        self._top_priority.clamp_(min=priorities.max())

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = download(
            {"newest": self._newest, "top_priority": self._top_priority}
        )
        in_use = self._in_use(state["newest"])
        stride = max(CHUNK_BYTES // self._row_bytes, 1)
        starts = range(0, in_use, stride)
        chunks = [self.storage.on_host(slice(at, min(at + stride, in_use))) for at in starts]
        return state | {"chunks": chunks, "top_priority": float(state["top_priority"])}

    def restore(self, state: dict[str, Any]) -> None:
        host, start = None, 0
        if "frames" in state:  # it was saved from the host, where each frame is kept once
            options = self._options.model_copy(update={"buffer_device": "host"})
            (host := ReplayBuffer(self._policy, options, self.n_envs)).restore(state)
        for stored in state["chunks"]:
            chunk = {name: np.asarray(array) for name, array in stored.items()}
            rows = np.arange(start, start + len(chunk["rewards"]))
            self.storage.write(rows, chunk | (host.gather(rows) if host else {}))
            start += len(rows)
        assign(self._newest, state["newest"])
        self._top_priority.fill_(state["top_priority"])
