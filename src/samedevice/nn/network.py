"""The one policy: observations → normaliser → encoder → memory → actor and critic."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from samedevice.nn.custom import CustomEncoder, training_mode
from samedevice.nn.encoders import DefaultEncoder
from samedevice.nn.heads import ActionHead
from samedevice.nn.layers import MLP, initialise_orthogonally
from samedevice.nn.memory import PADDED_ROWS, STATE, Memory
from samedevice.nn.normaliser import Normaliser, Tensors
from samedevice.nn.spec import PolicySpec, TeamSpec


class Features(NamedTuple):
    """`policy` and `value` are one tensor unless a user's encoder returns two."""

    policy: Tensor
    value: Tensor
    state: Tensor | None = None


class Trunk(nn.Module):
    """The encoder, and a memory for each stream of features that it returns."""

    def __init__(self, encoder: DefaultEncoder | CustomEncoder, spec: PolicySpec) -> None:
        super().__init__()
        self.encoder = encoder
        kind, size = spec.memory, spec.memory_size
        memories = [Memory(kind, width, size) for width in encoder.widths] if kind else []
        self.memories = nn.ModuleList(memories)
        self.widths = [size] * len(memories) or encoder.widths
        self.state_shape = (len(memories), memories[0].parts, size) if memories else None
        self._encoders, self._memories = [encoder], memories

    def forward(self, inputs: Tensors) -> Features:
        """With memory, `inputs` holds its state, and a plan if the rows are whole sequences."""
        streams = self._encoders[0].forward(inputs)
        if not self._memories:
            return Features(streams[0], streams[-1])
        each = zip(self._memories, streams, inputs[STATE].unbind(1), strict=True)
        if PADDED_ROWS in inputs:
            streams = [memory.unroll(stream, state, inputs) for memory, stream, state in each]
            return Features(streams[0], streams[-1])
        stepped, states = zip(*(memory.step(x, state) for memory, x, state in each), strict=True)
        return Features(stepped[0], stepped[-1], torch.stack(states, 1))


class Policy(nn.Module):
    """Built inside `building_on_host`, and then moved whole."""

    def __init__(self, spec: PolicySpec, encoder: Callable[..., nn.Module] | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.normaliser = Normaliser(spec.observations, spec.frame_stack, spec.norm_obs)
        self.trunk = Trunk(
            DefaultEncoder(self.normaliser, spec.frame_stack, spec.features_dim)
            if encoder is None
            else CustomEncoder(encoder, spec, self.normaliser),
            spec,
        )
        self.head = ActionHead(spec.actions, spec.head)
        widths = self.trunk.widths
        self.actor = MLP([widths[0], *spec.actor_widths, self.head.width], spec.activation)
        if spec.critic_widths is not None:
            self.critic = MLP([widths[-1], *spec.critic_widths, 1], spec.activation)
        # A tuple, because looking up and calling a submodule costs as much as a small layer.
        self._stages = self.normaliser, self.trunk
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.normaliser.scale.device

    @property
    def members(self) -> list["Policy"]:
        return [self]

    def features(self, observations: Tensors) -> Features:
        normalise, trunk = self._stages
        return trunk.forward(normalise.forward(observations))

    def learning(self, *, repeatable: bool) -> AbstractContextManager[None]:
        """The mode for an update: see `training_mode`. Only a user's layers have two modes."""
        if self.spec.custom_encoder:
            return training_mode(self.trunk.encoder, repeatable=repeatable)
        return nullcontext()

    def initialise_for_policy_gradients(self, log_std: float) -> None:
        """Start near the uniform policy. A user's encoder keeps the weights that it came with."""
        if not self.spec.custom_encoder:
            initialise_orthogonally(self.trunk.encoder)
        initialise_orthogonally(self.actor, last_gain=0.01)
        if self.spec.critic_widths is not None:
            initialise_orthogonally(self.critic, last_gain=1.0)
        if self.head.reals:
            nn.init.constant_(self.head.log_std, log_std)


class TeamPolicy(nn.Module):
    """A policy for each kind of agent."""

    def __init__(self, spec: TeamSpec, encoder: Callable[..., nn.Module] | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.members = [Policy(member, encoder) for member in spec.members]
        self.kinds = nn.ModuleList(self.members)

    @property
    def device(self) -> torch.device:
        return self.members[0].device


AnyPolicy = Policy | TeamPolicy


def build_policy(
    spec: PolicySpec | TeamSpec, encoder: Callable[..., nn.Module] | None
) -> AnyPolicy:
    return TeamPolicy(spec, encoder) if isinstance(spec, TeamSpec) else Policy(spec, encoder)
