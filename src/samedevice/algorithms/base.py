"""What the training loop and an agent ask of an algorithm."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, get_args

import numpy as np
from torch import Tensor, nn

from samedevice.algorithms.episode_length import EpisodeLength
from samedevice.algorithms.targets import Network, frozen_copy, polyak_update, source_of
from samedevice.algorithms.trainable import Hyperparameters, OptionsT, Trainable, Transform
from samedevice.config import Options
from samedevice.config.algorithms import AUTO
from samedevice.config.schedules import Clock
from samedevice.data.backends import Backend
from samedevice.data.goals import GoalReward
from samedevice.data.minibatches import Minibatches
from samedevice.data.rollout import Batch, Sampling
from samedevice.envs.spaces.actions import ActionCodec
from samedevice.errors import NetworkError, OptionError
from samedevice.nn.custom import is_frozen_norm
from samedevice.nn.distributions import ActionHead
from samedevice.nn.layers import is_built_in, match_layers, modal_layers
from samedevice.nn.policy import Features, Policy
from samedevice.nn.spec import HeadKind, head_kind


class Algorithm(Trainable[OptionsT], ABC):
    """Asks for rollouts and learns from them. A team has one for each policy group."""

    name: ClassVar[str]
    options_type: ClassVar[type[Options]]
    head: ClassVar[str]
    """What the actor's outputs stand for: see `ActionHead`."""
    head_type: ClassVar[type[ActionHead]] = ActionHead
    shape_options: ClassVar[tuple[str, ...]] = ()
    """Its own options that shape its networks, which `init_from` takes along with the weights."""
    default_n_envs: ClassVar[int] = 1
    iteration_steps = 1
    """An iteration goes on, rollout after rollout, until it has this many steps."""
    repeatable: ClassVar[bool] = True
    """Whether the policy's layers give `loss` the outputs that they gave when acting."""
    has_central_critic: ClassVar[bool] = False
    """Whether it needs teammates' steps side by side."""
    is_offline: ClassVar[bool] = False
    """Whether it learns from a dataset alone."""
    takes_tensors: ClassVar[bool] = False
    """Whether it can learn from batches of tensors. A subclass has to declare it anew."""
    backend: Backend
    """Set before `prepare`, as is `goal_reward`."""
    goal_reward: GoalReward | None = None
    """With HER, the environment's reward for any goal."""

    def __init__(
        self, policy: Policy, options: OptionsT, n_envs: int, rng: np.random.Generator
    ) -> None:
        """Called with the policy on the host. Put any networks of your own in `self.networks`."""
        super().__init__(options, rng)
        self.policy, self.n_envs = policy, n_envs
        self.episode_length = EpisodeLength(n_envs)
        self.options = self._resolve(options)
        self._followed: list[tuple[nn.Module, nn.Module]] = []
        self._modal_layers: list[nn.Module] = []
        self._policy_has_modes = False
        self._build_policy()

    # What it can do.

    @classmethod
    def head_kind(cls) -> HeadKind:
        if (kind := head_kind(getattr(cls, "head", None))) not in get_args(HeadKind):
            known = ", ".join(get_args(HeadKind))
            raise NetworkError(
                f"{cls.__name__}.head is {kind!r:.40}, and none of {known}. "
                "For a distribution of your own, set head_type to a subclass of toolkit.ActionHead."
            )
        return kind

    @classmethod
    def has_critic(cls, options: OptionsT) -> bool:
        """Whether the policy has a state-value function."""
        return True

    @classmethod
    def has_own_values(cls) -> bool:
        return cls.q_values is not Algorithm.q_values or cls.value is not Algorithm.value

    @classmethod
    def check_actions(cls, actions: ActionCodec) -> None:
        """Raise, with the reason, if the algorithm cannot choose such actions."""

    @classmethod
    def shared_transforms(cls, algorithms: list["Algorithm"], slots: list[int]) -> list[Transform]:
        """Build what the policy groups share, given each one's agents in one environment."""
        return []

    # Its networks.

    def build_actor(self, inputs: int, outputs: int) -> nn.Module:
        """The network from the policy's [B, inputs] features to the head's [B, outputs]."""
        return self.policy.mlp([inputs, *self.policy.spec.actor_widths, outputs])

    def build_critic(self, inputs: int, outputs: int) -> nn.Module:
        """The policy's state-value function, or one of an actor-critic's Q networks."""
        assert self.options.net_arch is not None
        return self.policy.mlp([inputs, *self.options.net_arch.vf, outputs])

    def _build_policy(self) -> None:
        """The policy comes with the stock head, actor and critic."""
        kind, policy, spec = type(self), self.policy, self.policy.spec
        if kind.head_type is not ActionHead or kind.build_actor is not Algorithm.build_actor:
            if policy.head.has_sde:
                raise OptionError(
                    f"use_sde needs the built-in actor and head, and {kind.__name__} has its own.",
                    "use_sde",
                )
            policy.head = kind.head_type(spec.actions, spec.head)
            policy.actor = self.build_actor(policy.trunk.widths[0], policy.head.width)
        if spec.critic_widths is not None and kind.build_critic is not Algorithm.build_critic:
            policy.critic = self.build_critic(policy.trunk.widths[-1], 1)

    def add_target(self, name: str, network: Network) -> Network:
        """Return a target network, kept in `networks`, which `update_targets` moves."""
        target = self.networks[name] = frozen_copy(network)
        self._followed.append((network, target))
        return target

    def update_targets(self, tau: float | Tensor) -> None:
        for network, target in self._followed:
            polyak_update(network, target, tau)

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each `frozen_copy` among its networks, after the network that it is a copy of."""
        pairs = ((source_of(each), each) for each in self.networks.modules())
        return [(source, target) for source, target in pairs if source is not None]

    def copy_to_targets(self) -> None:
        for source, target in self.target_pairs():
            polyak_update(source, target, 1.0)

    def online_networks(self) -> nn.ModuleDict:
        """Its own but the target networks. An agent is saved with these."""
        return nn.ModuleDict({k: n for k, n in self.networks.items() if source_of(n) is None})

    def trained(self) -> list[nn.Module]:
        return [self.policy, self.networks]

    def prepare(self) -> None:
        self.follow_layers()
        super().prepare()

    def follow_networks(self) -> None:
        self.follow_layers()
        super().follow_networks()

    def follow_layers(self) -> None:
        """Give target networks the layers that were replaced, and put everything in eval mode.

        Layers that were built in training mode return to it for the loss.
        """
        for source, target in self.target_pairs():
            match_layers(source, target)
        self._policy_has_modes = bool(modal_layers(self.policy))
        known, layers = set(self._modal_layers), modal_layers(self.online_networks())
        self._modal_layers = [x for x in layers if x.training or x in known]
        self.policy.eval()
        self.networks.eval()

    @property
    def may_draw(self) -> bool:
        """Whether it may draw from torch's own generator, as dropout does."""
        return self._policy_has_modes or bool(self._modal_layers) or not is_built_in(type(self))

    def learning(self) -> AbstractContextManager[None]:
        if self._policy_has_modes or self._modal_layers:
            return self._learning()
        return nullcontext()

    @contextmanager
    def _learning(self) -> Iterator[None]:
        with self.policy.learning(repeatable=self.repeatable), self.training_own_networks():
            yield

    @contextmanager
    def training_own_networks(self) -> Iterator[None]:
        before = [layer.training for layer in self._modal_layers]
        for layer in self._modal_layers:
            layer.training = not is_frozen_norm(layer)
        try:
            yield
        finally:
            for layer, mode in zip(self._modal_layers, before, strict=True):
                layer.training = mode

    # What an agent asks. Values are in the units in which they were learned.

    def value(self, features: Features) -> Tensor | None:
        """V [B]. None leaves it to Q of the greedy action, or else to the policy's critic."""
        return None

    def q_values(self, features: Features, controls: Any) -> Tensor | list[Tensor] | None:
        """Q of the [B, controls], which are None without a Box. None if it learns no Q.

        It is [B], or with discrete choices [B, choices], of which Q sums one from each branch. Of a
        list of such estimates, the least counts.
        """
        return None

    def reward_divisor(self) -> float:
        """With norm_reward, what rewards are divided by."""
        return 1.0

    def start_from(self, gamma: float | None, reward_divisor: float | None) -> None:
        """Called after `init_from`, with what is known of the stored values' meaning."""

    # Its options.

    def automatic_options(self, options: OptionsT) -> dict[str, Any]:
        """The numbers that stand for options that are "auto". They may follow `episode_length`."""
        return {}

    def _resolve(self, options: OptionsT) -> OptionsT:
        every = self.automatic_options(options).items()
        self._given = options
        self._chosen = {name: value for name, value in every if getattr(options, name) == AUTO}
        return options.model_copy(update=self._chosen) if self._chosen else options

    def set_options(self, options: OptionsT) -> None:
        super().set_options(self._resolve(options))

    def count_episodes(self, steps: float, ends: float) -> None:
        if self.episode_length.add(steps, ends) and self._chosen:
            self.set_options(self._given)

    # Learning.

    @abstractmethod
    def sampling(self, clock: Clock) -> Sampling:
        """Say how the next rollout is to be collected."""

    @abstractmethod
    def update(self, batch: Batch, clock: Clock) -> None:
        """Learn from a rollout."""

    def gradient_steps(self, samples: Any, hyper: Hyperparameters) -> Iterator[Any]:
        """Given `Minibatches`, it takes all their steps at once, and yields nothing."""
        if not isinstance(samples, Minibatches):
            return super().gradient_steps(samples, hyper)
        if minibatches := [*samples]:
            deque(super().gradient_steps(minibatches, hyper), maxlen=0)
        return iter(())

    def after_optimizers(self, hyper: Hyperparameters) -> None:
        if (tau := hyper.get("target_tau")) is not None:
            self.update_targets(tau)

    def end_iteration(self, batches: list[Batch]) -> dict[str, float]:
        """Return the iteration's metrics."""
        return self.take_metrics() | self._chosen

    def state(self) -> dict[str, Any]:
        return super().state() | {"episode_length": self.episode_length.state()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.episode_length.restore(state["episode_length"])
        self.options = self._resolve(self._given)
