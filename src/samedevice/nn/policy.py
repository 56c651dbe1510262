"""The one policy: observations → normaliser → encoder → memory → actor and critic."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samedevice.envs.spaces.actions import GUMBEL, NORMAL
from samedevice.envs.spaces.masks import MASK
from samedevice.envs.spaces.observations import (
    Field,
)
from samedevice.nn.custom import CustomEncoder, training_mode
from samedevice.nn.distributions import SDE_NOISE, ActionHead, CorrelatedNoise, Tensors
from samedevice.nn.encoders import (
    AsymmetricEncoder,
    BufferEncoder,
    CameraEncoder,
    ImageEncoder,
    SequenceEncoder,
    TextEncoder,
)
from samedevice.nn.layers import description
from samedevice.nn.memory import STATE, Memory
from samedevice.nn.normaliser import Normaliser
from samedevice.nn.spec import (
    SET_WIDTH,
    VECTOR,
    PolicySpec,
    TeamSpec,
    check_critic_only,
)
from samedevice.placement import HOST, move

HIDDEN_GAIN = math.sqrt(2)
ACTIVATIONS: dict[str, type[nn.Module]] = {
    "tanh": nn.Tanh,
    "relu": nn.ReLU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leakyrelu": nn.LeakyReLU,
}
# What acting can return beside actions, from which log-probabilities and values follow.
OUTPUTS = "outputs"
FEATURES = "features"
# With memory, replay unrolls more rows than it has losses for. These are the masks of them all.
READ_MASK = "read_mask"
# As in Stable-Baselines3: a floor under gSDE's variance, and the largest mean before a tanh.
SDE_LEAST_VARIANCE, SDE_LARGEST_MEAN = 1e-6, 2.0


class MLP(nn.Sequential):
    """Linear layers, with activations between them."""


class SDEActor(MLP):
    """An actor with generalised state-dependent exploration (Raffin et al., 2021).

    Its noise is φ(s) · (σ ⊙ ε), for the last hidden layer φ and a matrix ε that is kept for many
    steps. Any one action is Gaussian with variance φ² · σ², which is all that a loss needs to know.
    """

    def add_noise(self, head: ActionHead) -> None:
        self.n_logits, self.is_squashed = head.n_logits, head.kind == "squashed"
        last: Any = self[-1]
        self.log_std = nn.Parameter(torch.zeros(last.in_features, head.n_continuous))

    def forward(self, features: Tensor, noise: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """Return scores, means and log deviations, then for ε the standardised noise it gives."""
        *layers, last = self
        for layer in layers:
            features = layer(features)
        outputs, std = last(features), self.log_std.exp()
        parts = [outputs[:, : self.n_logits]] if self.n_logits else []
        means = outputs[:, self.n_logits :]
        if self.is_squashed:
            means = means.clamp(-SDE_LARGEST_MEAN, SDE_LARGEST_MEAN)
        else:  # a policy gradient through the deviation would disturb the means
            features = features.detach()
        variance = features.square().mm(std.square()) + SDE_LEAST_VARIANCE
        parts += means, variance.log() * 0.5
        if noise is not None:
            matrices = noise.view(-1, *std.shape) * std
            parts.append(features[:, None].bmm(matrices)[:, 0] * variance.rsqrt())
        return torch.cat(parts, 1)


def mlp(
    widths: Sequence[int], activation: str = "relu", norm: Callable[[int], nn.Module] | None = None
) -> Any:
    """Linear layers, for the `widths` of the input, the hidden layers and the output.

    `norm`, such as `nn.LayerNorm`, gets each hidden layer's width, and precedes its activation.
    """
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        after = ACTIVATIONS[activation]()
        # As one entry, so that the linear layers have the same names with and without a norm.
        after = after if norm is None else nn.Sequential(norm(outputs), after)
        layers += nn.Linear(inputs, outputs), after
    return MLP(*layers, nn.Linear(widths[-2], widths[-1]))


@torch.no_grad()
def initialise_orthogonally(network: nn.Module, last_gain: float = HIDDEN_GAIN) -> None:
    """The usual start for policy gradients. A small `last_gain` makes actions equally likely."""
    layers = [each for each in network.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
    for layer in layers:
        gain = last_gain if layer is layers[-1] else HIDDEN_GAIN
        # Through a copy, because a channels-last weight cannot be viewed as a matrix.
        layer.weight.copy_(nn.init.orthogonal_(layer.weight.contiguous(), gain))
        if layer.bias is not None:
            layer.bias.zero_()


class DefaultEncoder(nn.Module):
    """Each image's features, beside the other inputs."""

    columns: Tensor | None
    """Those of "vector" that it reads, or None for all."""

    def __init__(self, spec: PolicySpec, fields: Sequence[Field] | None = None) -> None:
        """It reads `fields`, or by default the whole observation."""
        super().__init__()
        codec, frames = spec.observations, spec.frame_stack
        paths = {field.path for field in (codec.fields if fields is None else fields)}
        images = [image for image in codec.images if image.path in paths]
        self.images = nn.ModuleDict(
            {f.array: ImageEncoder(f, spec) if spec.convolves(f) else nn.Flatten() for f in images}
        )
        sets = [f for f in codec.fields if f.path in paths and f.path[:1] in zip(spec.buffers)]
        cameras = {str(at): each for at, each in enumerate(spec.cameras) if each.path in paths}
        self.cameras = nn.ModuleDict(
            {name: CameraEncoder(each, spec) for name, each in cameras.items()}
        )
        paths -= {field.path for field in (*sets, *cameras.values())}
        spans = [span for path, span in codec.vector_columns.items() if path in paths]
        self.reads_vector = bool(spans)
        is_part = 0 < len(spans) < len(codec.vector_columns)
        columns = torch.tensor(sorted(chain(*spans))) if is_part else None
        self.register_buffer("columns", columns, persistent=False)
        own = sum(map(len, spans)) * frames
        self.sets: Any = nn.ModuleList(BufferEncoder(f, own, attends=spec.attends) for f in sets)
        packed = [field for field in codec.sets if field.path in paths]
        for field in packed:
            is_text = field.space.dtype == np.int64
            self.sets.append((TextEncoder if is_text else SequenceEncoder)(field, own))
        drawn = sum(map(spec.features_of, images + packed)) + len(cameras) * spec.features_dim
        self.widths = [own + drawn + len(sets) * SET_WIDTH]

    def forward(self, inputs: Tensors) -> list[Tensor]:
        """Return one stream of features [B, width], which the policy and the value share."""
        parts = [encoder(inputs[name]) for name, encoder in self.images.items()]
        parts += [encoder(inputs[VECTOR]) for encoder in self.cameras.values()]
        if self.reads_vector:
            vector = inputs[VECTOR]
            vector = vector if self.columns is None else vector.index_select(-1, self.columns)
            parts.append(vector if vector.dim() == 2 else vector.flatten(1))
        own = parts[-1:] if self.reads_vector else []
        parts += [encoder(inputs, *own) for encoder in self.sets]
        return parts if len(parts) == 1 else [torch.cat(parts, 1)]


