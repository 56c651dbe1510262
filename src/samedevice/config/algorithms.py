"""Each algorithm's options. Names and meanings are Stable-Baselines3's wherever it has them."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, WrapValidator, model_validator
from typing_extensions import Self

from samedevice.config.common import Activation, Options, Task, weights_in
from samedevice.config.values import (
    AnyCase,
    Count,
    Fixed,
    Folder,
    Fraction,
    NonNegative,
    Number,
    Positive,
    Scheduled,
    Whole,
    Widths,
    parse_count,
    parse_number,
)
from samedevice.errors import OptionError

FEW_ENVS, USUAL_ROLLOUT, FEWEST_STEPS, MOST_MINIBATCHES = 16, 32_768, 24, 16
AUTO = "auto"


def _auto_or_valid(value: Any, validate: Callable[[Any], Any]) -> Any:
    return AUTO if isinstance(value, str) and value.strip().lower() == AUTO else validate(value)


# The algorithm replaces "auto" by a number, so its own code sees only the annotated type.
OrAuto = WrapValidator(_auto_or_valid)
AsGiven = PlainSerializer(lambda value: value)


class ImitationOptions(Options):
    demos: Annotated[Folder | None, Fixed] = None
    """Demonstrations: a Minari dataset, by folder or id, or a Unity .demo file or folder."""
    imitation: Annotated[Literal["gail", "bc", "gail+bc"] | None, AnyCase, Fixed] = None
    """How to learn from them: gail, bc for behavioural cloning, or gail+bc."""
    env_reward: NonNegative = 1.0
    """Weight of the environment's own reward beside imitation; 0 ignores it."""
    gail_coef: NonNegative = 1.0
    """Weight of GAIL's reward."""
    use_actions: Annotated[bool, Fixed] = True
    """Let GAIL's discriminator see actions as well as observations."""
    use_vail: Annotated[bool, Fixed] = False
    """Give the discriminator a variational bottleneck."""
    gradient_penalty: NonNegative = 0.1
    """Weight of the discriminator's squared gradient between expert and policy transitions."""
    discriminator_arch: Annotated[Widths, Fixed] = [64, 64]
    """Widths of the discriminator's hidden layers."""
    discriminator_learning_rate: Scheduled = 1e-3
    """The discriminator's step size. Takes lin_X."""
    discriminator_steps: Count = 16
    """The discriminator's gradient steps in each iteration."""
    bc_steps: Whole = 1000
    """Gradient steps of cloning before the first step in the environment."""
    bc_learning_rate: Positive = 3e-3
    """The step size of those."""
    bc_coef: Scheduled = "lin_1.0"
    """Weight of the cloning loss beside the algorithm's own. lin_X fades it out."""

    @model_validator(mode="after")
    def _demonstrations_and_method_come_together(self) -> Self:
        if self.imitation and not self.demos:
            raise ValueError(f"imitation={self.imitation!r} needs demos, a Minari dataset.")
        if self.demos and not self.imitation:
            raise ValueError("say how to learn from the demos: imitation 'gail' or 'bc'.")
        if not self.imitation and self.env_reward != 1:
            raise ValueError("env_reward weighs the reward against imitation, and needs demos.")
        return self

    def least_parameters(self) -> dict[str, int]:
        own = weights_in(self.discriminator_arch) if "gail" in (self.imitation or "") else 0
        return super().least_parameters() | {"discriminator_arch": own}


def _parse_sde_sample_freq(value: Any) -> int:
    if (count := parse_count(value)) < -1:
        raise ValueError("expected a count of steps, or -1 for once in each rollout")
    return count


class SDEOptions(Options):
    use_sde: Annotated[bool, Fixed] = False
    """Explore smoothly, with noise that is a function of the state (gSDE). For Box actions."""
    sde_sample_freq: Annotated[int, BeforeValidator(_parse_sde_sample_freq)] = -1
    """Steps after which gSDE draws a new function; -1 for once between two updates."""

    def suited_to(self, task: Task) -> Self:
        if self.use_sde and not task.continuous:
            raise OptionError(
                "use_sde adds noise to continuous actions, and the environment has only discrete "
                "ones. Leave it out.",
                "use_sde",
            )
        return super().suited_to(task)


