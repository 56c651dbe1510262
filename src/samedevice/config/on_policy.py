"""The options of PPO, POCA and PQN."""

from typing import Annotated, Any, Literal

from pydantic import Field

from samedevice.config.algorithms import (
    AUTO,
    BOX_ACTIONS,
    AsGiven,
    EpsilonOptions,
    ImitationOptions,
    OrAuto,
    SDEOptions,
)
from samedevice.config.common import MEMORY, Options, Task
from samedevice.config.markers import Fixed, Needs, NeedsEnv, Shape, Size
from samedevice.config.networks import Activation
from samedevice.config.values import (
    AnyCase,
    Count,
    Fraction,
    NonNegative,
    Number,
    Positive,
    Scheduled,
)

FEW_ENVS, USUAL_ROLLOUT, FEWEST_STEPS, MOST_MINIBATCHES = 16, 32_768, 24, 16

KL_PENALTY = Needs("kl_coef above 0. To stop updates early, use target_kl", lambda o: o.kl_coef)
STANDARDISED = Needs("normalize_advantage=True", lambda options: options.normalize_advantage)
NORMALISED_REWARDS = Needs("norm_reward=True", lambda options: options.norm_reward)
ONLY_BOX_ACTIONS = NeedsEnv("Box actions and no others", lambda _, env: env.has_only_box_actions)