class MaskReadingEncoder(DefaultEncoder):
    """The action mask follows the other features."""

    def __init__(self, spec: PolicySpec, fields: Sequence[Field]) -> None:
        super().__init__(spec, fields)
        self.widths = [self.widths[0] + spec.actions.mask_width]

    def forward(self, inputs: Tensors) -> list[Tensor]:
        mask = inputs[READ_MASK if READ_MASK in inputs else MASK]
        return [torch.cat([*super().forward(inputs), mask.float()], 1)]


AnyEncoder = DefaultEncoder | CustomEncoder | AsymmetricEncoder


def build_encoder(
    spec: PolicySpec, factory: Callable[..., nn.Module] | None, normaliser: Normaliser
) -> AnyEncoder:
    seen = spec.actor_observations.fields
    if factory is None:
        default = (MaskReadingEncoder if spec.reads_mask else DefaultEncoder)(spec, seen)
        return AsymmetricEncoder(default, DefaultEncoder(spec)) if spec.is_asymmetric else default
    custom = CustomEncoder(factory, spec, normaliser)
    if not spec.is_asymmetric:
        return custom
    # A user's encoder may read only the keys that it knows, so the critic's go around it.
    paths = {field.path for field in seen}
    others = [field for field in spec.observations.fields if field.path not in paths]
    return AsymmetricEncoder(custom, copy.deepcopy(custom), DefaultEncoder(spec, others))


