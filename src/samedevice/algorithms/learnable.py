"""Networks that learn: their optimizer, their metrics and their saved state."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from samedevice.algorithms.optimizer import Adam
from samedevice.algorithms.peers import Peers
from samedevice.config import Options, scheduled_value
from samedevice.placement import HOST, download, load_weights, upload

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
        return scheduled_value(schedule, self.progress, self.steps)


class Learnable(Generic[OptionsT]):
    """An algorithm, or a network that helps one, such as a central critic."""

    adam_eps: ClassVar[float] = 1e-8

    def __init__(self, options: OptionsT, rng: np.random.Generator) -> None:
        self.options = options
        self.rng = rng
        self.networks = nn.ModuleDict()
        self.peers = Peers()
        self.device = HOST
        self._tensors: dict[str, list[Tensor]] = defaultdict(list)
        self._samples: dict[str, list[float]] = defaultdict(list)
        self._numbers: dict[str, float] = {}

    def trained(self) -> list[nn.Module]:
        return [self.networks]

    def prepare(self) -> None:
        """Called once the networks are on their device."""
        self.optimizer = Adam(self.trained(), eps=self.adam_eps)
        self.device = self.optimizer.count.device

    def set_options(self, options: OptionsT) -> None:
        """Called between iterations. Raise, before changing anything, to refuse them."""
        self.options = options

    def descend(self, loss: Tensor, clock: Clock) -> None:
        """Take one gradient step."""
        self.optimizer.backpropagate(loss)
        self.apply_gradients(clock)

    def apply_gradients(self, clock: Clock, *, fused: bool = False) -> None:
        self.peers.combine(self.optimizer.gradients)
        step = self.optimizer.step_in_kernel if fused else self.optimizer.step
        step(self.learning_rate(clock), self.options.max_grad_norm)

    def learning_rate(self, clock: Clock) -> float:
        rate = self._numbers["learning_rate"] = clock.read(self.options.learning_rate)
        return rate

    def log(self, **metrics: Tensor | float) -> None:
        """Report numbers, or tensors without dimensions, which are averaged over the iteration."""
        for name, value in metrics.items():
            if isinstance(value, Tensor):
                self._tensors[name].append(value.detach())
            else:
                self._numbers[name] = value

    def log_samples(self, **metrics: float) -> None:
        """Report numbers from a kernel, which are averaged as tensors would be."""
        for name, value in metrics.items():
            self._samples[name].append(value)

    def take_metrics(self) -> dict[str, float]:
        """Return what was logged since the last call. The tensors cross in one copy."""
        metrics = {name: sum(values) / len(values) for name, values in self._samples.items()}
        if self._tensors or self.peers.is_joined:
            means = {name: torch.stack(values).mean() for name, values in self._tensors.items()}
            means |= upload({name: np.array(mean) for name, mean in metrics.items()}, HOST)
            self.peers.average(list(means.values()))
            metrics = {name: float(mean) for name, mean in download(means).items()}
        metrics |= self._numbers
        self._tensors.clear()
        self._samples.clear()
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
        load_weights(self.networks, state["networks"], self.device)
        self.optimizer.restore(state["optimizer"])
        self.rng.bit_generator.state = state["rng"]
