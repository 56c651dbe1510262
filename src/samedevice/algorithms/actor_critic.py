"""What SAC, TD3, TQC and CrossQ share: an actor that climbs several learned estimates of Q."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from samedevice.algorithms.off_policy import OffPolicyAlgorithm
from samedevice.algorithms.optimizers import Optimized
from samedevice.algorithms.trainable import Hyperparameters, Loss
from samedevice.config.off_policy import CriticsOptions
from samedevice.config.schedules import Clock
from samedevice.data.minibatches import WEIGHTS
from samedevice.data.replay import ReplaySample
from samedevice.envs.spaces.actions import CHOICES, CONTROLS, NORMAL, ActionCodec
from samedevice.errors import EnvError
from samedevice.nn.distributions import weighted_mean
from samedevice.nn.policy import Features, Policy
from samedevice.placement import Request

ActorCriticOptionsT = TypeVar("ActorCriticOptionsT", bound=CriticsOptions)


class Critics(nn.Module):
    """Estimates of Q. Each takes the continuous part of an action, and scores every choice."""

    def __init__(self, networks: Iterable[nn.Module]) -> None:
        super().__init__()
        self.twins: Any = nn.ModuleList(networks)  # the name is part of the stored weights' keys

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
    """An actor and `n_critics` Q networks. A subclass writes `td_targets` and `actor_loss`."""

    shape_options: ClassVar[tuple[str, ...]] = ("n_critics",)
    takes_choices: ClassVar[bool] = False
    noises: ClassVar[int] = 2
    """How many actions a gradient step draws for each transition."""

    def __init__(
        self, policy: Policy, options: ActorCriticOptionsT, n_envs: int, rng: np.random.Generator
    ) -> None:
        super().__init__(policy, options, n_envs, rng)
        head = policy.head
        shape = policy.trunk.widths[-1] + head.n_continuous, head.n_logits or options.critic_outputs
        self.critics = Critics(self.build_critic(*shape) for _ in range(options.n_critics))
        self.networks["critics"] = self.critics
        self.build_targets()
        self.steps_taken = 0
        """Gradient steps in the whole run."""

    def build_targets(self) -> None:
        self.target_critics = self.add_target("target_critics", self.critics)

    @classmethod
    def has_critic(cls, options: ActorCriticOptionsT) -> bool:
        return False

    @classmethod
    def check_actions(cls, actions: ActionCodec) -> None:
        name = cls.__name__.removesuffix("Algorithm")
        if actions.branches and not cls.takes_choices:
            raise EnvError(
                f"{name} follows its critics' gradient in the action, which needs "
                f"continuous actions, and {actions.space} has discrete ones. Use SAC or PPO."
            )
        if not actions.bounded.all():
            raise EnvError(
                f"{name} squashes actions into their bounds, and {actions.space} has "
                "none. Give the Box finite bounds, or use PPO."
            )

    def optimized(self) -> Mapping[str, list[nn.Module] | Optimized]:
        return {"policy": [self.policy], "critics": [self.critics]}

    def combined(self, values: list[Tensor]) -> Tensor:
        """The [B] values that the actor climbs, from each critic's [B, outputs]."""
        return reduce(torch.minimum, values)[:, 0]

    def q_values(self, features: Features, controls: Tensor | None) -> Tensor | list[Tensor]:
        outputs = self.critics(features.value, controls)
        return outputs if self.policy.head.n_logits else self.combined(outputs)

    def is_due(self, interval: int) -> bool:
        """Whether the next gradient step is one of those that come at this interval."""
        return (self.steps_taken + 1) % interval == 0

    def hyperparameters(self, clock: Clock) -> Hyperparameters:
        own = {"trains_actor": True, "target_tau": getattr(self.options, "tau", None)}
        return super().hyperparameters(clock) | own

    def loss(self, batch: dict[str, Any], hyper: Hyperparameters) -> Loss:
        """One backward pass serves both losses, since each reaches only its own weights."""
        features = self.policy.features(batch["now"])
        losses, errors = self.critic_loss(features, batch, hyper)
        self.log(value_loss=(loss := weighted_mean(losses, batch.get(WEIGHTS))))
        if hyper["trains_actor"]:
            with frozen(self.critics):
                loss = loss + self.actor_loss(for_policy_loss(features), batch, hyper)
        return loss, errors

    def critic_loss(
        self, features: Features, batch: dict[str, Any], hyper: Hyperparameters
    ) -> tuple[Tensor, Tensor]:
        """Each transition's loss and the size of its error, both [B]."""
        errors = self.taken(self.critics, features, batch["now"]) - batch["targets"]
        return errors.square().mean(0), errors.detach().abs().mean(0)

    def taken(self, critics: Critics, features: Features, steps: dict[str, Tensor]) -> Tensor:
        """[critics, B]: the values of the actions that were taken."""
        head, outputs = self.policy.head, critics(features.value, steps.get(CONTROLS))
        each = [head.chosen(q, steps[CHOICES]) if head.n_logits else q[:, 0] for q in outputs]
        return torch.stack(each)

    @abstractmethod
    def actor_loss(
        self, features: Features, batch: dict[str, Any], hyper: Hyperparameters
    ) -> Tensor:
        """One number. The critics' weights get no gradient from it."""

    def draw_noise(self, sample: Any) -> Any:
        """[noises, B, controls]: for the actions at the next states, then at the current ones."""
        shape = self.noises, self.options.batch_size, self.policy.head.n_continuous
        return self.replay.noise(sample, shape, self.rng)

    def request(self, sample: ReplaySample) -> Request:
        request = super().request(sample)
        return request | {NORMAL: self.draw_noise(sample)} if self.noises else request

    def after_gradient_step(self) -> None:
        self.steps_taken += 1

    def state(self) -> dict[str, Any]:
        return super().state() | {"gradient_steps": self.steps_taken}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.steps_taken = int(state["gradient_steps"])
