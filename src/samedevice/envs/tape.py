"""An episode in progress as its random start and its actions, which rebuild it with no pickle."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import gymnasium as gym
import numpy as np

from samedevice.config import Options
from samedevice.envs.base import EnvSpec, SubEnv, View
from samedevice.envs.factory import EnvFactory
from samedevice.envs.spaces import Arrays
from samedevice.envs.table import ObservationBuffer


@dataclass
class EpisodeLog:
    seed: int | None
    generator: dict[str, Any] | None
    """The state of `np_random` before a reset that had no seed."""
    steps: list[tuple[Arrays, int]] | None = field(default_factory=list)
    """Each step's actions and this episode's row in them. None once it is too long to replay."""

    @classmethod
    def begin(cls, env: gym.Env, seed: int | None) -> Self:
        """Call just before resetting `env` with `seed`."""
        generator = _bit_generator(env)
        return cls(seed, dict(generator.state) if seed is None and generator else None)

    def record(self, actions: Arrays, row: int, limit: int) -> None:
        if self.steps is not None:
            self.steps.append((actions, row))
            if len(self.steps) > limit:
                self.steps = None

    def rewind(self, env: gym.Env) -> None:
        if self.generator is not None and (generator := _bit_generator(env)):
            generator.state = self.generator

    def actions(self) -> Iterator[Arrays]:
        """Yield each step's actions as a batch of one."""
        for actions, row in self.steps or ():
            yield {name: array[row : row + 1] for name, array in actions.items()}

    def state(self) -> dict[str, Any]:
        steps = list(self.actions())
        joined = {name: np.concatenate([s[name] for s in steps]) for name in (steps or [{}])[0]}
        actions = None if self.steps is None else joined
        return {"seed": self.seed, "generator": self.generator, "actions": actions}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        actions = state["actions"]
        if actions is None:
            return cls(state["seed"], state["generator"], None)
        length = max(map(len, actions.values()), default=0)
        return cls(state["seed"], state["generator"], [(actions, row) for row in range(length)])


class TapedGroup(ABC):
    """Copies in this process, each of which keeps a tape and can be rebuilt from one."""

    spec: EnvSpec
    views: list[View]
    _players: Sequence[Any]
    """For each copy, a `CheckedEnv` or a `CheckedTeam`."""
    _tables: list[ObservationBuffer]
    _tapes: list[EpisodeLog]

    def __init__(self, factory: EnvFactory, copies: Sequence[SubEnv], options: Options) -> None:
        self._factory, self._copies, self._options = factory, copies, options

    @abstractmethod
    def _restart(self, copy: int) -> None:
        """Begin an episode from a seed."""

    @abstractmethod
    def _replay(self, copy: int, tape: EpisodeLog) -> bool:
        """Return whether the tape could be played to its end."""

    def set_options(self, options: Options) -> None:
        self._options = options

    def restart(self) -> None:
        for copy in range(len(self._copies)):
            self._restart(copy)
        self._check()

    def close(self) -> None:
        for player in self._players:
            self._factory.close(player.env)

    def state(self) -> list[dict[str, Any]]:
        return [
            {"tape": tape.state(), "episodes": player.episodes, "outcome": self._outcome(copy)}
            for copy, (tape, player) in enumerate(zip(self._tapes, self._players, strict=True))
        ]

    def restore(self, state: list[dict[str, Any]]) -> list[bool]:
        options, rebuilt = self._options, []
        for copy, (player, saved) in enumerate(zip(self._players, state, strict=True)):
            player.episodes = saved["episodes"] - 1
            tape = self._tapes[copy] = EpisodeLog.from_state(saved["tape"])
            rebuilt.append(
                options.env_replay != "off"
                and tape.steps is not None
                and len(tape.steps) <= options.env_replay_limit
                and self._replay(copy, tape)
                and self._outcome(copy) == saved["outcome"]
            )
            if not rebuilt[-1]:
                player.episodes = saved["episodes"]
                self._restart(copy)
        self._check()
        return rebuilt

    def _outcome(self, copy: int) -> list[Any]:
        """The return so far, and what the agents see."""
        seen = [table.digest(self._rows(kind, copy)) for kind, table in enumerate(self._tables)]
        return [self._players[copy].tally.total_reward, *seen]

    def _rows(self, kind: int, copy: int) -> slice:
        slots = self.spec.groups[kind].slots
        return slice(copy * slots, (copy + 1) * slots)

    def _check(self) -> None:
        for table in self._tables:
            table.check()


def _bit_generator(env: gym.Env) -> np.random.BitGenerator | None:
    # Some environments put a legacy RandomState there.
    return getattr(env.unwrapped.np_random, "bit_generator", None)
