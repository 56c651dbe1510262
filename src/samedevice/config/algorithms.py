"""Options that several algorithms have, but not all."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, PlainSerializer, WrapValidator, model_validator
from typing_extensions import Self

from samedevice.config.common import Options, Task, weights_in
from samedevice.config.values import (
    AnyCase,
    Count,
    Fixed,
    Folder,
    NonNegative,
    Positive,
    Scheduled,
    Whole,
    Widths,
    parse_count,
)
from samedevice.errors import OptionError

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
