"""What the training loop asks of a collector: a policy and environments in, rollouts out."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from time import perf_counter
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from samedevice.config import Options
from samedevice.data.rollout import Rollout, Sampling
from samedevice.envs.base import EnvCall, Envs, EnvSpec, Episode
from samedevice.envs.spaces.nested import Arrays, take_row
from samedevice.nn.policy import AnyPolicy
from samedevice.placement import choose, copy_weights, move, users_settings

EnvsT = TypeVar("EnvsT", bound=Envs)


class Summary(NamedTuple):
    """What a collector knows only at the end of an iteration."""

    episodes: list[Episode]
    """Those that the rollouts lacked."""
    padding: int
    """How many of the rollouts' steps were padding."""
    metrics: dict[str, float]


class Collector(Protocol):
    """One call runs at a time."""

    spec: EnvSpec
    place: str
    """Where it acts: a device, or words for the run's first line."""
    instances: Sequence[Any] = ()
    """The environments, if they are objects in this process."""
    env_device: torch.device | None = None
    """That of an environment of tensors."""
    gives_tensors: bool = False
    """Whether batches are tensors on that device."""
    is_packed: bool = False
    """See `Rollout`."""

    def first_observations(self) -> list[Arrays | None]:
        """Before `attach`: one of each policy group, if it has any yet."""

    def attach(self, policy: AnyPolicy, options: Options) -> None:
        """Act for the learner's policy from now on."""

    def begin_iteration(self) -> None:
        """Notice what a callback has done to the policy."""
        return

    def prepare(self, sampling: Sampling) -> None:
        """Take over the learner's weights, and get ready to act. Nothing else runs meanwhile."""
        return

    def collect(self, sampling: Sampling) -> Rollout: ...

    def end_iteration(self) -> Summary:
        return Summary([], 0, {})

    def take_env_seconds(self) -> float:
        """For how long a GPU has waited for the environments since the last call, if known."""
        return 0.0

    def restart(self) -> None:
        """Abandon the episodes in progress, and begin new ones."""

    def set_options(self, options: Options) -> None: ...

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> int:
        """Return how many sub-environments could not rebuild their episode, and began anew."""

    def call(self, function: EnvCall) -> list[Any]:
        """As `Envs.call`."""

    def close(self) -> None: ...


class LocalCollector(Collector, Generic[EnvsT]):
    """The common part of the collectors that act in this process."""

    def __init__(self, envs: EnvsT, rng: np.random.Generator) -> None:
        self.envs, self.spec, self.instances, self.rng = envs, envs.spec, envs.instances, rng
        self._env_seconds = 0.0
        if tensor_env := getattr(envs, "tensor_env", None):
            self.env_device = tensor_env.device

    def first_observations(self) -> list[Arrays | None]:
        firsts: list[Arrays | None] = [None] * len(self.spec.groups)
        for group, (observations, present) in enumerate(getattr(self.envs, "views", ())):
            if present is None or present.any():
                firsts[group] = take_row(observations, 0 if present is None else present.argmax())
        return firsts

    def _follow(self, policy: AnyPolicy, options: Options) -> None:
        """Set `policy`: the learner's, or a copy for a thread or another device."""
        self._source = self.policy = policy
        device = choose(options.actor_device, policy).device if options.actor_device else None
        if options.threaded or device not in (None, policy.device):
            self.policy = move(copy.deepcopy(policy), device or policy.device)
        self.place, self._options = str(self.policy.device), options
        # Our switches are on only beside a GPU, and Gymnasium's own environments use no torch.
        has_gpu = "cuda" in (policy.device.type, self.policy.device.type)
        self._switches_back = has_gpu and not self.spec.is_builtin
        is_timed = policy.device.type == "cuda" and not (options.threaded or self.env_device)
        envs: Any = self.envs
        self._step = partial(self._timed, envs.step) if is_timed else envs.step

    def _timed(self, step: Callable[..., Any], *arguments: Any) -> Any:
        began = perf_counter()
        result = step(*arguments)
        self._env_seconds += perf_counter() - began
        return result

    def take_env_seconds(self) -> float:
        seconds, self._env_seconds = self._env_seconds, 0.0
        return seconds

    def _take_weights(self) -> None:
        if self.policy is not self._source:
            copy_weights(self._source, self.policy)

    def _stepping(self) -> AbstractContextManager[None]:
        return users_settings() if self._switches_back else nullcontext()

    def set_options(self, options: Options) -> None:
        self._options = options
        self.envs.set_options(options)

    def call(self, function: EnvCall) -> list[Any]:
        return self.envs.call(function)

    def close(self) -> None:
        self.envs.close()