class RolloutOptions(Options):
    """For learning from each rollout in a few epochs, and then dropping it."""

    hints = {"her": "HER relabels a replay buffer, and so needs DQN, SAC, TD3, TQC or CrossQ."}

    n_steps: Annotated[Count, Size] = 128
    """Steps of each environment in a rollout."""
    batch_size: Annotated[Count, Size] = 128
    """Steps in a minibatch. With many environments, by default at least 1/16 of a rollout."""
    n_epochs: Annotated[Count, Size] = 10
    """Passes over each rollout."""

    def _for_many_copies(self, task: Task, longest: int) -> dict[str, Any]:
        """They fill a rollout in few steps, and a larger one gets larger minibatches."""
        default = min(max(USUAL_ROLLOUT // task.num_envs, FEWEST_STEPS), longest)
        steps = self.n_steps if "n_steps" in self.model_fields_set else default
        rows = steps * task.num_envs // MOST_MINIBATCHES
        return {"n_steps": default, "batch_size": max(rows, self.batch_size)}


class PQNOptions(EpsilonOptions, RolloutOptions):
    # The paper's, which also takes 128 environments.
    atari_defaults = Options.atari_defaults | {
        "steps": 10_000_000,
        "batch_size": 128,
        "learning_rate": 2.5e-4,
        "exploration_final_eps": 0.001,
    }

    n_steps: Count = 32
    n_epochs: Count = 2
    q_lambda: Fraction = 0.65
    """How far a target trusts the rewards that followed (1), and not the next value (0)."""
    learning_rate: Scheduled = "lin_2e-3"
    exploration_final_eps: Fraction = 0.02
    layer_norm: bool = True
    max_grad_norm: Positive | None = 10.0

    def defaults_for(self, task: Task) -> dict[str, Any]:
        defaults = super().defaults_for(task) | self._for_many_copies(task, self.n_steps)
        return defaults if task.only_images else defaults | {"net_arch": [128, 128]}


class ClippedOptions(SDEOptions, RolloutOptions):
    """What PPO and POCA share."""

    gamma: Fraction = 0.98
    learning_rate: Scheduled = 2e-3
    """The step size. Takes a schedule. By default lower for Box actions, images or memory."""
    n_steps: Count = 128
    """Steps of each environment in a rollout. By default 256 for Box actions, fewer if many."""
    gae_lambda: Fraction = 0.95
    """Trades bias (0) for variance (1). With memory or several branches, 0.8 by default."""
    clip_range: Scheduled = 0.2
    """How far from 1 the probability ratio can still earn a gain. Takes a schedule."""
    clip_range_vf: Scheduled | None = None
    """How far a value can move from its estimate in the rollout. Takes a schedule."""
    clip_reward: Annotated[Positive | None, NORMALISED_REWARDS] = None
    """The largest size of a normalised reward. Rare large ones then count for too little."""
    normalize_advantage: bool = True
    """Standardise the advantages."""
    advantage_scope: Annotated[Literal["rollout", "minibatch"], AnyCase, STANDARDISED] = "rollout"
    """Over what. By minibatch, as in Stable-Baselines3, rare large losses count for too little."""
    ent_coef: Scheduled = 0.01
    """Weight of the entropy bonus. Takes a schedule. With continuous actions, 0 by default."""
    average_entropy: Annotated[bool, ONLY_BOX_ACTIONS] = False
    """Divide ent_coef among the controls of a Box action, as ML-Agents does."""
    vf_coef: NonNegative = 0.5
    """Weight of the value loss."""
    target_kl: Positive | None = None
    """An update stops after an epoch whose KL divergence exceeds 1.5 times this."""
    kl_coef: NonNegative = 0.0
    """First weight of the adaptive KL penalty; 0 for no penalty."""
    kl_target: Annotated[Positive, KL_PENALTY] = 0.01
    """The KL divergence that the penalty's weight adapts towards."""
    ortho_init: Annotated[bool, Fixed] = True
    """Start from orthogonal weights and a nearly uniform policy, and not as PyTorch does."""
    log_std_init: Annotated[Number, Fixed, BOX_ACTIONS] = 0.0
    """First log deviation of Box actions. With gSDE, -2 by default."""
    log_std_units: Annotated[Literal["scaled", "env"], Fixed, BOX_ACTIONS] = "scaled"
    """Of log_std_init: scaled, with the bounds mapped to ±1, or env, as in Stable-Baselines3."""
    activation: Activation = "tanh"
    max_grad_norm: Positive | None = 0.5

    def defaults_for(self, task: Task) -> dict[str, Any]:
        defaults = super().defaults_for(task)
        if self.curiosity:
            # A choice has to stay open until it has been tried. Once the bonus has faded and every
            # episode succeeds, advantages are noise, and large steps on them undo the policy.
            defaults |= {"ent_coef": 0.04, "learning_rate": "lin_2e-3", "target_kl": 0.03}
        if self.self_play:
            # Otherwise both sides settle on a few lines of play, and forget the answers to others.
            defaults |= {"ent_coef": 0.2, "learning_rate": "lin_2e-3"}
        if self.memory:
            # Recurrent layers need a high learning rate at first, and are unstable at it later.
            defaults |= {"learning_rate": "lin_3e-3_to_2e-4_by_40k"}
        if task.has_sets and not (self.memory or self.self_play or self.curiosity):
            # Once attention is sharp, a large step moves it to another item, and undoes the policy.
            defaults |= {"n_epochs": 4, "learning_rate": "lin_1e-3"}
        if task.has_images:
            defaults |= {"learning_rate": 1e-3}
        if task.only_grids and not (self.memory or self.self_play or self.curiosity):
            # The critic shares a small encoder, which its loss would take over. Once every episode
            # succeeds, advantages are noise, and large steps on them undo the policy.
            defaults |= {"n_epochs": 4, "vf_coef": 0.1, "learning_rate": "lin_2e-3"}
            defaults |= {"gamma": 0.98, "gae_lambda": 0.8, "ent_coef": 0.03}
        if task.continuous:
            # A narrow Gaussian leaves the clip range in one large step, and an entropy bonus
            # widens one without limit once its samples are clipped.
            defaults |= {"learning_rate": 1e-3, "n_steps": 256, "ent_coef": 0.0}
        if self.use_sde:  # which sums the noise of every hidden unit
            defaults |= {"log_std_init": -2.0}
        if task.branches > 1 or self.memory:
            # Branches share one advantage, and a sequence's steps are correlated. Both make the
            # gradient noisier, which a shorter trace offsets.
            defaults |= {"gae_lambda": 0.8}
        if task.num_envs > FEW_ENVS:
            defaults |= self._for_many_copies(task, defaults.get("n_steps", self.n_steps))
        return defaults


class PPOOptions(ClippedOptions, ImitationOptions):
    # RL Zoo's recipe, and Stable-Baselines3's defaults where that is silent.
    atari_defaults = Options.atari_defaults | {
        "steps": 10_000_000,
        "n_steps": 128,
        "n_epochs": 4,
        "batch_size": 256,
        "learning_rate": "lin_2.5e-4",
        "clip_range": "lin_0.1",
        "ent_coef": 0.01,
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "advantage_scope": "minibatch",
    }

    gamma: Annotated[Fraction, OrAuto, AsGiven] = AUTO  # type: ignore[assignment]
    """Discount factor. auto: 0.98, then 0.99 and 0.995 once episodes last 100 and 200 steps."""
    learning_rate: Scheduled = "lin_2e-3_to_1e-4_by_150k"
    """The step size. Takes a schedule. The default differs for Box actions, images or memory."""
    critic_memory: Annotated[bool, Shape, MEMORY] = False
    """With memory, give the critic a recurrent layer of its own."""

    def defaults_for(self, task: Task) -> dict[str, Any]:
        defaults: dict[str, Any] = {}
        has_learned_rewards = self.imitation or self.curiosity
        if has_learned_rewards:
            defaults["gamma"] = 0.98
        # A falling rate lets a policy settle, which it should not while its task keeps changing.
        # Many copies would be at the lowest after a few updates.
        if has_learned_rewards or self.self_play or self.curriculum or task.num_envs > FEW_ENVS:
            defaults["learning_rate"] = 2e-3
        return defaults | super().defaults_for(task)


class POCAOptions(ClippedOptions, ImitationOptions):
    attention_size: Annotated[Count, Field(multiple_of=4), Fixed] = 32
    """Width of an agent's embedding in the critic, which four heads share."""
    # With tanh, which starts out nearly linear, agents that share weights settle on one behaviour
    # before they can tell their roles apart.
    activation: Activation = "relu"
    """Activation of the actors' hidden layers: tanh, relu, elu, gelu, silu or leakyrelu."""
    batch_size: Count = 256
    """Steps in a minibatch: of one agent for an actor, and of a whole team for the critic."""
    n_epochs: Count = 4
    clip_range_vf: Scheduled | None = 0.2
    """How far a value or baseline can move from its rollout's estimate. Takes a schedule."""

    @property
    def has_default_encoder(self) -> bool:
        return True  # the central critic's

    def least_parameters(self) -> dict[str, int]:
        # Queries, keys, values and the output.
        return super().least_parameters() | {"attention_size": 4 * self.attention_size**2}
