"""The options of DQN, SAC, TD3, TQC and CrossQ."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import Self

from samedevice.config.algorithms import (
    AUTO,
    BOX_ACTIONS,
    SDE,
    AsGiven,
    EpsilonOptions,
    ImitationOptions,
    OrAuto,
    SDEOptions,
)
from samedevice.config.common import MEMORY, Options, Task
from samedevice.config.markers import Fixed, Needs, Setup, Size
from samedevice.config.networks import weights_in
from samedevice.config.values import (
    AnyCase,
    Count,
    Folder,
    Fraction,
    NonNegative,
    Number,
    Positive,
    Scheduled,
    Whole,
    WholeOrMinusOne,
    parse_number,
)

FEW_CONTROLS, MANY_CONTROLS, MANY_ENVS = 3, 8, 1000

GoalStrategy = Literal["future", "final", "episode"]
NoiseType = Literal["normal", "ornstein-uhlenbeck"]

PRIORITIES = Needs("prioritized_replay=True", lambda options: options.prioritized_replay)
HER = Needs("her=True", lambda options: options.her)
LEARNED_TEMPERATURE = Needs("ent_coef='auto'", lambda options: isinstance(options.ent_coef, str))
NO_SDE = Needs("use_sde=False", lambda options: not options.use_sde)
EXPLORATION_NOISE = Needs("noise_std above 0", lambda options: options.noise_std)
TARGET_NOISE = Needs(  # a clip of 0 says "no noise" too, as DDPG's settings do
    "target_policy_noise above 0", lambda o: o.target_policy_noise or not o.target_noise_clip
)


def _parse_temperature(value: Any) -> float | str:
    if isinstance(value, str) and (text := value.strip().lower()).startswith("auto"):
        first = 1.0 if text == "auto" else parse_number(text.removeprefix("auto_"))
        if first <= 0:
            raise ValueError("the first temperature must be above 0")
        return f"auto_{float(first)!r}"
    if (number := parse_number(value)) < 0:
        raise ValueError("expected auto, auto_X or a number that is not negative")
    return number


class OffPolicyOptions(Options):
    norm_reward: bool = True
    """Divide rewards by the running mean size of those that are not 0."""
    buffer_size: Annotated[Count | None, Fixed] = None
    """Steps that the replay buffer holds. By default a million, or what fits in 2 GiB."""
    buffer_device: Annotated[Literal["host", "device"], AnyCase, Setup] = "host"
    """Where the replay buffer lives: in host memory, or on the learning device."""
    replay_from: Annotated[Folder | None, Fixed] = None
    """Fill the replay buffer with a dataset, named as demos are. It takes the warm-up's place."""
    learning_starts: Whole = 1000
    """Steps of random legal actions before learning begins. With replay_from, 0 by default."""
    batch_size: Annotated[Count, Size] = 128
    """Steps in a minibatch."""
    train_freq: Annotated[Count, Size] = 1
    """Steps of each environment between updates. [N, episode] counts episodes instead."""
    train_freq_unit: Annotated[Literal["step", "episode"], AnyCase] = "step"
    """What train_freq counts: step, or episode for the episodes of all environments together."""
    gradient_steps: WholeOrMinusOne = 1
    """Gradient steps in an update; -1 for one for each step collected."""
    n_steps: Annotated[Count, Field(le=1000), Size] = 1
    """Rewards summed before the target's estimate takes over."""
    burn_in: Annotated[Whole, Field(le=1000), MEMORY] = 8
    """With memory, steps replayed before a sequence only to refresh its stored state."""
    prioritized_replay: Annotated[bool, Fixed] = False
    """Replay steps more often the larger their last error was."""
    prioritized_replay_alpha: Annotated[Fraction, PRIORITIES] = 0.6
    """How strongly errors count; 0 is uniform."""
    prioritized_replay_beta: Annotated[Fraction, PRIORITIES] = 0.4
    """First strength of the correction for that bias. It rises to 1 over the run."""
    her: Annotated[bool, Fixed] = False
    """Replay steps as if a goal that was reached had been the aim. For goal environments."""
    n_sampled_goal: Annotated[Whole, HER] = 4
    """With her, how many steps get such a goal for each that keeps its own."""
    goal_selection_strategy: Annotated[GoalStrategy, AnyCase, HER] = "future"
    """Where in its episode that goal was reached: future, final, or episode for anywhere."""

    @model_validator(mode="before")
    @classmethod
    def _train_freq_may_hold_its_unit(cls, values: Any) -> Any:
        given = values.get("train_freq") if isinstance(values, Mapping) else None
        if not (isinstance(given, list | tuple) and len(given) == 2):
            return values
        unit = str(getattr(given[1], "value", given[1])).strip().lower().removesuffix("s")
        if unit not in ("step", "episode"):
            raise ValueError(
                f"train_freq is {given!r:.80}: expected a count, or a count and then its unit, "
                "'step' or 'episode'."
            )
        return {**values, "train_freq": given[0], "train_freq_unit": unit}

    @model_validator(mode="after")
    def _every_frame_has_a_goal(self) -> Self:
        if self.her and self.frame_stack > 1 and self.stack_padding != "reset":
            raise ValueError("her gives each stacked frame a goal, so stack_padding must be reset.")
        return self

    def suited_to(self, task: Task) -> Self:
        has_warm_up = not self.replay_from or "learning_starts" in self.model_fields_set
        suited = super().suited_to(task)
        return suited if has_warm_up else suited.model_copy(update={"learning_starts": 0})


