"""CrossQ (Bhatt et al., 2024), with the categorical critics of XQC (Palenicek et al., 2025).

It is SAC without target networks. The critics have BatchNorm, and see the current and the next
states in one batch, so that their statistics are those of both.
"""

from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samedevice.algorithms.optimizers import Optimized
from samedevice.algorithms.sac import SoftAlgorithm
from samedevice.algorithms.trainable import Hyperparameters
from samedevice.config import CrossQOptions
from samedevice.config.schedules import Clock
from samedevice.data.rollout import Batch
from samedevice.envs.spaces.actions import CONTROLS, NORMAL
from samedevice.nn.atoms import Atoms
from samedevice.nn.policy import Features, Policy, mlp

BETAS, NORM_MOMENTUM = (0.5, 0.999), 0.01
# Of the learning rate. A policy that settles sooner often runs on its back for ever.
TEMPERATURE_RATE = 0.3
# The actor sees the possible values as spanning this much, whatever the rewards' units.
VALUE_SPAN = 10.0
# A longer sum carries a fall back to its cause, and a slower actor falls less. Without falls the
# one only adds old policies' actions, and the other only takes longer.
IF_TERMINATING, OTHERWISE = {"n_steps": 3, "policy_delay": 3}, {"n_steps": 1, "policy_delay": 2}


def cautious(values: Tensor) -> Tensor:
    """[B] from [critics, B]: halfway from the mean, which overrates, to the least, which stalls."""
    return 0.5 * (reduce(torch.minimum, values.unbind()) + values.mean(0))


class CrossQAlgorithm(SoftAlgorithm[CrossQOptions]):
    """CrossQ. Each critic has a score for each of `n_atoms` values, and Q is their mean."""

    name = "crossq"
    options_type = CrossQOptions
    shape_options = ("n_critics", "n_atoms")
    capturable = takes_tensors = True
    terminates = False
    """Whether an episode of the warm-up did."""

    def __init__(
        self, policy: Policy, options: CrossQOptions, n_envs: int, rng: np.random.Generator
    ) -> None:
        super().__init__(policy, options, n_envs, rng)
        self.atoms = self.networks["atoms"] = Atoms(options.n_atoms)
        self._normalise_weights()

    def build_critic(self, inputs: int, outputs: int) -> nn.Module:
        assert self.options.net_arch is not None
        norm = partial(nn.BatchNorm1d, momentum=NORM_MOMENTUM)
        widths = [inputs, *self.options.net_arch.vf, outputs]
        return nn.Sequential(norm(inputs), *mlp(widths, self.options.activation, norm))

    def build_targets(self) -> None:
        """There are none."""

    def optimized(self) -> Mapping[str, list[nn.Module] | Optimized]:
        rates, each = {"temperature": TEMPERATURE_RATE}, super().optimized().items()
        return {name: Optimized(modules, BETAS, rates.get(name, 1.0)) for name, modules in each}  # type: ignore[arg-type]

    def automatic_options(self, options: CrossQOptions) -> dict[str, Any]:
        return IF_TERMINATING if self.terminates else OTHERWISE

    def update(self, batch: Batch, clock: Clock) -> None:
        if clock.steps < self.options.learning_starts:
            self._see_warm_up(batch)
        super().update(batch, clock)

    def fill_replay(self, dataset: Batch) -> None:
        self._see_warm_up(dataset)
        super().fill_replay(dataset)

    def _see_warm_up(self, batch: Batch) -> None:
        if not self.terminates and batch.unpadded(batch.terminated).any():
            self.terminates = True
            self.set_options(self._given)

    def hyperparameters(self, clock: Clock) -> Hyperparameters:
        own = {"trains_actor": self.is_due(self.options.policy_delay)}
        return super().hyperparameters(clock) | own

    def td_targets(self, batch: dict[str, Any], hyper: Hyperparameters) -> Tensor:
        """The rewards alone. The critics' inputs for the next Q are left in `batch`."""
        features, rewards = self.policy.features(batch["next"]), batch["rewards"]
        controls = self.policy.head.sample(self.policy.actor(features.policy), batch[NORMAL][0])
        batch["next_inputs"] = torch.cat([features.value, controls], 1)
        # No return is beyond that of the best or the worst rewards, repeated for ever.
        returns = rewards / (1 - batch["discounts"])
        self.atoms.cover(self.group.gathered(torch.stack([returns.amin(), returns.amax()])))
        return rewards

    def critic_loss(
        self, features: Features, batch: dict[str, Any], hyper: Hyperparameters
    ) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([features.value, batch["now"][CONTROLS]], 1)
        both = torch.cat([inputs, batch["next_inputs"]])
        scores = torch.stack(self.critics(both, None))  # [critics, 2B, atoms]
        with torch.no_grad():
            values, next_values = self.atoms.mean(scores).chunk(2, 1)
            targets = batch["targets"] + batch["discounts"] * cautious(next_values)
        log_probs = scores[:, : len(inputs)].log_softmax(2)
        losses = -(self.atoms.around(targets) * log_probs).sum(2)
        return losses.mean(0), (values - targets).abs().mean(0)

    def combined(self, values: list[Tensor]) -> Tensor:
        return cautious(self.atoms.mean(torch.stack(values)))

    def gain(self, values: list[Tensor]) -> Tensor:
        return self.combined(values) * (VALUE_SPAN / self.atoms.span())

    def actor_loss(
        self, features: Features, batch: dict[str, Any], hyper: Hyperparameters
    ) -> Tensor:
        self.critics.eval()  # until the end of this step, so that their statistics stay
        return super().actor_loss(features, batch, hyper)

    def target_entropy(self, mask: Tensor | None, hyper: Hyperparameters) -> Any:
        given = hyper["target_entropy"]
        return -0.5 * self.policy.head.n_continuous if given is None else given

    def after_optimizers(self, hyper: Hyperparameters) -> None:
        self._normalise_weights()

    @torch.no_grad()
    def _normalise_weights(self) -> None:
        """Before a norm, longer weights change nothing, but slow their own learning."""
        for critic in self.critics.twins:
            *hidden, _ = (each.weight for each in critic if isinstance(each, nn.Linear))
            for weight in (each for each in hidden if each.requires_grad):
                weight.div_(torch.linalg.vector_norm(weight, dim=1, keepdim=True))

    def state(self) -> dict[str, Any]:
        return super().state() | {"terminates": self.terminates}

    def restore(self, state: dict[str, Any]) -> None:
        self.terminates = bool(state["terminates"])
        super().restore(state)
