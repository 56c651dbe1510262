"""What SAC, TD3 and TQC share: an actor that climbs several learned estimates of Q."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from samedevice.algorithms.base import OffPolicyAlgorithm, frozen_copy
from samedevice.config.off_policy import ActorCriticOptions
from samedevice.data.replay import ReplaySample
from samedevice.envs.actions import NORMAL, ActionCodec
from samedevice.errors import EnvError
from samedevice.nn.policy import Features, Policy, mlp
from samedevice.placement import Request, device_generator

ActorCriticOptionsT = TypeVar("ActorCriticOptionsT", bound=ActorCriticOptions)


class Critics(nn.Module):
    """Estimates of Q. Each takes the continuous part of an action, and scores every choice."""

    def __init__(self, policy: Policy, widths: list[int], count: int, outputs: int) -> None:
        super().__init__()
        head = policy.head
        shape = [policy.trunk.widths[-1] + head.reals, *widths, head.scores or outputs]
        # The name is part of the stored weights' keys.
        self.twins: Any = nn.ModuleList(mlp(shape, policy.spec.activation) for _ in range(count))

    def forward(self, features: Tensor, controls: Tensor | None, count: Any = None) -> list[Tensor]:
        """The outputs of the first `count`, or of all."""
        inputs = features if controls is None else torch.cat([features, controls], 1)
        return [twin(inputs) for twin in list(self.twins)[:count]]


@contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """Gradients of what is computed in this block reach the network's inputs, not its weights."""
    trainable = [p.requires_grad_(False) for p in network.parameters() if p.requires_grad]
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def for_policy_loss(features: Features) -> Features:
    """Features that actor and critics share are shaped by the critics (Yarats et al., 2019)."""
    fixed = features.value.detach()
    return Features(fixed if features.policy is features.value else features.policy, fixed)


class ActorCriticAlgorithm(OffPolicyAlgorithm[ActorCriticOptionsT]):
    takes_choices: ClassVar[bool] = False
    noises: ClassVar[int]
    """How many actions a gradient step draws for each transition."""

    def __init__(
        self, policy: Policy, options: ActorCriticOptionsT, n_envs: int, rng: np.random.Generator
    ) -> None:
        super().__init__(policy, options, n_envs, rng)
        assert options.net_arch is not None
        shape = options.net_arch.vf, options.n_critics, options.critic_outputs
        self.critics = self.networks["critics"] = Critics(policy, *shape)
        self.target_critics = self.networks["target_critics"] = frozen_copy(self.critics)
        self.steps_taken = 0
        """Gradient steps in the whole run."""

    @classmethod
    def has_critic(cls, options: ActorCriticOptionsT) -> bool:
        return False

    @classmethod
    def check_actions(cls, actions: ActionCodec) -> None:
        if actions.branches and not cls.takes_choices:
            raise EnvError(
                f"{cls.name.upper()} follows its critics' gradient in the action, which needs "
                f"continuous actions, and {actions.space} has discrete ones. Use SAC or PPO."
            )
        if not actions.bounded.all():
            raise EnvError(
                f"{cls.name.upper()} squashes actions into their bounds, and {actions.space} has "
                "none. Give the Box finite bounds, or use PPO."
            )

    def optimized(self) -> dict[str, list[nn.Module]]:
        return {"policy": [self.policy], "critics": [self.critics]}

    def draw_noise(self, sample: Any) -> Any:
        """[noises, B, controls]: for the actions at the next states, then at the current ones."""
        shape = self.noises, self.options.batch_size, self.policy.head.reals
        if self.on_tensors:
            noise = self.policy.normaliser.scale.new_empty((self.noises, sample.size, shape[2]))
            return noise.normal_(generator=device_generator(self.rng, self.device))
        return self.rng.standard_normal(shape, np.float32)[:, sample.shard][:, : len(sample.rows)]

    def request(self, sample: ReplaySample) -> Request:
        return super().request(sample) | {NORMAL: self.draw_noise(sample)}

    def after_gradient_step(self) -> None:
        self.steps_taken += 1

    def state(self) -> dict[str, Any]:
        return super().state() | {"gradient_steps": self.steps_taken}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.steps_taken = int(state["gradient_steps"])
