"""The options of PPO and POCA. Names and meanings are Stable-Baselines3's wherever it has them."""

from typing import Annotated, Any

from pydantic import Field

from samedevice.config.common import Activation, Options, Task
from samedevice.config.imitation import ImitationOptions
from samedevice.config.values import (
    Count,
    Fixed,
    Fraction,
    NonNegative,
    Number,
    Positive,
    Scheduled,
)


class ClippedOptions(Options):
    """What PPO and POCA share."""

    gamma: Fraction = 0.98
    """Discount factor."""
    learning_rate: Scheduled = 2e-3
    """Adam's step size. Takes lin_X. The default is lower for Box actions, images or memory."""
    n_steps: Count = 128
    """Steps of each environment in a rollout. With continuous actions, 256 by default."""
    batch_size: Count = 128
    """Steps in a minibatch."""
    n_epochs: Count = 10
    """Passes over each rollout."""
    gae_lambda: Fraction = 0.95
    """Trades bias (0) for variance (1). With memory or several branches, 0.8 by default."""
    clip_range: Scheduled = 0.2
    """How far from 1 the probability ratio can still earn a gain. Takes lin_X."""
    clip_range_vf: Scheduled | None = None
    """How far a value can move from its estimate in the rollout. Takes lin_X."""
    normalize_advantage: bool = True
    """Standardise the advantages of each minibatch."""
    ent_coef: Scheduled = 0.01
    """Weight of the entropy bonus. Takes lin_X. With continuous actions, 0 by default."""
    vf_coef: NonNegative = 0.5
    """Weight of the value loss."""
    target_kl: Positive | None = None
    """An update stops after an epoch whose KL divergence exceeds 1.5 times this."""
    kl_coef: NonNegative = 0.0
    """First weight of the adaptive KL penalty; 0 for no penalty."""
    kl_target: Positive = 0.01
    """The KL divergence that the penalty's weight adapts towards."""
    log_std_init: Annotated[Number, Fixed] = 0.0
    """First log deviation of continuous actions, whose bounds are mapped to -1 and 1."""
    activation: Annotated[Activation, Fixed] = "tanh"
    """Activation of the hidden layers: tanh, relu, elu, gelu, silu or leakyrelu."""
    max_grad_norm: Positive | None = 0.5
    """Gradients are scaled down to this norm."""

    def defaults_for(self, task: Task) -> dict[str, Any]:
        defaults = super().defaults_for(task)
        if self.memory:
            # A rate that forms a memory quickly goes on to shake it loose.
            defaults |= {"learning_rate": "lin_3e-3_to_2e-4_by_40k"}
        if task.only_images:
            defaults |= {"learning_rate": 1e-3}
        if task.continuous:
            # A narrow Gaussian leaves the clip range in one large step, and an entropy bonus
            # widens one without limit once its samples are clipped.
            defaults |= {"learning_rate": 1e-3, "n_steps": 256, "ent_coef": 0.0}
        if task.branches > 1 or self.memory:
            # Branches share one advantage, and a sequence's steps are correlated. Both make the
            # gradient noisier, which a shorter trace offsets.
            defaults |= {"gae_lambda": 0.8}
        return defaults


class PPOOptions(ClippedOptions, ImitationOptions):
    pass


class POCAOptions(ClippedOptions):
    attention_size: Annotated[Count, Field(multiple_of=4), Fixed] = 32
    """Width of an agent's embedding in the critic, which four heads share."""
    # With tanh, which starts out nearly linear, agents that share weights settle on one behaviour
    # before they can tell their roles apart.
    activation: Annotated[Activation, Fixed] = "relu"
    """Activation of the actors' hidden layers: tanh, relu, elu, gelu, silu or leakyrelu."""
    batch_size: Count = 256
    """Steps in a minibatch: of one agent for an actor, and of a whole team for the critic."""
    n_epochs: Count = 4
    """Passes over each rollout."""
    clip_range_vf: Scheduled | None = 0.2
    """How far a value or a baseline can move from its estimate in the rollout. Takes lin_X."""
