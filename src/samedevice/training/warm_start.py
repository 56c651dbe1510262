"""`init_from`: starting a new run from an agent's weights."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from torch import nn

from samedevice.agents.agent import Agent, TeamAgent
from samedevice.algorithms.actor_critic import Critics
from samedevice.algorithms.base import Algorithm
from samedevice.config import Options
from samedevice.config.algorithms import AUTO
from samedevice.config.common import IN_MEMORY
from samedevice.config.markers import Shape
from samedevice.envs.spaces.nested import Arrays
from samedevice.errors import OptionError, RunError, warn
from samedevice.learn.learner import Learner
from samedevice.nn.spec import PolicySpec, TeamSpec, cameras_in
from samedevice.nn.transfer import Ends, transfer
from samedevice.placement import download, load_weights
from samedevice.runs.folder import RunFolder
from samedevice.training.action_bounds import keep_actions
from samedevice.training.agent_extras import AgentExtras
from samedevice.trust import again

# Stored statistics count as the steps that they came from, within these bounds. They count least
# beside those of a new input, which have to be found.
LEAST_STEPS, MOST_STEPS = 2_000, 10**9
FIRST_EXPLORATION = 0.1
SHIFT = "normaliser.shift"


class WarmStart:
    """Reads `init_from` before the run is built, and gives its weights to the run's learner."""

    def __init__(self, source: Any) -> None:
        self._blamed: Any = nullcontext
        self._encoder, extras = None, getattr(source, "_extras", None)
        if isinstance(source, Agent | TeamAgent) and isinstance(extras, AgentExtras):
            self.name, self._manifest, self._encoder = IN_MEMORY, extras.manifest(), extras.encoder
            self._weights, self._networks = download(extras.policy.state_dict()), extras.networks()
        elif isinstance(source, str | os.PathLike):
            self.name = os.fspath(source)
            try:
                checkpoint = RunFolder(source).newest()
            except RunError as error:
                raise OptionError(f"init_from cannot be opened: {error}", "init_from") from None
            self._manifest, self._blamed = checkpoint.manifest, checkpoint.blamed
            with self._reading():
                self._weights, self._networks = checkpoint.weights(), checkpoint.networks()
        else:
            raise OptionError(
                f"init_from cannot be {source!r:.80}: expected a run's folder, its best folder, a "
                "file from agent.save(), or an agent.",
                "init_from",
            )

    @property
    def _has_lost_gamma(self) -> bool:
        return self._manifest.gammas is None and self._manifest.options.get("gamma") == AUTO

    def _reading(self) -> AbstractContextManager[None]:
        return self._blamed()

    def options(self, algorithm: type[Algorithm], given: Mapping[str, Any]) -> dict[str, Any]:
        """Return `given`, with the stored networks' shape wherever it says nothing."""
        manifest, spec = self._manifest, self._manifest.policy.members[0]
        if spec.custom_encoder and self._encoder is None and "encoder" not in given:
            raise OptionError(
                f"the agent in {self.name} has an encoder of its own, {manifest.encoder!r:.200}. "
                f"Give {again('encoder')}.",
                "init_from",
            )
        own = {name: value for name, value in spec if name in algorithm.options_type.marked(Shape)}
        codec = spec.observations
        if cameras_in(codec) and not (spec.convolves_cameras or codec.images or self._encoder):
            own["features_extractor"] = "flatten"
        own |= {"atari": manifest.env.atari, "encoder": self._encoder}
        with self._reading():
            stored = self._stored_options(0)
            widths = spec.critic_widths
            if widths is None and self._networks and stored.get("net_arch"):
                widths = Options.parse({"net_arch": stored["net_arch"]}).net_arch.vf  # type: ignore[union-attr]
        own["net_arch"] = {
            "pi": spec.actor_widths,
            "vf": spec.actor_widths if widths is None else widths,
        }
        fields = algorithm.options_type.model_fields
        if algorithm.head_kind() == spec.head:  # values mean what they did only in the same units
            own["norm_reward"] = stored.get("norm_reward") is not False
            own["dueling"] = spec.critic_widths is not None
            if (gamma := stored.get("gamma", AUTO)) != AUTO or fields["gamma"].default == AUTO:
                own["gamma"] = gamma
            elif manifest.gammas:
                own["gamma"] = manifest.gammas[0]
        if algorithm.name == manifest.algorithm:
            own |= {name: stored[name] for name in algorithm.shape_options if name in stored}
        if algorithm.head_kind() == "values":
            own |= {"critic_only": [], "exploration_initial_eps": FIRST_EXPLORATION}
        return {k: v for k, v in own.items() if k in fields} | {**given, "init_from": self.name}

    def _stored_options(self, member: int) -> dict[str, Any]:
        options, behavior = self._manifest.options, self._manifest.policy.members[member].behavior
        behaviors = options.get("behaviors", {}) if behavior else {}
        return options | behaviors.get(behavior, behaviors.get("*", {}))

    def apply(self, learner: Learner) -> None:
        taken, notes, count = 0, [], len(learner.algorithms)
        for index in range(count):
            if (source := self._source_for(learner, index)) is None:
                own_notes = ["Nothing stored plays its agents."]
            else:
                with self._reading():
                    layers, own_notes = self._take(source, learner, index)
                taken += layers
            notes += [f"For policy {index}:"] * (count > 1 and bool(own_notes)) + own_notes
        if others := [type(t).__name__ for t in learner.trainables if t not in learner.algorithms]:
            notes.append(f"No agent holds the networks of {', '.join(others)}, which start anew.")
        if self._has_lost_gamma and learner.options.gamma == AUTO:
            notes.append(
                "It does not hold the gamma that 'auto' had reached, so that starts anew. Pass the "
                "last one in its logs."
            )
        if not taken:
            raise OptionError(
                f"no weight in {self.name} fits this run. {' '.join(notes)}", "init_from"
            )
        if notes:
            warn(f"init_from could not take everything from {self.name}. {' '.join(notes)}")

    def _source_for(self, learner: Learner, index: int) -> int | None:
        """The stored policy that played the same agents, or else the only one."""
        old, new = self._manifest.policy, learner.policy.spec
        if isinstance(old, TeamSpec) and isinstance(new, TeamSpec):
            behaviors = [member.behavior for member in old.members]
            if (behavior := new.members[index].behavior) and behavior in behaviors:
                return behaviors.index(behavior)
            for name in (name for name in old.agents if new.agents.get(name) == index):
                return old.agents[name]
        return 0 if len(old.members) == 1 else None

    def _take(self, source: int, learner: Learner, index: int) -> tuple[int, list[str]]:
        whole, algorithm = self._manifest.policy, learner.algorithms[index]
        stored = _member(self._weights, f"kinds.{source}." * isinstance(whole, TeamSpec))
        stored |= _member(self._networks, f"{source}.")
        if not all(np.isfinite(array).all() for array in stored.values()):
            raise ValueError("a weight is not finite")
        policy, networks = algorithm.policy, algorithm.online_networks()
        parts = [
            {k: a.copy() for k, a in download(n.state_dict()).items()} for n in (policy, networks)
        ]
        old, ends = whole.members[source], _q_networks(networks)
        # In float64, and from 0, since each policy has an origin of its own.
        stored[SHIFT] = stored[SHIFT] + _origin(old)
        parts[0][SHIFT] = parts[0][SHIFT] + _origin(policy.spec)
        taken, notes = transfer(old, stored, policy.spec, parts[0] | parts[1], ends)
        parts[0][SHIFT] = (parts[0][SHIFT] - _origin(policy.spec)).astype(np.float32)
        for network, arrays in zip((policy, networks), parts, strict=True):
            load_weights(network, arrays, policy.device)
        q_inputs = [networks.get_submodule(first) for first, _ in ends]
        notes += keep_actions(old, policy, q_inputs if old.head == policy.spec.head else [])
        algorithm.copy_to_targets()

        self._continue_statistics(
            learner.statistics[index].observations, old, policy.spec, parts[0]
        )
        gammas, scales = self._manifest.gammas, self._manifest.reward_scales
        is_alike, is_scaled = (
            old.head == policy.spec.head,
            self._manifest.options.get("norm_reward"),
        )
        algorithm.start_from(
            gammas[source] if gammas and is_alike else None,
            scales[source] if scales and is_scaled else None,
        )
        return taken, notes

    def _continue_statistics(
        self, statistics: Any, old: PolicySpec, new: PolicySpec, weights: Arrays
    ) -> None:
        """Start the statistics from the loaded normaliser, which a first rollout would replace."""
        shift, scale, image_scale = (
            weights[f"normaliser.{name}"].astype(np.float64)
            for name in ("shift", "scale", "image_scale")
        )
        if not (scale > 0).all() or not (image_scale > 0).all():
            raise ValueError("its normaliser has a scale that is not positive")
        is_same = old.observations.vector_columns == new.observations.vector_columns
        steps = self._manifest.steps if is_same and old.norm_obs else 0
        count = min(max(steps, LEAST_STEPS), MOST_STEPS)
        seen = {image.path for image in old.observations.images}
        images = zip(new.observations.images, image_scale, strict=True)
        peaks = {image.array: (image.path in seen) / factor for image, factor in images}
        moments = {"count": count, "mean": shift, "variance": scale**-2}
        state = statistics.state() | {"moments": moments, "peaks": peaks}
        for name in {field.array for field in old.observations.sets} & state.keys():
            if f"normaliser.{name}_scale" in weights:
                shift, scale = (weights[f"normaliser.{name}_{k}"] for k in ("shift", "scale"))
                state[name] = {"count": count, "mean": shift, "variance": scale**-2}
        statistics.restore(state)


def starting_options(
    algorithm: type[Algorithm], given: Mapping[str, Any]
) -> tuple[Options, WarmStart | None]:
    """Parse a new run's options, and open its `init_from` if it has one."""
    start = None if given.get("init_from") is None else WarmStart(given["init_from"])
    return algorithm.options_type.parse(start.options(algorithm, given) if start else given), start


def _origin(spec: PolicySpec) -> np.ndarray:
    return np.array(spec.origin or [0.0])


def _member(arrays: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def _q_networks(networks: nn.Module) -> Ends:
    names = {layer: name for name, layer in networks.named_modules()}
    twins = [twin for each in names if isinstance(each, Critics) for twin in each.twins]
    linear = ([names[x] for x in twin.modules() if isinstance(x, nn.Linear)] for twin in twins)
    return [(layers[0], layers[-1]) for layers in linear if layers]