class Explaining(Options):
    """Says why another algorithm's option is not this one's."""

    lacks: ClassVar[dict[str, str]] = {}

    @classmethod
    def suggest(cls, name: str) -> str:
        return f" {cls.lacks[name]}" if name in cls.lacks else super().suggest(name)


class ClippedOptions(SDEOptions, Explaining):
    """What PPO and POCA share."""

    lacks = {"her": "HER relabels a replay buffer, and so needs DQN, SAC, TD3 or TQC."}

    gamma: Fraction = 0.98
    """Discount factor."""
    learning_rate: Scheduled = 2e-3
    """Adam's step size. Takes lin_X. The default is lower for Box actions, images or memory."""
    n_steps: Count = 128
    """Steps of each environment in a rollout. By default 256 for Box actions, fewer if many."""
    batch_size: Count = 128
    """Steps in a minibatch. With over 16 environments, by default at least 1/16 of a rollout."""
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
    average_entropy: bool = False
    """Divide ent_coef among the controls of a Box action, as ML-Agents does."""
    vf_coef: NonNegative = 0.5
    """Weight of the value loss."""
    target_kl: Positive | None = None
    """An update stops after an epoch whose KL divergence exceeds 1.5 times this."""
    kl_coef: NonNegative = 0.0
    """First weight of the adaptive KL penalty; 0 for no penalty."""
    kl_target: Positive = 0.01
    """The KL divergence that the penalty's weight adapts towards."""
    ortho_init: Annotated[bool, Fixed] = True
    """Start from orthogonal weights and a nearly uniform policy, and not as PyTorch does."""
    log_std_init: Annotated[Number, Fixed] = 0.0
    """First log deviation of Box actions, with bounds mapped to ±1. With gSDE, -2 by default."""
    activation: Annotated[Activation, Fixed] = "tanh"
    """Activation of the hidden layers: tanh, relu, elu, gelu, silu or leakyrelu."""
    max_grad_norm: Positive | None = 0.5
    """Gradients are scaled down to this norm."""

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
        if task.only_images:
            defaults |= {"learning_rate": 1e-3}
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
            # Many copies fill a rollout in few steps, and a larger one gets larger minibatches.
            longest = defaults.get("n_steps", self.n_steps)
            steps = defaults["n_steps"] = min(
                max(USUAL_ROLLOUT // task.num_envs, FEWEST_STEPS), longest
            )
            steps = self.n_steps if "n_steps" in self.model_fields_set else steps
            defaults["batch_size"] = max(steps * task.num_envs // MOST_MINIBATCHES, self.batch_size)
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
    }

    gamma: Annotated[Fraction, OrAuto, AsGiven] = AUTO  # type: ignore[assignment]
    """Discount factor. auto: 0.98, then 0.99 and 0.995 once episodes last 100 and 200 steps."""
    learning_rate: Scheduled = "lin_2e-3_to_1e-4_by_150k"
    """Adam's step size. Takes lin_X. The default differs for Box actions, images or memory."""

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
    activation: Annotated[Activation, Fixed] = "relu"
    """Activation of the actors' hidden layers: tanh, relu, elu, gelu, silu or leakyrelu."""
    batch_size: Count = 256
    """Steps in a minibatch: of one agent for an actor, and of a whole team for the critic."""
    n_epochs: Count = 4
    """Passes over each rollout."""
    clip_range_vf: Scheduled | None = 0.2
    """How far a value or a baseline can move from its estimate in the rollout. Takes lin_X."""

    def least_parameters(self) -> dict[str, int]:
        # Queries, keys, values and the output.
        return super().least_parameters() | {"attention_size": 4 * self.attention_size**2}


def _parse_gradient_steps(value: Any) -> int:
    if (count := parse_count(value)) < -1:
        raise ValueError("expected a count, or -1 for one gradient step for each step collected")
    return count


def _parse_temperature(value: Any) -> float | str:
    if isinstance(value, str) and (text := value.strip().lower()).startswith("auto"):
        first = 1.0 if text == "auto" else parse_number(text.removeprefix("auto_"))
        if first <= 0:
            raise ValueError("the first temperature must be above 0")
        return f"auto_{float(first)!r}"
    if (number := parse_number(value)) < 0:
        raise ValueError("expected auto, auto_X or a number that is not negative")
    return number


def _parse_target_entropy(value: Any) -> float | str:
    is_auto = isinstance(value, str) and value.strip().lower() == "auto"
    return "auto" if is_auto else parse_number(value)


class OffPolicyOptions(Options):
    norm_reward: bool = True
    """Divide rewards by the running mean size of those that are not 0."""
    buffer_size: Annotated[Count | None, Fixed] = None
    """Steps that the replay buffer holds. By default a million, or what fits in 2 GiB."""
    buffer_device: Annotated[Literal["host", "device"], AnyCase] = "host"
    """Where the replay buffer lives: in host memory, or on the learning device."""
    learning_starts: Whole = 1000
    """Steps of random legal actions before learning begins."""
    batch_size: Count = 128
    """Steps in a minibatch."""
    train_freq: Count = 1
    """Steps of each environment between updates. [N, episode] counts episodes instead."""
    train_freq_unit: Annotated[Literal["step", "episode"], AnyCase] = "step"
    """What train_freq counts: step, or episode for the episodes of all environments together."""
    gradient_steps: Annotated[int, BeforeValidator(_parse_gradient_steps)] = 1
    """Gradient steps in an update; -1 for one for each step collected."""
    n_steps: Annotated[Count, Field(le=1000)] = 1
    """Rewards summed before the target's estimate takes over."""
    burn_in: Annotated[Whole, Field(le=1000)] = 8
    """With memory, steps replayed before a sequence only to refresh its stored state."""
    prioritized_replay: Annotated[bool, Fixed] = False
    """Replay steps more often the larger their last error was."""
    prioritized_replay_alpha: Fraction = 0.6
    """How strongly errors count; 0 is uniform."""
    prioritized_replay_beta: Fraction = 0.4
    """First strength of the correction for that bias. It rises to 1 over the run."""
    her: Annotated[bool, Fixed] = False
    """Replay steps as if a goal that was reached had been the aim. For goal environments."""
    n_sampled_goal: Whole = 4
    """With her, how many steps get such a goal for each that keeps its own."""
    goal_selection_strategy: Annotated[Literal["future", "final", "episode"], AnyCase] = "future"
    """Where in its episode that goal was reached: future, final, or episode for anywhere."""

    @model_validator(mode="before")
    @classmethod
    def _train_freq_may_hold_its_unit(cls, values: Any) -> Any:
        given = values.get("train_freq") if isinstance(values, Mapping) else None
        if isinstance(given, list | tuple) and len(given) == 2 and given[1] in ("step", "episode"):
            return {**values, "train_freq": given[0], "train_freq_unit": given[1]}
        return values


class DQNOptions(OffPolicyOptions, Explaining):
    before_added = {"exploration_repeat": 0.0}
    lacks = {"use_sde": "gSDE adds noise to continuous actions, which DQN does not take."}
    # RL Zoo's recipe, for Stable-Baselines3's DQN, which is neither double nor dueling.
    atari_defaults = Options.atari_defaults | {
        "steps": 10_000_000,
        "buffer_size": 100_000,
        "learning_starts": 100_000,
        "batch_size": 32,
        "learning_rate": 1e-4,
        "exploration_fraction": 0.1,
        "exploration_final_eps": 0.01,
        "exploration_repeat": 0.0,
        "n_steps": 1,
        "target_update_interval": 1000,
        "double": False,
        "dueling": False,
    }

    learning_rate: Scheduled = "lin_1e-3"
    """Adam's step size. lin_X falls linearly from X to 0 over the run."""
    double: bool = True
    """Let the online network choose the action that the target network values."""
    dueling: Annotated[bool, Fixed] = True
    """Learn a state's value apart from the actions' advantages."""
    tau: Annotated[Positive, Field(le=1)] = 1.0
    """Share of the way that the target network moves when it is updated."""
    target_update_interval: Annotated[Count, OrAuto, AsGiven] = AUTO  # type: ignore[assignment]
    """Steps between updates of the target network. auto: 1,000, or 250 for long episodes."""
    exploration_initial_eps: Fraction = 1.0
    """First share of random actions."""
    exploration_final_eps: Fraction = 0.05
    """Last share of random actions."""
    exploration_fraction: Fraction = 0.2
    """Part of the run over which that share falls."""
    exploration_repeat: Annotated[NonNegative, Field(lt=1)] = 0.9
    """While it falls, the chance that a step repeats the last one's choice: random or greedy."""
    train_freq: Count = 4
    """Steps of each environment between updates. [N, episode] counts episodes instead."""
    n_steps: Annotated[Count, Field(le=1000), OrAuto, AsGiven] = AUTO  # type: ignore[assignment]
    """Rewards summed before the target's estimate takes over. auto: 1 to 5, by episode length."""
    max_grad_norm: Positive | None = 10.0
    """Gradients are scaled down to this norm."""

    def least_parameters(self) -> dict[str, int]:
        layers = weights_in(self.net_arch.pi) if self.net_arch else 0  # vf may go unused
        return super().least_parameters() | {"net_arch": layers}

    def defaults_for(self, task: Task) -> dict[str, Any]:
        # The actions after the first were chosen for another goal, so their rewards mislead.
        for_her = {"n_steps": 1, "target_update_interval": 250, "exploration_repeat": 0.0}
        return super().defaults_for(task) | (for_her if self.her else {})


class ActorCriticOptions(OffPolicyOptions, ImitationOptions):
    """What SAC, TD3 and TQC share."""

    tau: Annotated[Positive, Field(le=1)] = 0.005
    """Share of the way that the target networks move when they are updated."""
    batch_size: Count = 256
    """Steps in a minibatch."""
    n_critics: Annotated[Count, Field(le=100), Fixed] = 2
    """How many critics are trained side by side."""

    @property
    def critic_outputs(self) -> int:
        """For continuous actions."""
        return 1

    def least_parameters(self) -> dict[str, int]:
        critic = weights_in(self.net_arch.vf) if self.net_arch else 0
        return super().least_parameters() | {"n_critics": (self.n_critics - 1) * critic}

    def defaults_for(self, task: Task) -> dict[str, Any]:
        return {"net_arch": [256, 256]}


class SACOptions(ActorCriticOptions, SDEOptions):
    target_update_interval: Count = 1
    """Gradient steps between updates of the target networks."""
    ent_coef: Annotated[float | str, BeforeValidator(_parse_temperature)] = "auto_0.1"
    """The temperature: a number, or auto_X to learn it, starting from X."""
    target_entropy: Annotated[float | str, BeforeValidator(_parse_target_entropy)] = "auto"
    """What a learned temperature aims at. auto: -1 a control, and 0.3 log(legal choices)."""
    use_sde_at_warmup: bool = False
    """With gSDE, explore by it before learning_starts too, in place of uniform actions."""
    log_std_init: Annotated[Number, Fixed] = -3.0
    """With gSDE, the first log deviation of the noise's weights."""


class TQCOptions(SACOptions):
    n_quantiles: Annotated[Count, Field(le=1000), Fixed] = 25
    """Quantiles of the return that each critic learns."""
    top_quantiles_to_drop_per_net: Whole = 2
    """The targets leave out the highest quantiles, so many for each critic."""

    @model_validator(mode="after")
    def _a_quantile_is_left(self) -> Self:
        if self.top_quantiles_to_drop_per_net >= self.n_quantiles:
            raise ValueError(
                f"top_quantiles_to_drop_per_net is {self.top_quantiles_to_drop_per_net}, which "
                f"leaves none of the {self.n_quantiles} n_quantiles."
            )
        return self

    @property
    def critic_outputs(self) -> int:
        return self.n_quantiles


class TD3Options(ActorCriticOptions, Explaining):
    lacks = {
        "use_sde": "gSDE learns its noise through a policy's likelihood, and TD3's policy has "
        "none. For smooth noise use noise_type='ornstein-uhlenbeck', or SAC or TQC.",
        "action_noise": "Here that is noise_type and noise_std.",
    }

    policy_delay: Count = 2
    """Gradient steps of the critics for each of the actor and of the target networks."""
    target_policy_noise: NonNegative = 0.2
    """Deviation of the noise on the target's actions, whose bounds are mapped to -1 and 1."""
    target_noise_clip: NonNegative = 0.5
    """The largest size of that noise."""
    noise_type: Annotated[Literal["normal", "ornstein-uhlenbeck"], AnyCase] = "normal"
    """Exploration noise: normal, or ornstein-uhlenbeck, which drifts through an episode."""
    noise_std: Scheduled = 0.1
    """Its deviation, in the same units. Takes lin_X."""