class DQNOptions(EpsilonOptions, OffPolicyOptions):
    hints = {"use_sde": "gSDE adds noise to continuous actions, which DQN does not take."}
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
        "gradient_steps": 1,
        "target_update_interval": 1000,
        "double": False,
        "dueling": False,
        "td_loss": "huber",
        "max_grad_norm": 10.0,
    }

    learning_rate: Scheduled = "lin_1e-3"
    td_loss: Annotated[Literal["mse", "huber"], AnyCase] = "mse"
    """mse learns expected returns. huber, as in Stable-Baselines3, discounts rare large errors."""
    double: bool = True
    """Let the online network choose the action that the target network values."""
    dueling: Annotated[bool, Fixed] = True
    """Learn a state's value apart from the actions' advantages."""
    tau: Annotated[Positive, Field(le=1)] = 1.0
    """Share of the way that the target network moves when it is updated."""
    target_update_interval: Annotated[Count, OrAuto, AsGiven] = AUTO  # type: ignore[assignment]
    """Steps between target updates. auto: 1,000, or fewer for long episodes or a short run."""
    exploration_fraction: Annotated[Fraction, OrAuto, AsGiven] = AUTO  # type: ignore[assignment]
    """Part of the run over which that share falls. auto: 120 episodes, within 0.2 and 0.4."""
    exploration_repeat: Annotated[NonNegative, Field(lt=1), OrAuto, AsGiven] = AUTO  # type: ignore[assignment]
    """While it falls, the chance to repeat the last choice. auto: 0.9, or 0 in short episodes."""
    train_freq: Count = 4
    gradient_steps: Annotated[WholeOrMinusOne, OrAuto, AsGiven] = AUTO  # type: ignore[assignment]
    """Gradient steps in an update; -1 for one a step. auto: 1, or up to 4 in a short run."""
    n_steps: Annotated[Count, Field(le=1000), OrAuto, AsGiven] = AUTO  # type: ignore[assignment]
    """Rewards summed before the target's estimate takes over. auto: 1 to 5, by episode length."""

    def defaults_for(self, task: Task) -> dict[str, Any]:
        defaults = super().defaults_for(task)
        if not task.only_images:  # layers of 64 end some 15 lower on Acrobot
            defaults |= {"net_arch": [128, 128]}
        if self.her:  # the actions after the first were for another goal, so their rewards mislead
            defaults |= {"n_steps": 1, "target_update_interval": 250, "exploration_repeat": 0.0}
        return defaults


class CriticsOptions(OffPolicyOptions, ImitationOptions):
    """What SAC, TD3, TQC and CrossQ share."""

    batch_size: Count = 256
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
        return super().defaults_for(task) | {"net_arch": [256, 256]}


class ActorCriticOptions(CriticsOptions):
    """For critics with target networks."""

    tau: Annotated[Positive, Field(le=1)] = 0.005
    """Share of the way that the target networks move when they are updated."""


class SoftOptions(CriticsOptions, SDEOptions):
    """For a policy that is paid for its entropy."""

    hints = {"action_noise": "The policy's own noise explores, smoothly with use_sde=True."}

    ent_coef: Annotated[float | str, BeforeValidator(_parse_temperature)] = "auto_0.1"
    """The temperature: a number, or auto_X to learn it, starting from X."""
    target_entropy: Annotated[Number, OrAuto, AsGiven, LEARNED_TEMPERATURE] = AUTO  # type: ignore[assignment]
    """What a learned temperature aims at. auto: -1 a control, and 0.3 log(legal choices)."""
    use_sde_at_warmup: Annotated[bool, SDE] = False
    """With gSDE, explore by it before learning_starts too, in place of uniform actions."""
    log_std_init: Annotated[Number, Fixed, SDE] = -3.0
    """With gSDE, the first log deviation of the noise's weights."""
    noise_correlation: Annotated[NonNegative, Field(lt=1), BOX_ACTIONS, NO_SDE] = 0.0
    """Of a control's noise with its last, in the warm-up too. By default only for up to three."""

    def defaults_for(self, task: Task) -> dict[str, Any]:
        # Independent noise averages out, and never gets a car up a hill. Lasting noise on many
        # controls topples a body.
        correlation = 0.8 if task.controls == FEW_CONTROLS else 0.9
        is_smooth = 0 < task.controls <= FEW_CONTROLS and not self.use_sde
        return super().defaults_for(task) | {"noise_correlation": correlation * is_smooth}


