"""PPO's options. Names and meanings are Stable-Baselines3's wherever it has them."""

from typing import Annotated

from samedevice.options.common import Activation, Options
from samedevice.options.values import (
    Count,
    Fixed,
    Fraction,
    NonNegative,
    Number,
    Positive,
    Scheduled,
)


class PPOOptions(Options):
    n_steps: Count = 256
    """Steps of each environment in a rollout."""
    batch_size: Count = 128
    """Steps in a minibatch."""
    n_epochs: Count = 10
    """Passes over each rollout."""
    gae_lambda: Fraction = 0.8
    """Trade between bias (0) and variance (1) in the advantages."""
    clip_range: Scheduled = 0.2
    """How far from 1 the probability ratio can still earn a gain. Takes lin_X."""
    clip_range_vf: Scheduled | None = None
    """How far a value can move from its estimate in the rollout. Takes lin_X."""
    normalize_advantage: bool = True
    """Standardise the advantages of each minibatch."""
    ent_coef: Scheduled = 0.0
    """Weight of the entropy bonus. Takes lin_X."""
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
