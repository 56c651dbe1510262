"""Learning: batches in, weights and metrics out."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from samedevice.algorithms.base import Algorithm, Coach
from samedevice.algorithms.cloning import Cloning
from samedevice.algorithms.gail import Adversary
from samedevice.algorithms.learnable import Clock, Learnable
from samedevice.algorithms.peers import Peers
from samedevice.config import Options, references
from samedevice.data.rollout import Batch, Rollout, Sampling
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.errors import DivergedError
from samedevice.nn.custom import running_norms
from samedevice.nn.network import build_policy
from samedevice.nn.plain import kernels
from samedevice.nn.spec import AnySpec
from samedevice.nn.statistics import ObservationStatistics
from samedevice.placement import (
    building_on_host,
    choose,
    download,
    is_small,
    load_weights,
    move,
    seeded_torch,
    threads_for,
)


class Streams(NamedTuple):
    """A run's independent generators."""

    acting: np.random.Generator
    learning: np.random.Generator
    building: np.random.Generator

    @classmethod
    def of(cls, seed: int | None) -> "Streams":
        return cls(*np.random.default_rng(seed).spawn(3))


class Blueprint(NamedTuple):
    """With the options, all that a learner is built from."""

    algorithm: type[Algorithm]
    spec: AnySpec
    slots: list[int]
    """Agents of each kind in one environment."""
    demonstrations: Batch | None


class Learner:
    """An algorithm for each kind of agent, and what helps them."""

    def __init__(self, blueprint: Blueprint, options: Options) -> None:
        kind, spec, slots, self._demonstrations = blueprint
        self.options, streams = options, Streams.of(options.seed)
        encoder, imitation = (
            references.resolved(options.encoder),
            getattr(options, "imitation", None),
        )
        with building_on_host(int(streams.building.integers(2**63))):
            self.policy = build_policy(spec, encoder)
            self.algorithms = [
                kind(member, options, (options.n_envs or 1) * count, streams.learning)
                for member, count in zip(self.policy.members, slots, strict=True)
            ]
            self.coach: Coach | None = kind.coach(self.algorithms, slots)
            if self._demonstrations and imitation == "gail":
                self.coach = Adversary(self.algorithms[0], self._demonstrations)
        self._parts: list[Learnable] = [*self.algorithms, *filter(None, [self.coach])]
        self._networks = torch.nn.ModuleList([self.policy, *(p.networks for p in self._parts)])
        self.placement = choose(options.device, self._networks)
        self._is_small = is_small(self._networks)
        move(self._networks, self.placement.device)

        self.peers = Peers()
        for part in self._parts:
            part.peers = self.peers
            part.prepare()
        self._statistics = [ObservationStatistics(member.observations) for member in spec.members]
        self._batches: list[list[Batch]] = []
        self._cloning = None
        if self._demonstrations:
            self._standardise([[self._demonstrations]])
            if imitation == "bc":
                self._cloning = Cloning(self.algorithms[0], self._demonstrations)

    def set_options(self, options: Options) -> None:
        for part in self._parts:
            part.set_options(options)
        self.options = options
        if self._cloning:
            self._cloning.follow_options()

    @contextmanager
    def working(self, steps: int) -> Iterator[None]:
        """Set torch's global state for an iteration. A user's dropout draws from its generator."""
        randomness: Any = nullcontext()
        if self.policy.spec.custom_encoder:
            seeds = np.random.SeedSequence([self.options.seed or 0, steps, self.peers.rank])
            randomness = seeded_torch(int(seeds.generate_state(1)[0]), self.placement.device)
        in_kernels = not all(algorithm.kernel_obstacle for algorithm in self.algorithms)
        if in_kernels:
            kernels("compiling")  # whose BLAS has to be loaded before its threads can be limited
        # A coach learns in torch, and is often the larger part.
        threads = threads_for(small=self._is_small, in_kernels=in_kernels and not self.coach)
        with threads, randomness, torch.enable_grad():
            yield

    def begin_iteration(self, clock: Clock) -> None:
        self._batches.clear()
        if self._cloning and clock.steps == 0:
            self._cloning.warm_start()

    def sampling(self, clock: Clock) -> Sampling:
        return self.algorithms[0].sampling(clock)

    def update(self, rollout: Rollout, clock: Clock) -> None:
        self._batches.append(rollout.batches)
        batches = self.coach.revise(rollout, clock) if self.coach else rollout.batches
        for algorithm, batch in zip(self.algorithms, batches, strict=True):
            algorithm.update(batch, clock)

    def end_iteration(self, clock: Clock) -> dict[str, float]:
        by_kind = [list(batches) for batches in zip(*self._batches, strict=True)]
        self._batches.clear()
        metrics: dict[str, float] = {}
        for index, (algorithm, batches) in enumerate(zip(self.algorithms, by_kind, strict=True)):
            prefix = f"kind{index}/" if len(by_kind) > 1 else ""
            metrics |= {prefix + k: v for k, v in algorithm.end_iteration(batches).items()}
        if self.coach:
            metrics |= self.coach.end_iteration(clock)
        if self.peers.is_joined:  # each has seen its own share
            norms = running_norms(self._networks)
            self.peers.average([b for n in norms for b in n.buffers() if b.is_floating_point()])
        # Only now, so that a batch is learned from exactly as it was acted on.
        self._standardise(by_kind)
        return metrics

    def _standardise(self, by_kind: list[list[Batch]]) -> None:
        each = zip(self.policy.members, self._statistics, by_kind, strict=True)
        for member, statistics, batches in each:
            if member.spec.norm_obs and (seen := _observations(batches)):
                statistics.update(seen, member.normaliser)

    def weights(self) -> Arrays:
        weights = download(self.policy.state_dict())
        for name, _ in self.policy.named_parameters():
            if not np.isfinite(weights.get(name, 0)).all():
                raise DivergedError(f"{name} is not finite")
        return weights

    def state(self) -> dict[str, Any]:
        return {
            "learning": [part.state() for part in self._parts],
            "statistics": [each.state() for each in self._statistics],
            "demonstrations": self._demonstrations and vars(self._demonstrations),
        }

    def restore(self, weights: Arrays, state: dict[str, Any]) -> None:
        load_weights(self.policy, weights, self.placement.device)
        for part, saved in zip(self._parts, state["learning"], strict=True):
            part.restore(saved)
        for statistics, saved in zip(self._statistics, state["statistics"], strict=True):
            statistics.restore(saved)

    def close(self) -> None:
        """A learner in this process alone holds nothing open."""


def _observations(batches: list[Batch]) -> Arrays:
    """Those in which an action was taken; nothing, if there are none."""
    seen = {}
    for name in batches[0].observations.keys() - {MASK}:
        parts = [batch.without_gaps(batch.observations[name][:-1]) for batch in batches]
        seen[name] = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return {name: array for name, array in seen.items() if len(array)}
