"""Putting together what learns: environments, a policy, an algorithm and a collector."""

import copy
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from samedevice.algorithms.base import Algorithm, Clock
from samedevice.algorithms.batch import Batch
from samedevice.envs.episodes import Episode
from samedevice.envs.group import EnvGroup
from samedevice.envs.masks import MASK
from samedevice.envs.recipe import EnvRecipe
from samedevice.envs.spaces import Arrays, describe
from samedevice.errors import DivergedError, EnvError
from samedevice.options import Options, references
from samedevice.options.common import Task
from samedevice.placement import (
    HOST,
    building_on_host,
    choose,
    download,
    load_weights,
    move,
    require_room,
    resolve,
    seeded_torch,
    threads_for,
)
from samedevice.policy.network import Policy
from samedevice.policy.spec import PolicySpec
from samedevice.policy.statistics import ObservationStatistics
from samedevice.training.collector import Collector

# The weight, its gradient and Adam's two moments.
BYTES_PER_PARAMETER = 16


class Engine:
    """Runs iterations. It knows nothing of files, callbacks or displays."""

    def __init__(
        self, kind: type[Algorithm], recipe: EnvRecipe, options: Options, spec: PolicySpec | None
    ) -> None:
        """A resumed run passes its stored `spec`."""
        for name in (options.device, options.actor_device):
            if name not in ("auto", None):
                resolve(name)  # before environments, which can be slow to make
        acting, learning, building = np.random.default_rng(options.seed).spawn(3)
        assert options.n_envs is not None
        self.envs = EnvGroup(recipe, options.n_envs, options, acting)
        try:
            self._build(kind, options, spec, learning, building)
        except BaseException:
            self.envs.close()
            raise

    def _build(
        self,
        kind: type[Algorithm],
        options: Options,
        spec: PolicySpec | None,
        learning: np.random.Generator,
        building: np.random.Generator,
    ) -> None:
        kind.check_actions(self.envs.action_codec)
        observations, actions = self.envs.observation_codec, self.envs.action_codec
        task = Task(observations.only_images, bool(actions.real_width), len(actions.branches))
        options = self.envs.options = options.suited_to(task)
        if spec is not None:
            _check_still_fits(spec, self.envs)
        spec = spec or _specify(kind, self.envs, options)
        _require_room_for_networks(spec, options)

        encoder = references.resolved(options.encoder)
        with building_on_host(int(building.integers(2**63))):
            self.policy = Policy(spec, encoder)
            self.algorithm = kind(self.policy, options, len(self.envs), learning)
        networks = torch.nn.ModuleList([self.policy, self.algorithm.networks])
        self.placement = choose(options.device, networks)
        self._networks = networks

        acting_policy = self.policy
        if options.actor_device is not None:
            actor_device = choose(options.actor_device, self.policy).device
            if actor_device != self.placement.device:
                acting_policy = move(copy.deepcopy(self.policy), actor_device)
        move(networks, self.placement.device)
        self.algorithm.prepare()
        self.collector = Collector(self.envs, acting_policy)
        rollout = self.algorithm.sampling(Clock(0, None)).steps
        step_bytes = sum(array.nbytes for array in self.envs.observations.values())
        require_room(
            f"a batch of {rollout:,} steps of each environment",
            rollout * step_bytes,
            HOST,
            "n_steps",
        )
        self.statistics = ObservationStatistics(self.policy.spec.observations)
        self.needs_new_episodes = False

    def set_options(self, options: Options) -> None:
        self.algorithm.set_options(options)
        self.envs.options = options

    def iterate(self, steps: int, total: int | None) -> tuple[int, list[Episode], dict[str, float]]:
        """Collect and learn, from step `steps`. Return the steps taken, episodes and metrics."""
        if self.needs_new_episodes:
            self.collector.restart()
        self.needs_new_episodes = True  # stays so if an exception breaks the iteration off
        batches: list[Batch] = []
        taken = 0
        with threads_for(self._networks), self._users_randomness(), torch.enable_grad():
            while taken < self.algorithm.iteration_steps:
                clock = Clock(steps + taken, total)
                self._hand_over_weights()
                batches.append(self.collector.collect(self.algorithm.sampling(clock)))
                self.algorithm.update(batches[-1], clock)
                taken += batches[-1].rewards.size
            metrics = self.algorithm.end_iteration(batches)
            # Only now, so that a batch is learned from exactly as it was acted on.
            if self.policy.spec.norm_obs:
                self.statistics.update(_observations(batches), self.policy.normaliser)
        self.needs_new_episodes = False
        if broken := [name for name, value in metrics.items() if not np.isfinite(value)]:
            raise DivergedError(f"{broken[0]} is {metrics[broken[0]]} at step {steps + taken:,}")
        return taken, [episode for batch in batches for episode in batch.episodes], metrics

    def _users_randomness(self) -> AbstractContextManager[None]:
        """A user's layers, such as dropout, draw from torch's generator."""
        if not self.policy.spec.custom_encoder:
            return nullcontext()
        return seeded_torch(int(self.algorithm.rng.integers(2**63)), self.placement.device)

    def _hand_over_weights(self) -> None:
        if (actor := self.collector.policy) is not self.policy:
            load_weights(actor, download(self.policy.state_dict()), actor.device)

    def weights(self) -> Arrays:
        weights = download(self.policy.state_dict())
        for name, _ in self.policy.named_parameters():
            if not np.isfinite(weights.get(name, 0)).all():
                raise DivergedError(f"{name} is not finite")
        return weights

    def state(self) -> dict[str, Any]:
        return {
            "algorithm": self.algorithm.state(),
            "collector": self.collector.state(),
            "statistics": self.statistics.state(),
        }

    def restore_learning(self, weights: Arrays, state: dict[str, Any]) -> None:
        load_weights(self.policy, weights, self.placement.device)
        self.algorithm.restore(state["algorithm"])
        self.statistics.restore(state["statistics"])


