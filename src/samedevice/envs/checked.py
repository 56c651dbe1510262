"""One agent's side of an environment, held to Gymnasium's contract."""

from collections.abc import Callable, Sized
from typing import Any

import gymnasium as gym
import numpy as np

from samedevice.envs.actions import ActionCodec
from samedevice.envs.episodes import Tally
from samedevice.envs.masks import (
    combine_masks,
    expose_hidden_mask,
    find_masks,
    has_own_actions,
    is_masked_by_a_wrapper,
    mask_method,
)
from samedevice.envs.observations import LARGEST, UnfitError, not_finite
from samedevice.errors import EnvError


class AgentSlot:
    """What an agent last saw, its mask, and its episode's totals."""

    def __init__(self, action_space: gym.Space, name: str, *, use_masking: bool) -> None:
        self.name = name
        self.actions = ActionCodec(action_space)
        self.use_masking = use_masking and bool(self.actions.branches)
        self.observation: Any = None
        self.info: Any = None
        self.tally = Tally()
        self.episodes = 0
        self.ask_for_mask: Callable[[], Any] | None = None
        self._reads_inner_masks = True

    def begin_episode(self) -> None:
        self.tally = Tally()
        self.episodes += 1

    def checked_reward(self, reward: Any) -> float:
        try:
            number = float(np.asarray(reward).item())
        except (TypeError, ValueError):
            raise self.fault(f"the reward must be one number, but is {reward!r:.80}.") from None
        if not -LARGEST <= number <= LARGEST:
            raise self.fault(not_finite("the reward", number))
        return number

    def mask(self, *, last: bool = False) -> np.ndarray | None:
        """Return the current mask, if any. That of an episode's `last` observation may be empty."""
        if not self.use_masking:
            return None
        masks = find_masks(self.observation, self.info) if self._reads_inner_masks else []
        if self.ask_for_mask and (asked := self.ask_for_mask()) is not None:
            masks.append(asked)
        if last:
            masks = [mask for mask in masks if not isinstance(mask, Sized) or len(mask)]
        try:
            return combine_masks(masks, self.actions) if masks else None
        except UnfitError as error:
            raise self.fault(error) from None

    def fault(self, problem: str | EnvError) -> EnvError:
        moment = f"step {self.tally.length}" if self.tally.length else "the reset (step 0)"
        return EnvError(f"{self.name}, at {moment} of episode {self.episodes}: {problem}")


class CheckedEnv(AgentSlot):
    """Steps a Gymnasium environment. Exceptions from its own code pass through untouched."""

    def __init__(self, env: gym.Env, name: str, *, use_masking: bool) -> None:
        super().__init__(env.action_space, name, use_masking=use_masking)
        self.env = env
        self._is_new = True
        self._reads_inner_masks = not (has_own_actions(env) and is_masked_by_a_wrapper(env))
        if self.use_masking:
            expose_hidden_mask(env)

    def reset(self, seed: int | None = None) -> None:
        self.begin_episode()
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise self.fault("reset() must return (observation, info), with a dict as info.")
        self.observation, self.info = result
        if self._is_new:  # an environment may set `action_masks` only in its reset
            self._is_new, self.ask_for_mask = False, mask_method(self.env)

    def step(self, action: Any) -> tuple[float, bool, bool]:
        """Return the reward, and whether the episode terminated or was truncated."""
        result = self.env.step(action)
        try:
            self.observation, reward, terminated, truncated, self.info = result
            if type(reward) is not float:
                reward = float(np.asarray(reward).item())
            self.tally.add(reward, self.info)
            terminated, truncated = bool(terminated), bool(truncated)
        except (TypeError, ValueError, AttributeError):
            self.tally.length += 1
            raise self.fault(
                "step() must return (observation, reward, terminated, truncated, info), with one "
                f"number as reward and a dict as info, but returned {result!r:.200}."
            ) from None
        if not -LARGEST <= reward <= LARGEST:
            raise self.fault(not_finite("the reward", reward))
        return reward, terminated, truncated
