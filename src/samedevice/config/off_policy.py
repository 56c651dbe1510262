"""The options of DQN and SAC. Names and meanings are Stable-Baselines3's wherever it has them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from samedevice.config.common import Options, Task
from samedevice.config.imitation import ImitationOptions
from samedevice.config.values import (
    AnyCase,
    Count,
    Fixed,
    Fraction,
    Positive,
    Scheduled,
    Whole,
    parse_count,
    parse_number,
)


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
    """Steps of each environment between updates."""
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


class DQNOptions(OffPolicyOptions):
    learning_rate: Scheduled = "lin_1e-3"
    """Adam's step size. lin_X falls linearly from X to 0 over the run."""
    double: bool = True
    """Let the online network choose the action that the target network values."""
    dueling: Annotated[bool, Fixed] = True
    """Learn a state's value apart from the actions' advantages."""
    tau: Annotated[Positive, Field(le=1)] = 1.0
    """Share of the way that the target network moves when it is updated."""
    target_update_interval: Count = 1000
    """Environment steps between updates of the target network."""
    exploration_initial_eps: Fraction = 1.0
    """First share of random actions."""
    exploration_final_eps: Fraction = 0.05
    """Last share of random actions."""
    exploration_fraction: Fraction = 0.2
    """Part of the run over which that share falls."""
    train_freq: Count = 4
    """Steps of each environment between updates."""
    n_steps: Annotated[Count, Field(le=1000)] = 1
    """Rewards summed before the target's estimate takes over."""
    max_grad_norm: Positive | None = 10.0
    """Gradients are scaled down to this norm."""


class SACOptions(OffPolicyOptions, ImitationOptions):
    tau: Annotated[Positive, Field(le=1)] = 0.005
    """Share of the way that the target networks move when they are updated."""
    target_update_interval: Count = 1
    """Gradient steps between updates of the target networks."""
    ent_coef: Annotated[float | str, BeforeValidator(_parse_temperature)] = "auto_0.1"
    """The temperature: a number, or auto_X to learn it, starting from X."""
    target_entropy: Annotated[float | str, BeforeValidator(_parse_target_entropy)] = "auto"
    """What a learned temperature aims at. auto: -1 a control, and 0.3 log(legal choices)."""
    batch_size: Count = 256
    """Steps in a minibatch."""

    def defaults_for(self, task: Task) -> dict[str, Any]:
        return {"net_arch": [256, 256]}
