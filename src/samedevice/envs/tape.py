"""An episode in progress as its random start and its actions, which rebuild it with no pickle."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import gymnasium as gym
import numpy as np

from samedevice.envs.spaces import Arrays


@dataclass
class Tape:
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


def _bit_generator(env: gym.Env) -> np.random.BitGenerator | None:
    # Some environments put a legacy RandomState there.
    return getattr(env.unwrapped.np_random, "bit_generator", None)
