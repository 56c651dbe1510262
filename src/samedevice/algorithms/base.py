"""What the training loop asks of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from samedevice.algorithms.learnable import Clock, Learnable, OptionsT
from samedevice.config import Options
from samedevice.data.rollout import Batch, Rollout, Sampling
from samedevice.envs.actions import ActionCodec
from samedevice.kernels.arrays import Model
from samedevice.nn.network import Policy
from samedevice.nn.plain import obstacle, plain_view
from samedevice.nn.spec import HeadKind


class Coach(Learnable[OptionsT], ABC):
    """Sees each rollout whole, before the algorithms see their batches of it."""

    @abstractmethod
    def revise(self, rollout: Rollout, clock: Clock) -> list[Batch]:
        """Learn from a rollout, and return the batches for the algorithms to learn from."""

    def end_iteration(self, clock: Clock) -> dict[str, float]:
        return self.take_metrics()


class Algorithm(Learnable[OptionsT], ABC):
    """Orders batches and learns from them. A team has one for each kind of agent."""

    name: ClassVar[str]
    options_type: ClassVar[type[Options]]
    head: ClassVar[HeadKind]
    default_n_envs: ClassVar[int] = 1
    iteration_steps: ClassVar[int] = 1
    """An iteration goes on, batch after batch, until it has this many steps."""

    def __init__(
        self, policy: Policy, options: OptionsT, n_envs: int, rng: np.random.Generator
    ) -> None:
        """Called with the policy on the host. Put any networks of your own in `self.networks`."""
        super().__init__(options, rng)
        self.policy = policy
        self.n_envs = n_envs
        self._kernel_obstacle: str | None = "for this algorithm"
        self.amend_loss: Callable[[Tensor, Clock], Tensor] | None = None
        """Set by behavioural cloning, which adds its loss to the algorithm's."""

    @classmethod
    def has_critic(cls, options: OptionsT) -> bool:
        """Whether the policy has a state-value function."""
        return True

    @classmethod
    def check_actions(cls, actions: ActionCodec) -> None:
        """Raise, with the reason, if the algorithm cannot choose such actions."""

    @classmethod
    def coach(cls, algorithms: list["Algorithm"], slots: list[int]) -> Coach | None:
        """Build what the kinds share, given how many agents of each an environment has."""
        return None

    def use_kernels(self) -> Model | None:
        """Called by `prepare`, in an algorithm that has kernels. Return the policy for them."""
        self._kernel_obstacle = obstacle(self.policy)
        return plain_view(self.policy)

    def trained(self) -> list[nn.Module]:
        return [self.policy, self.networks]

    @property
    def kernel_obstacle(self) -> str | None:
        """Why updates use autograd, or None if they use the kernels."""
        if not self.options.fused:
            return "as asked"
        return "for cloning" if self.amend_loss else self._kernel_obstacle

    @abstractmethod
    def sampling(self, clock: Clock) -> Sampling:
        """Say how the next batch is to be collected."""

    def interleaved(self, clock: Clock) -> tuple[Sampling, Iterator[bool]] | None:
        """Optionally, a longer order, and learning to advance once after each of its steps.

        It yields whether it changed the weights. This is asked only where one thread acts and
        learns, and no step is a gap. `update` then gets the batch.
        """
        return None

    @abstractmethod
    def update(self, batch: Batch, clock: Clock) -> None:
        """Learn from a batch."""

    def descend(self, loss: Tensor, clock: Clock) -> None:
        super().descend(self.amend_loss(loss, clock) if self.amend_loss else loss, clock)

    def end_iteration(self, batches: list[Batch]) -> dict[str, float]:
        """Return the iteration's metrics."""
        return self.take_metrics()
