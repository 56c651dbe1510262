"""The options of learning from demonstrations."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from samedevice.config.common import Options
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
)


class ImitationOptions(Options):
    demos: Annotated[Folder | None, Fixed] = None
    """Demonstrations: the folder of a Minari dataset, or the id of a local one."""
    imitation: Annotated[Literal["gail", "bc"] | None, AnyCase, Fixed] = None
    """How to learn from them: gail, or bc for behavioural cloning."""
    env_reward: NonNegative = 1.0
    """Weight of the environment's own reward beside imitation; 0 ignores it."""
    use_actions: Annotated[bool, Fixed] = True
    """Let GAIL's discriminator see actions as well as observations."""
    use_vail: Annotated[bool, Fixed] = False
    """Give the discriminator a variational bottleneck."""
    gradient_penalty: NonNegative = 0.1
    """Weight of the discriminator's squared slope between demonstrated and played steps."""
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