class Features(NamedTuple):
    """[B, width] each. `policy` and `value` are one tensor if they share encoder and memory."""

    policy: Tensor
    value: Tensor
    state: Tensor | None = None
    """The memory after a single step."""


class Trunk(nn.Module):
    """The encoder, and a memory for each stream of features that it returns."""

    def __init__(self, encoder: AnyEncoder, spec: PolicySpec) -> None:
        super().__init__()
        self.encoder = encoder
        kind, size = spec.memory, spec.memory_size
        self.copies = 2 if spec.critic_memory and len(encoder.widths) == 1 else 1
        """How many memories read each stream."""
        widths = encoder.widths * self.copies
        memories = [Memory(kind, width, size) for width in widths] if kind else []
        self.memories = nn.ModuleList(memories)
        self.widths = [size] * len(memories) or encoder.widths
        self.state_shape = (len(memories), memories[0].parts, size) if memories else None
        self.is_asymmetric = spec.is_asymmetric
        self.agent_state_shape = self.state_shape
        """An agent keeps no state for a critic whose keys it does not get."""
        if self.state_shape and self.is_asymmetric:
            self.agent_state_shape = (1, *self.state_shape[1:])

    def forward(self, inputs: Tensors, *, actor_only: bool = False) -> Features:
        """With memory, `inputs` holds its state, and a plan if the rows are whole sequences.

        `actor_only` skips an asymmetric critic's stream, and `value` is then not to be used.
        """
        skips = actor_only and self.is_asymmetric
        streams = self.encoder(inputs, actor_only=True) if skips else self.encoder(inputs)
        if not self.state_shape:
            return Features(streams[0], streams[-1])
        each = zip(self.memories, streams * self.copies, inputs[STATE].unbind(1), strict=not skips)
        outputs, states = zip(*(memory(x, h, inputs) for memory, x, h in each), strict=True)
        state = None if states[0] is None else torch.stack(states, 1)
        return Features(outputs[0], outputs[-1], state)


