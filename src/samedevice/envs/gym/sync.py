"""Stepping sub-environments one by one in this process, with every result checked.

Gymnasium's vector environments are slower at this size, and their default autoreset adds steps
that are not transitions. Here a sub-environment resets within the step that ends its episode.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from samedevice.envs.base import (
    EnvSpec,
    EpisodeEnd,
    PolicyGroup,
)
from samedevice.envs.making import atari
from samedevice.envs.spaces import masks
from samedevice.envs.spaces.actions import CHOICES
from samedevice.envs.spaces.nested import Arrays
from samedevice.envs.stepping.buffer import ObservationBuffer
from samedevice.envs.stepping.outcomes import outcome_text
from samedevice.envs.stepping.replay import EpisodeLog, ReplayableVecEnv
from samedevice.envs.stepping.slots import CheckedEnv


class SyncVectorEnv(ReplayableVecEnv):
    """Gymnasium environments: one policy group, with a row for each sub-environment."""

    def _checked(self, env: Any, name: str) -> CheckedEnv:
        return CheckedEnv(env, name, use_masking=self._options.use_masking)

    def _inspect(self) -> tuple[EnvSpec, list[ObservationBuffer]]:
        first, count = self._envs[0], len(self._envs)
        env, masked = first.env, first.mask() is not None
        if first.use_masking:
            masks.warn_of_suspect_masks(env, first.observation, first.info, found=masked)
        atari.warn_of_raw_frames(env, self._name)
        # Gymnasium's own environments check a Python int faster. Others may need NumPy's methods.
        self._takes_ints = first.actions.is_one_choice and self._is_builtin and not masked
        group = PolicyGroup(env.observation_space, env.action_space, masked)
        spec = EnvSpec(self._name, count, (group,), is_builtin=self._is_builtin)
        buffer = ObservationBuffer(group, count, self._envs.__getitem__, self._options)
        return spec, [buffer]

    def step(self, actions: Sequence[Arrays], rewards: Sequence[np.ndarray]) -> list[EpisodeEnd]:
        (buffer,), (chosen,), (reward,), ends = self._buffers, actions, rewards, []
        limit = self._options.env_replay_limit
        decoded = chosen[CHOICES].ravel().tolist() if self._takes_ints else buffer.decode(chosen)
        for row, action in enumerate(decoded):
            env = self._envs[row]
            reward[row], terminated, truncated = env.step(action)
            if self.outcomes:
                self.outcomes[0][row] = outcome_text(env.info, terminated and env.observation)
            self._logs[row].record(chosen, row, limit)
            if terminated or truncated:
                final = buffer.observe_final(row, env, terminated=terminated)
                ends.append(EpisodeEnd(0, row, final, env.stats.episode()))
                self._logs[row] = self._reset(row, reseed=self._options.env_replay == "seed")
                buffer.observe(row, env, first=True)
            else:
                buffer.observe(row, env)
        buffer.check()
        return ends

    def _reset(self, index: int, *, reseed: bool = True) -> EpisodeLog:
        env, log = self._envs[index], self._new_log(index, reseed=reseed)
        if not reseed and (generator := _bit_generator(env.env)):
            log.generator = dict(generator.state)
        env.reset(log.seed, log.parameters)
        return log

    def _observe_reset(self, index: int) -> None:
        self._buffers[0].observe(index, self._envs[index], first=True)

    def _reset_as(self, index: int, log: EpisodeLog) -> None:
        env = self._envs[index]
        if log.generator is not None and (generator := _bit_generator(env.env)):
            generator.state = log.generator
        env.reset(log.seed, log.parameters)

    def _play(self, index: int, log: EpisodeLog) -> bool:
        env, buffer = self._envs[index], self._buffers[0]
        for actions in log.actions():
            legal = buffer.decode_if_legal(actions, self._rows(0, index))
            if legal is None or any(env.step(legal[0])[1:]):
                return False
            buffer.observe(index, env, first=self._has_lost_a_life(index))
        return True

    def _has_lost_a_life(self, index: int) -> bool:
        return False


class AtariVecEnv(SyncVectorEnv):
    """`WholeGame`s. Learning sees clipped rewards and lives, while an `Episode` is a game."""

    def step(self, actions: Sequence[Arrays], rewards: Sequence[np.ndarray]) -> list[EpisodeEnd]:
        ends = super().step(actions, rewards)
        for row, env in enumerate(self._envs):
            rewards[0][row] = env.checked_reward(env.env.learning_reward)
            if self._has_lost_a_life(row):
                self._buffers[0].observe(row, env, first=True)
                ends.append(EpisodeEnd(0, row, None, None))
        return ends

    def _has_lost_a_life(self, index: int) -> bool:
        return self._envs[index].env.lost_life


def _bit_generator(env: gym.Env) -> np.random.BitGenerator | None:
    # Some environments put a legacy RandomState there.
    return getattr(env.unwrapped.np_random, "bit_generator", None)
