"""What a collector sees of its environments, however and wherever they are stepped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from gymnasium import spaces

from samedevice.config import Options
from samedevice.envs.episodes import Episode
from samedevice.envs.spaces import Arrays
from samedevice.errors import EnvError


@dataclass(frozen=True)
class PolicyGroup:
    """Agents that have the same spaces, and so share a policy."""

    observation_space: spaces.Space
    action_space: spaces.Space
    masked: bool
    agents: tuple[str, ...] = ()
    """Their names in a team. A Gymnasium environment has one agent, with no name."""

    @property
    def slots(self) -> int:
        """Rows for each copy of the environment: copy c has rows c·seats and onwards."""
        return len(self.agents) or 1


@dataclass(frozen=True)
class EnvSpec:
    name: str
    num_envs: int
    groups: tuple[PolicyGroup, ...]
    is_vector: bool = False
    has_hidden_generator: bool = False
    """Whether chance may come from somewhere that replaying cannot rewind."""

    @property
    def is_team(self) -> bool:
        return bool(self.groups[0].agents)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        if any(part.groups != parts[0].groups for part in parts):
            raise EnvError(
                f"the copies of {parts[0].name} differ in their spaces, agents or masks. Every "
                "copy has to be the same task."
            )
        return replace(parts[0], num_envs=sum(part.num_envs for part in parts))


class SubEnv(NamedTuple):
    """One copy of the environment, which is the same in whichever process it is stepped."""

    number: int
    first_seed: int
    is_only: bool

    def name(self, env_name: str) -> str:
        return env_name if self.is_only else f"{env_name} (copy {self.number})"

    def seed(self, episode: int) -> int:
        if episode == 0:
            return self.first_seed
        return _mixed(self.first_seed, episode)

    def reborn(self, life: int) -> "SubEnv":
        """A replacement must not repeat the episodes that the first life has played."""
        return self._replace(first_seed=_mixed(self.first_seed, 0, life)) if life else self


def _mixed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0] >> 1)


def draw_sub_envs(count: int, rng: np.random.Generator) -> list[SubEnv]:
    return [SubEnv(number, int(rng.integers(2**31)), count == 1) for number in range(count)]


def spans(count: int, parts: int) -> list[slice]:
    """Split `count` things into `parts` runs that differ in length by at most one."""
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


class View(NamedTuple):
    """A row for each agent of one kind. The arrays change in place."""

    observations: Arrays
    present: np.ndarray | None
    """Which rows have an agent that is about to act, or None if all always do."""


class EpisodeEnd(NamedTuple):
    """An agent whose episode ended in this step."""

    group: int
    row: int
    final_observation: Arrays | None
    """Kept when the episode was cut short, so that its future can be estimated."""
    episode: Episode | None
    """None while the rest of its team goes on."""


class VecEnv(Protocol):
    """Copies of an environment. Lists have an entry for each kind of agent."""

    spec: EnvSpec
    views: list[View]

    def step(self, actions: Sequence[Arrays], rewards: Sequence[np.ndarray]) -> list[EpisodeEnd]:
        """Step every copy, writing into `rewards`. `actions` must not change afterwards."""

    def restart(self) -> None:
        """Abandon the episodes in progress, and begin new ones."""

    def set_options(self, options: Options) -> None: ...

    def state(self) -> list[dict[str, Any]]:
        """For each copy, what `restore` needs."""

    def restore(self, state: list[dict[str, Any]]) -> list[bool]:
        """Say of each copy whether its episode was rebuilt. If not, a new one has begun."""

    def close(self) -> None: ...
