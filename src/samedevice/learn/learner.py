"""Learning: rollouts in, weights and metrics out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from samedevice.accelerate import UpdateAccelerator, torch_settings
from samedevice.algorithms.base import Algorithm
from samedevice.algorithms.off_policy import OffPolicyAlgorithm
from samedevice.algorithms.trainable import Trainable
from samedevice.config import ClippedOptions, Options, references
from samedevice.config.schedules import Clock
from samedevice.config.values import scaled
from samedevice.data.backends import Backend
from samedevice.data.goals import GoalReward
from samedevice.data.parallel import DataParallelGroup
from samedevice.data.rollout import Batch, Rollout
from samedevice.envs.spaces.nested import Arrays
from samedevice.errors import DivergedError, RunError, warn
from samedevice.nn.custom import running_norms
from samedevice.nn.policy import Policy, build_policy, record_own_layers
from samedevice.nn.spec import AnySpec, PolicySpec
from samedevice.placement import (
    building_on_host,
    choose,
    download,
    is_small,
    load_weights,
    move,
    seeded_torch,
)
from samedevice.runs.migration import demonstrations_by_group
from samedevice.transforms.cloning import Cloning
from samedevice.transforms.curiosity import Curiosity
from samedevice.transforms.gail import GAIL

IMITATION: dict[str, Any] = {"gail": GAIL, "bc": Cloning}
# A central critic's default for the size of a team.
USUAL_TEAM_SIZE = 8


class Streams(NamedTuple):
    """A run's independent random generators."""

    acting: np.random.Generator
    learning: np.random.Generator
    building: np.random.Generator

    @classmethod
    def of(cls, seed: int | None) -> "Streams":
        return cls(*np.random.default_rng(seed).spawn(3))


class LearnerSpec(NamedTuple):
    """With the options, all that a learner is built from."""

    algorithm: type[Algorithm]
    policy: AnySpec
    slots: list[int]
    """Agents of each policy group in one environment."""
    demonstrations: list[Batch | None]
    env_device: torch.device | None = None
    """The GPU of a tensor environment."""
    backend: type[Backend] = Backend
    is_packed: bool = False
    """See `Rollout`."""
    goal_reward: GoalReward | None = None
    datasets: Sequence[Batch | None] = ()
    """For each policy group of a new run, what its replay buffer starts with."""


def options_of(policy: PolicySpec, options: Options) -> Options:
    """One policy group's own."""
    own, actions = options.for_behavior(policy.behavior), policy.actions
    if isinstance(own, ClippedOptions) and own.average_entropy and not actions.branches:
        return own.model_copy(update={"ent_coef": scaled(own.ent_coef, 1 / actions.real_width)})
    return own


def stored_demonstrations(state: dict[str, Any], groups: int) -> list[Batch | None]:
    return [own and Batch(**own) for own in demonstrations_by_group(state, groups)]


def require_same_layers(policy: Policy, algorithm: type[Algorithm]) -> None:
    """Refuse to go on with a stored policy whose layers the algorithm has not built again."""
    stored, built = policy.spec.own_layers, policy.own_layers()
    if stored is not None and stored != built:
        name = next(k for k in stored | built if stored.get(k) != built.get(k))
        had, has = (each.get(name, "the built-in layer") for each in (stored, built))
        raise RunError(
            f"the stored policy's {name:.100} is {had:.100}, and {algorithm.__name__} builds {has} "
            "there. Pass as trainer_type a trainer whose algorithm builds the stored layers."
        )


