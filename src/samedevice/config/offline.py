"""The options of IQL and of behavioural cloning, which learn from a dataset alone."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar

from pydantic import Field
from pydantic.fields import FieldInfo

from samedevice.config.algorithms import ImitationOptions
from samedevice.config.common import Options, Task
from samedevice.config.off_policy import ActorCriticOptions, OffPolicyOptions
from samedevice.config.values import Count, NonNegative, Positive, Scheduled
from samedevice.errors import OptionError

FOR_COLLECTING = """actor_device threaded workers runners learners n_envs atari capture_env
    curriculum behaviors teams self_play curiosity env_replay env_replay_limit learning_starts
    train_freq train_freq_unit gradient_steps her n_sampled_goal goal_selection_strategy lesson
    initial_elo worker_timeout max_restarts cpus_per_runner gpus_per_runner ray_address"""
FOR_EVALUATING = "env_kwargs", "wrappers", "autoreset", "stop_at_return"


class OfflineOptions(OffPolicyOptions):
    unused: ClassVar[set[str]] = {*FOR_COLLECTING.split()} | (
        ImitationOptions.model_fields.keys() - Options.model_fields.keys()
    )
    """Those that it inherits, and has no use for."""

    steps: Count | None = None
    """Gradient steps in the whole run, over which schedules run their course."""
    batch_size: Count = 256
    learning_rate: Scheduled = "lin_1e-3"

    @classmethod
    def offered(cls) -> dict[str, FieldInfo]:
        hidden = "replay_from", "self_play_", "curiosity_"
        fields = cls.model_fields.items()
        return {k: v for k, v in fields if k not in cls.unused and not k.startswith(hidden)}

    def require_effect(self, requested: Collection[str], *known: Any, **named: Any) -> None:
        for name in (
            k for k in requested if getattr(self, k) != type(self).model_fields[k].default
        ):
            if name in self.unused:
                raise OptionError(f"{name} has no effect in a run on a dataset alone.", name)
            if name in FOR_EVALUATING and self.eval_env is None:
                raise OptionError(f"{name} has no effect in this run: it needs eval_env.", name)
        super().require_effect(requested, *known, **named)

    def defaults_for(self, task: Task) -> dict[str, Any]:
        return super().defaults_for(task) | {"net_arch": [256, 256]}


class BCOptions(OfflineOptions):
    unused = OfflineOptions.unused | {"gamma", "n_steps", "norm_reward", "critic_only"}

    needs_vf = False


class IQLOptions(OfflineOptions, ActorCriticOptions):
    expectile: Annotated[Positive, Field(lt=1)] = 0.7
    """A state's value is this expectile of its actions'. 0.5 is their mean, and 1 the best."""
    beta: NonNegative = 3.0
    """How much more a better action is imitated, for each unit of advantage. 0 is cloning."""
