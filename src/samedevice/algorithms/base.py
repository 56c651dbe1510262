"""What the training loop asks of an algorithm."""

from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from samedevice.algorithms.batch import Batch, Sampling
from samedevice.algorithms.optimizer import Adam
from samedevice.envs.actions import ActionCodec
from samedevice.options import Options, scheduled_value
from samedevice.placement import download, load_weights
from samedevice.policy.network import Policy
from samedevice.policy.spec import HeadKind

OptionsT = TypeVar("OptionsT", bound=Options)


@dataclass(frozen=True)
class Clock:
    """Where the run stands, before the batch at hand."""

    steps: int
    total: int | None

    @property
    def progress(self) -> float:
        if not self.total:
            return 0.0
        # Steps past the end should still learn, which they would not at a rate of 0.
        return self.steps / self.total if self.steps < self.total else 0.99

    def read(self, schedule: float | str) -> float:
        return scheduled_value(schedule, self.progress)


class Algorithm(ABC, Generic[OptionsT]):
    """Orders batches and learns from them."""

    name: ClassVar[str]
    options_type: ClassVar[type[Options]]
    head: ClassVar[HeadKind]
    default_n_envs: ClassVar[int] = 1
    iteration_steps: ClassVar[int] = 1
    """An iteration goes on, batch after batch, until it has this many steps."""
    adam_eps: ClassVar[float] = 1e-8

    def __init__(
        self, policy: Policy, options: OptionsT, n_envs: int, rng: np.random.Generator
    ) -> None:
        """Called with the policy on the host. Put any networks of your own in `self.networks`."""
        self.policy = policy
        self.options = options
        self.n_envs = n_envs
        self.rng = rng
        self.networks = nn.ModuleDict()
        self._tensors: dict[str, list[Tensor]] = defaultdict(list)
        self._numbers: dict[str, float] = {}

    @classmethod
    def has_critic(cls, options: OptionsT) -> bool:
        """Whether the policy has a state-value function."""
        return True

    @classmethod
    def check_actions(cls, actions: ActionCodec) -> None:
        """Raise, with the reason, if the algorithm cannot choose such actions."""

    def prepare(self) -> None:
        """Called once the networks are on their device."""
        self.optimizer = Adam([self.policy, self.networks], eps=self.adam_eps)

    def set_options(self, options: OptionsT) -> None:
        """Called between iterations. Raise, before changing anything, to refuse them."""
        self.options = options

    @abstractmethod
    def sampling(self, clock: Clock) -> Sampling:
        """Say how the next batch is to be collected."""

    @abstractmethod
    def update(self, batch: Batch, clock: Clock) -> None:
        """Learn from a batch."""

    def descend(self, loss: Tensor, clock: Clock) -> None:
        """Take one gradient step."""
        self.optimizer.backpropagate(loss)
        self.apply_gradients(clock)

    def apply_gradients(self, clock: Clock) -> None:
        learning_rate = self._numbers["learning_rate"] = clock.read(self.options.learning_rate)
        self.optimizer.step(learning_rate, self.options.max_grad_norm)

    def log(self, **metrics: Tensor | float) -> None:
        """Report numbers, or tensors without dimensions, which are averaged over the iteration."""
        for name, value in metrics.items():
            if isinstance(value, Tensor):
                self._tensors[name].append(value.detach())
            else:
                self._numbers[name] = value

    def end_iteration(self, batches: list[Batch]) -> dict[str, float]:
        """Return what was logged in the iteration. The tensors cross in one copy."""
        means = {name: torch.stack(values).mean() for name, values in self._tensors.items()}
        metrics = {name: float(mean) for name, mean in download(means).items()} | self._numbers
        self._tensors.clear()
        self._numbers = {}
        return metrics

    def state(self) -> dict[str, Any]:
        """All that a resumed run needs apart from the policy, as JSON values and NumPy arrays."""
        return {
            "networks": download(self.networks.state_dict()),
            "optimizer": self.optimizer.state(),
            "rng": self.rng.bit_generator.state,
        }

    def restore(self, state: dict[str, Any]) -> None:
        load_weights(self.networks, state["networks"], self.policy.device)
        self.optimizer.restore(state["optimizer"])
        self.rng.bit_generator.state = state["rng"]