class Learner:
    """An algorithm for each policy group, and the transforms that come before them."""

    def __init__(self, spec: LearnerSpec, options: Options) -> None:
        self.options, self._demonstrations = options, spec.demonstrations
        streams, encoder = Streams.of(options.seed), references.resolved(options.encoder)
        with building_on_host(int(streams.building.integers(2**63))):
            self.policy = build_policy(spec.policy, encoder)
            self._build_algorithms(spec, streams.learning)
        for member in self.policy.members:
            require_same_layers(member, spec.algorithm)
        record_own_layers(self.policy)
        parts = *self.algorithms, *self.transforms
        self.trainables = [part for part in parts if isinstance(part, Trainable)]
        self._networks = torch.nn.ModuleList([self.policy, *(t.networks for t in self.trainables)])
        self.placement = choose(
            options.device, self._networks, training=True, env_device=spec.env_device
        )
        self._is_small = is_small(self._networks, getattr(options, "batch_size", 1))
        move(self._networks, self.placement.device)

        self.group = DataParallelGroup()
        for trainable in self.trainables:
            trainable.device, trainable.group = self.placement.device, self.group
        for algorithm in self.algorithms:
            algorithm.backend, algorithm.goal_reward = spec.backend(algorithm), spec.goal_reward
        for trainable in self.trainables:
            trainable.prepare()
        self.accelerator = UpdateAccelerator(self.trainables, self._networks)
        warned_of: set[str] = set()
        self.statistics = [each.backend.statistics(warned_of) for each in self.algorithms]
        for statistics, demonstrations in zip(self.statistics, spec.demonstrations, strict=True):
            if demonstrations:
                statistics.observe([demonstrations])
        for index, dataset in enumerate(spec.datasets):
            if dataset and isinstance(algorithm := self.algorithms[index], OffPolicyAlgorithm):
                self.statistics[index].observe([dataset])
                algorithm.fill_replay(dataset)
        self._rollouts: list[Rollout] = []
        self._began = 0

    def _build_algorithms(self, spec: LearnerSpec, rng: np.random.Generator) -> None:
        """Each has transforms of its own, and those that see every policy group come after them."""
        self.algorithms, self._own_transforms = [], []
        for member, slots in zip(self.policy.members, spec.slots, strict=True):
            rows = 1 if spec.is_packed else (self.options.n_envs or 1) * slots
            own = options_of(member.spec, self.options)
            self.algorithms.append(spec.algorithm(member, own, rows, rng))
        shared_by = spec.algorithm.shared_transforms
        shared = [] if spec.is_packed else shared_by(self.algorithms, spec.slots)
        for algorithm, demonstrations in zip(self.algorithms, spec.demonstrations, strict=True):
            methods = algorithm.options.imitation.split("+") if demonstrations else []
            transforms: list[Any] = [IMITATION[name](algorithm, demonstrations) for name in methods]
            transforms += [Curiosity(algorithm)] if algorithm.options.curiosity else []
            transforms += shared_by([algorithm], [USUAL_TEAM_SIZE]) if spec.is_packed else []
            self._own_transforms.append(transforms)
            algorithm.transforms = transforms + shared
        self._shared_transforms = shared
        self.transforms = shared + [each for own in self._own_transforms for each in own]

    def set_options(self, options: Options) -> None:
        for algorithm, transforms in zip(self.algorithms, self._own_transforms, strict=True):
            own = options_of(algorithm.policy.spec, options)
            for part in (algorithm, *transforms):
                if isinstance(part, Trainable):
                    part.set_options(own)
        for shared in self._shared_transforms:
            if isinstance(shared, Trainable):
                shared.set_options(options)
        self.options = options

    @contextmanager
    def working(self, steps: int, acts_on_gpu: bool = False) -> Iterator[None]:
        """Set torch's global state for an iteration, and choose how its updates run."""
        options, device = self.options, self.placement.device
        deterministic = options.deterministic and (acts_on_gpu or device.type == "cuda")
        self.accelerator.refresh(options)
        with ExitStack() as scope, torch.enable_grad():
            scope.enter_context(torch_settings(self._is_small, deterministic))
            for algorithm in self.algorithms:
                if type(algorithm).loss is Trainable.loss:  # its losses may be anywhere in `update`
                    scope.enter_context(algorithm.training_own_networks())
            if any(algorithm.may_draw for algorithm in self.algorithms):
                seeds = np.random.SeedSequence([options.seed or 0, steps, self.group.rank])
                scope.enter_context(seeded_torch(int(seeds.generate_state(1)[0]), device))
            yield

    def begin_iteration(self, clock: Clock) -> None:
        self._rollouts.clear()
        self._began = clock.steps
        for transform in self.transforms:
            transform.begin_iteration(clock)

    def update(self, rollout: Rollout, clock: Clock) -> None:
        self._rollouts.append(rollout)
        batches = [*rollout.batches]
        for group, batch in enumerate(batches):
            if len(batch.rewards):
                self.statistics[group].add(batch, clock)
                for transform in self.algorithms[group].transforms:
                    batch = batches[group] = transform.revise_batch(batch, clock)
        for transform in self.transforms:
            batches = transform.revise_rollout(replace(rollout, batches=batches), clock).batches
        for algorithm, batch in zip(self.algorithms, batches):  # noqa: B905 (a hot loop)
            if len(batch.rewards) or algorithm.is_offline:
                algorithm.update(batch, clock)

    def end_iteration(self, clock: Clock) -> dict[str, float]:
        every = zip(*(each.batches for each in self._rollouts), strict=True)
        by_group = [[batch for batch in batches if len(batch.rewards)] for batches in every]
        self._rollouts.clear()
        metrics: dict[str, float] = {}
        for index, (algorithm, batches) in enumerate(zip(self.algorithms, by_group, strict=True)):
            prefix = f"kind{index}/" if len(by_group) > 1 else ""
            own = algorithm.end_iteration(batches) if batches or algorithm.is_offline else {}
            for transform in self._own_transforms[index]:
                own |= transform.end_iteration(clock)
            if batches:  # only now, so that a rollout is learned from exactly as it was acted on
                steps = clock.steps - self._began
                counts = self.statistics[index].end_iteration(batches, own, self._began, steps)
                algorithm.count_episodes(*counts)
            metrics |= {prefix + name: value for name, value in own.items()}
        for transform in self._shared_transforms:
            metrics |= transform.end_iteration(clock)
        if self.group.size > 1:  # each learner's BatchNorm has seen its own shard
            norms = running_norms(self._networks)
            self.group.average([b for n in norms for b in n.buffers() if b.is_floating_point()])
        return metrics

    def current_spec(self) -> AnySpec:
        """The policy's, for storing. It names any layer that was replaced since the last call."""
        if changed := record_own_layers(self.policy):
            warn(
                f"the policy's {changed[0]} was changed outside its algorithm, so sd.load and "
                "sd.resume will need a trainer_type whose algorithm builds the same layers. See "
                "build_actor and build_critic in docs/your-algorithm.md."
            )
        return self.policy.spec

    def weights(self) -> Arrays:
        weights = download(self.policy.state_dict())
        for name, _ in self.policy.named_parameters():
            if not np.isfinite(weights.get(name, 0)).all():
                raise DivergedError(f"{name} is not finite")
        return weights

    def state(self) -> dict[str, Any]:
        return {
            "learning": [trainable.state() for trainable in self.trainables],
            "statistics": [each.observations.state() for each in self.statistics],
            "outliers": [each.rewards.state() for each in self.statistics],
            "demonstrations": [each and vars(each) for each in self._demonstrations],
        }

    def restore(self, weights: Arrays, state: dict[str, Any]) -> None:
        load_weights(self.policy, weights, self.placement.device)
        for trainable, saved in zip(self.trainables, state["learning"], strict=True):
            trainable.restore(saved)
        each = zip(self.statistics, state["statistics"], state["outliers"], strict=True)
        for statistics, observations, rewards in each:
            statistics.observations.restore(observations)
            statistics.rewards.restore(rewards)

    def close(self) -> None:
        """A learner in this process alone holds nothing open."""