def _require_room_for_networks(spec: PolicySpec, options: Options) -> None:
    assert options.net_arch is not None
    count = max(spec.least_parameters(), sum(a * b for a, b in pairwise([1, *options.net_arch.vf])))
    require_room(
        f"a network of {count:,} parameters", count * BYTES_PER_PARAMETER, HOST, "net_arch"
    )


def _observations(batches: list[Batch]) -> Arrays:
    names = [name for name in batches[0].observations if name != MASK]
    if len(batches) == 1:
        return {name: batches[0].observations[name][:-1] for name in names}
    return {name: np.concatenate([b.observations[name][:-1] for b in batches]) for name in names}


def _specify(kind: type[Algorithm], envs: EnvGroup, options: Options) -> PolicySpec:
    assert options.net_arch is not None
    return PolicySpec(
        observation_space=describe(envs.observation_codec.space),
        action_space=describe(envs.action_codec.space),
        use_masking=options.use_masking,
        masked=envs.masked,
        frame_stack=options.frame_stack,
        norm_obs=options.norm_obs,
        custom_encoder=options.encoder is not None,
        features_dim=options.features_dim,
        memory=options.memory,
        memory_size=options.memory_size,
        activation=options.activation,
        actor_widths=options.net_arch.pi,
        critic_widths=options.net_arch.vf if kind.has_critic(options) else None,
        head=kind.head,
    )


def _check_still_fits(spec: PolicySpec, envs: EnvGroup) -> None:
    spec.check_spaces(envs.name, envs.observation_codec.space, envs.action_codec.space)
    paths = [[field.path for field in codec.fields] for codec in (spec.actions, envs.action_codec)]
    if spec.masked != envs.masked or paths[0] != paths[1]:
        raise EnvError(
            f"{envs.name} does not suit this run: its masks or its actions' order have changed."
        )
