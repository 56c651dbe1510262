"""One environment, held to Gymnasium's contract."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from samedevice.envs.actions import ActionCodec
from samedevice.envs.episodes import Tally
from samedevice.envs.masks import expose_hidden_mask, find_mask, flatten_mask, mask_method
from samedevice.envs.observations import LARGEST, UnfitError, not_finite
from samedevice.errors import EnvError


class CheckedEnv:
    """Steps an environment, keeps its episode's totals, and finds its mask.

    Exceptions from the environment's own code pass through untouched.
    """

    def __init__(self, env: gym.Env, name: str, *, use_masking: bool) -> None:
        self.env = env
        self.name = name
        self.actions = ActionCodec(env.action_space)
        self.use_masking = use_masking and bool(self.actions.branches)
        self.observation: Any = None
        self.info: Any = None
        self.tally = Tally()
        self.episodes = 0
        self._is_new = True
        self._mask_method: Callable[[], Any] | None = None
        if self.use_masking:
            expose_hidden_mask(env)

    def reset(self, seed: int | None = None) -> None:
        self.tally = Tally()
        self.episodes += 1
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise self.fault("reset() must return (observation, info), with a dict as info.")
        self.observation, self.info = result
        if self._is_new:  # an environment may set `action_masks` only in its reset
            self._is_new, self._mask_method = False, mask_method(self.env)

    def step(self, action: Any) -> tuple[float, bool, bool]:
        """Return the reward, and whether the episode terminated or was truncated."""
        result = self.env.step(action)
        try:
            self.observation, reward, terminated, truncated, self.info = result
            if type(reward) is not float:
                reward = float(np.asarray(reward).item())
            self.tally.add(reward, self.info)
            ending = bool(terminated), bool(truncated)
        except (TypeError, ValueError, AttributeError):
            self.tally.length += 1
            raise self.fault(
                "step() must return (observation, reward, terminated, truncated, info), with one "
                f"number as reward and a dict as info, but returned {result!r:.200}."
            ) from None
        if not -LARGEST <= reward <= LARGEST:
            raise self.fault(not_finite("the reward", reward))
        return reward, *ending

    def mask(self) -> np.ndarray | None:
        """Return the current mask, if any. Where there are two, an action must be legal in both."""
        if not self.use_masking:
            return None
        found = find_mask(self.observation, self.info)
        asked = self._mask_method() if self._mask_method else None
        if found is None and asked is None:
            return None
        try:
            masks = [flatten_mask(m, self.actions) for m in (found, asked) if m is not None]
        except UnfitError as error:
            raise self.fault(error) from None
        return masks[0] if len(masks) == 1 else masks[0] & masks[1]

    def fault(self, problem: str | EnvError) -> EnvError:
        moment = f"step {self.tally.length}" if self.tally.length else "the reset (step 0)"
        return EnvError(f"{self.name}, at {moment} of episode {self.episodes}: {problem}")