class Policy(nn.Module):
    """Built inside `building_on_host`, and then moved whole."""

    def __init__(self, spec: PolicySpec, encoder: Callable[..., nn.Module] | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.normaliser = Normaliser(
            spec.observations, spec.frame_stack, spec.norm_obs, spec.clip_of
        )
        self.trunk = Trunk(build_encoder(spec, encoder, self.normaliser), spec)
        self.head = ActionHead(spec.actions, spec.head, spec.use_sde)
        head, widths = self.head, self.trunk.widths
        outputs = head.action_width if head.has_sde else head.width
        self.actor = self.mlp([widths[0], *spec.actor_widths, outputs])
        if head.has_sde:
            self.actor = SDEActor(*self.actor)
            self.actor.add_noise(head)
        if spec.critic_widths is not None:
            self.critic = self.mlp([widths[-1], *spec.critic_widths, 1])
        self._stock_layers = self._layers()
        self.eval()

    def mlp(self, widths: Sequence[int]) -> Any:
        """With the run's `activation` and `layer_norm`."""
        return mlp(widths, self.spec.activation, nn.LayerNorm if self.spec.layer_norm else None)

    def _layers(self) -> dict[str, str]:
        """Without those of a user's encoder, which is given again whenever the run is opened."""
        layers = dict(self.named_modules())
        own = tuple(f"{name}." for name, each in layers.items() if isinstance(each, CustomEncoder))
        return {k: description(each) for k, each in layers.items() if not k.startswith(own)}

    def own_layers(self) -> dict[str, str]:
        """Describe, by name, each layer that was replaced, added or removed since it was built."""
        layers = dict.fromkeys(self._stock_layers, "nothing") | self._layers()
        return {name: each for name, each in layers.items() if each != self._stock_layers.get(name)}

    @property
    def device(self) -> torch.device:
        return self.normaliser.scale.device

    @property
    def members(self) -> list["Policy"]:
        return [self]

    def features(self, observations: Tensors, *, actor_only: bool = False) -> Features:
        return self.trunk(self.normaliser(observations), actor_only=actor_only)

    def forward(self, inputs: Tensors, estimates: bool = False) -> Tensors:
        """Act on [B, ...] observations, masks, noise and memory. Without noise it is greedy.

        Return the actions and the next memory, and with `estimates` also OUTPUTS and FEATURES.
        """
        # The critic's memory has to follow the episode too, if the caller keeps a state for it.
        keeps_both = STATE in inputs and inputs[STATE].shape[1] > 1
        features = self.features(inputs, actor_only=not (estimates or keeps_both))
        if SDE_NOISE in inputs:
            both, width = self.actor(features.policy, inputs[SDE_NOISE]), self.head.width
            outputs, inputs = both[:, :width], inputs | {NORMAL: both[:, width:]}
        else:
            outputs = self.actor(features.policy)
        results = self.head.choose(outputs, inputs.get(MASK), inputs)
        if features.state is not None:
            results[STATE] = features.state
        return results | {OUTPUTS: outputs, FEATURES: features.value} if estimates else results

    def correlated_noise(self, rows: int) -> CorrelatedNoise | None:
        """For exploring with so many agents, if this kind of policy has any such noise."""
        head = self.head
        if head.has_sde:
            return CorrelatedNoise(head, SDE_NOISE, rows, self.actor.log_std.numel())
        if head.kind == "values":
            return CorrelatedNoise(head, GUMBEL, rows, head.n_logits)
        drifts = head.n_continuous and head.kind != "stochastic"
        return CorrelatedNoise(head, NORMAL, rows, head.n_continuous) if drifts else None

    def learning(self, *, repeatable: bool) -> AbstractContextManager[None]:
        """The mode for an update: see `training_mode`."""
        return training_mode(self, repeatable=repeatable)

    def initialise_for_policy_gradients(self) -> None:
        """Start near the uniform policy. A user's modules keep the weights that they came with."""
        for encoder in self.trunk.modules():
            if isinstance(encoder, DefaultEncoder):
                initialise_orthogonally(encoder)
        if isinstance(self.actor, MLP):
            initialise_orthogonally(self.actor, last_gain=0.01)
        if self.spec.critic_widths is not None and isinstance(self.critic, MLP):
            # A grid's first reward may be far off. Until then, values other than 0 would give
            # advantages of pure noise, on which the policy drifts away from trying everything.
            initialise_orthogonally(self.critic, last_gain=0.0 if self.spec.grid_channels else 1.0)

    def set_log_std(self, log_std: float | np.ndarray) -> None:
        """Of the deviations that are weights, if there are any: for all controls, or for each."""
        if self.head.has_sde or self.head.learns_log_std:
            weights = self.actor.log_std if self.head.has_sde else self.head.log_std
            weights.detach().copy_(weights.new_tensor(log_std))


class TeamPolicy(nn.Module):
    """A policy for each group of agents."""

    def __init__(self, spec: TeamSpec, encoder: Callable[..., nn.Module] | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.members = [Policy(member, encoder) for member in spec.members]
        self.kinds = nn.ModuleList(self.members)  # the name is part of the stored weights' keys

    @property
    def device(self) -> torch.device:
        return self.members[0].device


AnyPolicy = Policy | TeamPolicy


def record_own_layers(policy: AnyPolicy) -> list[str]:
    """Bring `own_layers` up to date in the policy's spec. Return the names that have changed."""
    changed = []
    for member in policy.members:
        before, now = member.spec.own_layers, member.own_layers()
        if before != now:
            changed += [k for k in now | (before or {}) if now.get(k) != (before or {}).get(k)]
            member.spec = member.spec.model_copy(update={"own_layers": now})
    if isinstance(policy, TeamPolicy):
        policy.spec = policy.spec.model_copy(update={"members": [m.spec for m in policy.members]})
    return changed


def own_parts(policy: AnyPolicy) -> list[dict[str, nn.Module]]:
    """For each member, copies on the host of the children that `build_policy` would not build."""
    return [
        {
            name: move(copy.deepcopy(member.get_submodule(name)), HOST)
            for name in {layer.partition(".")[0] for layer in member.own_layers()}
        }
        for member in policy.members
    ]


def build_policy(
    spec: PolicySpec | TeamSpec, encoder: Callable[..., nn.Module] | None
) -> AnyPolicy:
    check_critic_only(spec)
    return TeamPolicy(spec, encoder) if isinstance(spec, TeamSpec) else Policy(spec, encoder)
