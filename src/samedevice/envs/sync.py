"""Copies of a Gymnasium environment, stepped together in a plain loop.

Gymnasium's vector environments are slower at this size, and their default autoreset adds steps
that are no transitions. Here a copy resets within the step that ends its episode.
"""

import random
from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from samedevice.config import Options
from samedevice.envs.actions import CHOICES
from samedevice.envs.base import EnvSpec, EpisodeEnd, PolicyGroup, SubEnv
from samedevice.envs.checked import CheckedEnv
from samedevice.envs.factory import EnvFactory
from samedevice.envs.masks import layers, warn_of_doubtful_masks
from samedevice.envs.spaces import Arrays
from samedevice.envs.table import ObservationBuffer
from samedevice.envs.tape import EpisodeLog, TapedGroup

ADDED_BY_MAKE = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing)


class SyncVectorEnv(TapedGroup):
    def __init__(
        self,
        factory: EnvFactory,
        envs: Sequence[gym.Env],
        copies: Sequence[SubEnv],
        options: Options,
    ) -> None:
        name = factory.name_for(envs[0])
        self._players = self._envs = [
            CheckedEnv(env, copy.name(name), use_masking=options.use_masking)
            for env, copy in zip(envs, copies, strict=True)
        ]
        super().__init__(factory, copies, options)
        self._tapes = [self._reset(row, reseed=True) for row in range(len(envs))]

        first = self._envs[0]
        kind = PolicyGroup(
            first.env.observation_space, first.env.action_space, first.mask() is not None
        )
        if first.use_masking:
            warn_of_doubtful_masks(first.env, first.observation, first.info, found=kind.masked)
        self.spec = EnvSpec(
            name, len(envs), (kind,), has_hidden_generator=_has_hidden_generator(first.env)
        )
        inside = [each for each in layers(first.env) if type(each) not in ADDED_BY_MAKE]
        # Gymnasium's own check a Python int faster. Others may count on a NumPy one's methods.
        self._takes_ints = (
            first.actions.is_one_choice
            and not kind.masked
            and all(type(each).__module__.startswith("gymnasium.envs.") for each in inside)
        )
        self._table = ObservationBuffer(kind, self._envs, options.frame_stack)
        self._tables, self.views = [self._table], [self._table.view]
        for row in range(len(envs)):
            self._table.observe(row, first=True)
        self._table.check()

    def step(self, actions: Sequence[Arrays], rewards: Sequence[np.ndarray]) -> list[EpisodeEnd]:
        table, (chosen,), (earned,), endings = self._table, actions, rewards, []
        limit = self._options.env_replay_limit
        decoded = chosen[CHOICES].ravel().tolist() if self._takes_ints else table.decode(chosen)
        for row, action in enumerate(decoded):
            env = self._envs[row]
            earned[row], terminated, truncated = env.step(action)
            if terminated or truncated:
                last = table.observe_last(row, terminated=terminated)
                endings.append(EpisodeEnd(0, row, last, env.tally.episode()))
                self._tapes[row] = self._reset(row, reseed=False)
                table.observe(row, first=True)
            else:
                self._tapes[row].record(chosen, row, limit)
                table.observe(row)
        table.check()
        return endings

    def _reset(self, row: int, *, reseed: bool) -> EpisodeLog:
        env = self._envs[row]
        reseed = reseed or self._options.env_replay == "seed"
        tape = EpisodeLog.begin(env.env, self._copies[row].seed(env.episodes) if reseed else None)
        env.reset(tape.seed)
        return tape

    def _restart(self, copy: int) -> None:
        self._tapes[copy] = self._reset(copy, reseed=True)
        self._table.observe(copy, first=True)

    def _replay(self, copy: int, tape: EpisodeLog) -> bool:
        env, table = self._envs[copy], self._table
        tape.rewind(env.env)
        env.reset(tape.seed)
        table.observe(copy, first=True)
        for actions in tape.actions():
            legal = table.decode_if_legal(actions, slice(copy, copy + 1))
            if legal is None or any(env.step(legal[0])[1:]):
                return False
            table.observe(copy)
        return True


def _has_hidden_generator(env: gym.Env) -> bool:
    core = env.unwrapped
    groups = random.Random, np.random.RandomState, np.random.Generator
    return any(isinstance(v, groups) and v is not core.np_random for v in vars(core).values())