class SACOptions(SoftOptions, ActorCriticOptions):
    target_update_interval: Count = 1
    """Gradient steps between updates of the target networks."""


class CrossQOptions(SoftOptions):
    n_atoms: Annotated[Count, Field(ge=10, le=1000), Fixed] = 48
    """Values among which each critic shares out its probability."""
    policy_delay: Annotated[Count, OrAuto, AsGiven] = AUTO  # type: ignore[assignment]
    """Critics' gradient steps for each of the actor. auto: 3 if the warm-up terminates, else 2."""
    ent_coef: Annotated[float | str, BeforeValidator(_parse_temperature)] = "auto_0.01"
    """The temperature, beside values that span 10: a number, or auto_X to learn it from X."""
    target_entropy: Annotated[Number, OrAuto, AsGiven, LEARNED_TEMPERATURE] = AUTO  # type: ignore[assignment]
    """What a learned temperature aims at. auto: -0.5 a control."""
    gamma: Annotated[NonNegative, Field(le=0.9999)] = 0.99
    """Discount factor. It is below 1, since the atoms span the largest possible return."""
    learning_rate: Scheduled = "lin_2e-3_to_1e-4_by_100k"
    """The step size. Takes a schedule. At the published size, 3e-4 by default."""
    learning_starts: Whole = 1000
    """Steps before learning begins. By default 5,000 for more than two controls."""
    batch_size: Count = 96
    """Steps in a minibatch. By default it grows with the networks."""
    n_steps: Annotated[Count, Field(le=1000), OrAuto, AsGiven] = AUTO  # type: ignore[assignment]
    """Rewards summed in a target. auto: 3 if an episode of the warm-up terminates, else 1."""
    layer_norm: bool = True
    norm_reward: bool = False
    """Divide rewards by their mean size. The atoms follow any units, so only for curiosity."""

    @property
    def critic_outputs(self) -> int:
        return self.n_atoms

    def defaults_for(self, task: Task) -> dict[str, Any]:
        defaults = super().defaults_for(task) | {"norm_reward": bool(self.curiosity)}
        if task.on_gpu or task.num_envs >= MANY_ENVS:  # XQC's, whose steps a GPU takes as fast
            sizes = {"pi": [256] * 4, "vf": [512] * 4}
            defaults |= {"net_arch": sizes, "batch_size": 256, "learning_rate": 3e-4}
        elif task.controls >= MANY_CONTROLS:
            defaults |= {"net_arch": {"pi": [192, 192], "vf": [192, 192]}, "batch_size": 128}
        else:
            defaults |= {"net_arch": {"pi": [128, 128], "vf": [96, 96]}}
        return defaults | ({"learning_starts": 5000} if task.controls > 2 else {})


class TQCOptions(SACOptions):
    n_quantiles: Annotated[Count, Field(le=1000), Fixed] = 25
    """Quantiles of the return that each critic learns."""
    top_quantiles_to_drop_per_net: Whole = 2
    """The targets leave out the highest quantiles, so many for each critic."""
    fit_mean: bool = True
    """Fit the quantiles' mean by its squared error, so that rare losses count in full."""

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


class TD3Options(ActorCriticOptions):
    hints = {
        "use_sde": "gSDE learns its noise through a policy's likelihood, and TD3's policy has "
        "none. For smooth noise use noise_type='ornstein-uhlenbeck', or SAC or TQC.",
        "action_noise": "Here that is noise_type and noise_std.",
    }

    policy_delay: Count = 2
    """Gradient steps of the critics for each of the actor and of the target networks."""
    target_policy_noise: NonNegative = 0.2
    """Deviation of the noise on the target's actions, whose bounds are mapped to -1 and 1."""
    target_noise_clip: Annotated[NonNegative, TARGET_NOISE] = 0.5
    """The largest size of that noise."""
    noise_type: Annotated[NoiseType, AnyCase, EXPLORATION_NOISE] = "normal"
    """Exploration noise: normal, or ornstein-uhlenbeck, which drifts through an episode."""
    noise_std: Scheduled = 0.1
    """Its deviation, in the same units. Takes a schedule."""
