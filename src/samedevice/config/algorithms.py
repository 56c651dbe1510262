"""Options that several algorithms have, but not all."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import PlainSerializer, WrapValidator, model_validator
from typing_extensions import Self

from samedevice.config.common import Options, Task
from samedevice.config.markers import Fixed, Needs, NeedsEnv, Shape, Size
from samedevice.config.networks import weights_in
from samedevice.config.values import (
    AnyCase,
    Count,
    Folder,
    Fraction,
    NonNegative,
    Positive,
    Scheduled,
    Whole,
    WholeOrMinusOne,
    Widths,
)
from samedevice.errors import OptionError

AUTO = "auto"

IMITATION = Needs("demos to imitate", lambda options: options.imitation)
GAIL = Needs("imitation='gail'", lambda options: "gail" in (options.imitation or ""))
CLONING = Needs("imitation='bc'", lambda options: "bc" in (options.imitation or ""))
PRETRAINING = Needs("bc_steps above 0", lambda options: options.bc_steps)
BOX_ACTIONS = NeedsEnv("Box actions", lambda _, env: env.has_box_actions)
SDE = Needs("use_sde=True", lambda options: options.use_sde)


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
    env_reward: Annotated[NonNegative, IMITATION] = 1.0
    """Weight of the environment's own reward beside imitation; 0 ignores it."""
    gail_coef: Annotated[NonNegative, GAIL] = 1.0
    """Weight of GAIL's reward."""
    use_actions: Annotated[bool, Fixed, GAIL] = True
    """Let GAIL's discriminator see actions as well as observations."""
    use_vail: Annotated[bool, Fixed, GAIL] = False
    """Give the discriminator a variational bottleneck."""
    gradient_penalty: Annotated[NonNegative, GAIL] = 0.1
    """Weight of the discriminator's squared gradient between expert and policy transitions."""
    discriminator_arch: Annotated[Widths, Fixed, GAIL] = [64, 64]
    """Widths of the discriminator's hidden layers."""
    discriminator_learning_rate: Annotated[Scheduled, GAIL] = 1e-3
    """The discriminator's step size. Takes a schedule."""
    discriminator_steps: Annotated[Count, Size, GAIL] = 16
    """The discriminator's gradient steps in each iteration."""
    bc_steps: Annotated[Whole, CLONING] = 1000
    """Gradient steps of cloning before the first step in the environment."""
    bc_learning_rate: Annotated[Positive, CLONING, PRETRAINING] = 3e-3
    """The step size of those."""
    bc_coef: Annotated[Scheduled, CLONING] = "lin_1.0"
    """Weight of the cloning loss beside the algorithm's own. lin_X fades it out."""

    @model_validator(mode="after")
    def _demonstrations_and_method_come_together(self) -> Self:
        if self.imitation and not self.demos:
            raise ValueError(f"imitation={self.imitation!r} needs demos, a Minari dataset.")
        if self.demos and not self.imitation:
            raise ValueError("say how to learn from the demos: imitation 'gail' or 'bc'.")
        return self

    @property
    def has_default_encoder(self) -> bool:
        return bool(GAIL.is_met(self)) or super().has_default_encoder

    def least_parameters(self) -> dict[str, int]:
        own = weights_in(self.discriminator_arch) if GAIL.is_met(self) else 0
        return super().least_parameters() | {"discriminator_arch": own}


class EpsilonOptions(Options):
    needs_vf = False

    exploration_initial_eps: Fraction = 1.0
    """First share of random actions."""
    exploration_final_eps: Fraction = 0.05
    """Last share of random actions."""
    exploration_fraction: Fraction = 0.1
    """Part of the run over which that share falls."""


class SDEOptions(Options):
    use_sde: Annotated[bool, Shape] = False
    """Explore smoothly, with noise that is a function of the state (gSDE). For Box actions."""
    sde_sample_freq: Annotated[WholeOrMinusOne, SDE] = -1
    """Steps after which gSDE draws a new function; -1 for once between two updates."""

    def suited_to(self, task: Task) -> Self:
        if self.use_sde and not task.continuous:
            raise OptionError(
                "use_sde adds noise to continuous actions, and the environment has only discrete "
                "ones. Leave it out.",
                "use_sde",
            )
        return super().suited_to(task)
