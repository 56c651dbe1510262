"""Copies of an environment, stepped together in a plain loop.

Gymnasium's vector environments are slower at this size, and their default autoreset adds steps
that are no transitions. Here a copy resets within the step that ends its episode.
"""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np

from samedevice.envs.actions import ActionCodec
from samedevice.envs.checked import CheckedEnv
from samedevice.envs.episodes import Episode
from samedevice.envs.frames import FrameStack
from samedevice.envs.masks import MASK, branches_are_open, check_open, warn_of_doubtful_masks
from samedevice.envs.observations import ObservationCodec, UnfitError, check_keys
from samedevice.envs.recipe import EnvRecipe
from samedevice.envs.spaces import Arrays
from samedevice.envs.tape import Tape
from samedevice.errors import EnvError, OptionError
from samedevice.options import Options


@dataclass(frozen=True)
class Ending:
    """An episode that ended in this step."""

    row: int
    episode: Episode
    last_observation: Arrays | None
    """Kept when the episode was cut short, so that its future can be estimated."""


class EnvGroup:
    """`observations` holds the current observation of each copy, and changes in place."""

    def __init__(
        self, recipe: EnvRecipe, count: int, options: Options, rng: np.random.Generator
    ) -> None:
        if recipe.is_instance and count > 1:
            raise OptionError(
                f"n_envs is {count}, but an instance is one environment. Pass its id, its class "
                "or a function that makes one."
            )
        self.options = options
        self._recipe = recipe
        self.rng = rng
        envs = [recipe.make()]
        self.observation_codec = ObservationCodec(envs[0].observation_space)
        self.action_codec = ActionCodec(envs[0].action_space)
        envs += [recipe.make() for _ in range(count - 1)]
        if len({id(env.unwrapped) for env in envs}) < count:
            raise EnvError(
                "the factory returns the same environment every time. Make a new one on each "
                "call, or set n_envs=1."
            )
        self.name = recipe.name_for(envs[0])
        names = [f"{self.name} (copy {row})" for row in range(count)]
        self._envs = [
            CheckedEnv(env, name if count > 1 else self.name, use_masking=options.use_masking)
            for env, name in zip(envs, names, strict=True)
        ]
        self._tapes = [self._reset(env, reseed=True) for env in self._envs]

        first = self._envs[0]
        self.masked = first.mask() is not None
        if first.use_masking:
            warn_of_doubtful_masks(first.env, first.observation, first.info, found=self.masked)
        self._latest = self.observation_codec.allocate(count)
        if self.masked:
            self._latest[MASK] = np.ones((count, self.action_codec.mask_width), bool)
        self._frames = FrameStack(self._latest, options.frame_stack)
        self.observations = self._frames.arrays
        for row, env in enumerate(self._envs):
            self._observe(row, first=True)
            try:
                check_keys(env.observation, self.observation_codec.space)
            except UnfitError as error:
                raise env.fault(error) from None
        self._check()

    def __len__(self) -> int:
        return len(self._envs)

    def step(self, actions: Arrays, rewards: np.ndarray) -> list[Ending]:
        """Step every copy, writing into `rewards`. `actions` must not change afterwards."""
        endings = []
        for row, action in enumerate(self.action_codec.decode(actions, self._latest.get(MASK))):
            env = self._envs[row]
            rewards[row], terminated, truncated = env.step(action)
            if terminated or truncated:
                endings.append(self._end_episode(row, terminated))
            else:
                self._tapes[row].record(actions, row, self.options.env_replay_limit)
                self._observe(row)
        self._check()
        return endings

    def restart(self, rows: list[int]) -> None:
        """Abandon the episodes in progress in these rows, and begin new ones."""
        for row in rows:
            self._tapes[row] = self._reset(self._envs[row], reseed=True)
            self._observe(row, first=True)
        self._check()

    def close(self) -> None:
        for env in self._envs:
            self._recipe.close(env.env)

    def _reset(self, env: CheckedEnv, *, reseed: bool = False) -> Tape:
        reseed = reseed or self.options.env_replay == "seed"
        tape = Tape.begin(env.env, int(self.rng.integers(2**31)) if reseed else None)
        env.reset(tape.seed)
        return tape

    def _end_episode(self, row: int, terminated: bool) -> Ending:
        env = self._envs[row]
        self._observe(row, last=True)
        self._check_observation(row)
        last = None if terminated else {k: v[row].copy() for k, v in self.observations.items()}
        if last is not None and self.masked:
            # With no legal choice left, the future is estimated over all of them.
            is_open = branches_are_open(last[MASK], self.action_codec)
            last[MASK] |= np.repeat(~is_open, self.action_codec.branches)
        ending = Ending(row, env.tally.episode(), last)
        self._tapes[row] = self._reset(env)
        self._observe(row, first=True)
        return ending

    def _observe(self, row: int, *, first: bool = False, last: bool = False) -> None:
        env = self._envs[row]
        mask = env.mask(last=last)
        try:
            self.observation_codec.write(env.observation, self._latest, row)
            if self.masked and mask is not None:
                self._latest[MASK][row] = mask
            elif self.masked and last:
                self._latest[MASK][row] = True
            elif self.masked != (mask is not None):
                raise UnfitError(
                    "there is an action mask at some steps and none at others. Return one from "
                    "reset() and from every step(), or ignore masks with use_masking=False."
                )
        except UnfitError as error:
            raise env.fault(error) from None
        self._frames.push(row, first=first)

    def _check(self) -> None:
        """Judge all copies at once, and look for the culprit only if there is one."""
        if not self.observation_codec.fits(self._latest):
            for row in range(len(self)):
                self._check_observation(row)
        if self.masked and not branches_are_open(self._latest[MASK], self.action_codec).all():
            for env, mask in zip(self._envs, self._latest[MASK], strict=True):
                try:
                    check_open(mask, self.action_codec)
                except UnfitError as error:
                    raise env.fault(error) from None

    def _check_observation(self, row: int) -> None:
        try:
            if not self.observation_codec.fits(self._latest):
                self.observation_codec.check(self._latest, row)
        except UnfitError as error:
            raise self._envs[row].fault(error) from None

    def has_hidden_generator(self) -> bool:
        """Whether chance may come from somewhere that replaying cannot rewind."""
        core = self._envs[0].env.unwrapped
        kinds = random.Random, np.random.RandomState, np.random.Generator
        others = (value for value in vars(core).values() if value is not core.np_random)
        return self.options.env_replay == "rng" and any(isinstance(v, kinds) for v in others)

    def state(self) -> dict[str, Any]:
        copies = [
            {"tape": tape.state(), "episodes": env.episodes, "reward": env.tally.total_reward}
            for env, tape in zip(self._envs, self._tapes, strict=True)
        ]
        return {"copies": copies, "observations": self.observations}

    def restore(self, state: dict[str, Any]) -> list[int]:
        """Replay each copy's episode so far. Return the rows where that failed and a new began."""
        failed = []
        for row, saved in enumerate(state["copies"]):
            self._envs[row].episodes = saved["episodes"] - 1
            if not (
                self.options.env_replay != "off"
                and self._replay(row, Tape.from_state(saved["tape"]))
                and self._envs[row].tally.total_reward == saved["reward"]
                and all(
                    np.array_equal(array[row], state["observations"][name][row])
                    for name, array in self.observations.items()
                )
            ):
                failed.append(row)
        self.restart(failed)
        return failed

    def _replay(self, row: int, tape: Tape) -> bool:
        env = self._envs[row]
        if tape.steps is None or len(tape.steps) > self.options.env_replay_limit:
            return False
        tape.rewind(env.env)
        env.reset(tape.seed)
        self._observe(row, first=True)
        for actions in tape.actions():
            # An episode that has gone another way may forbid what was legal the first time.
            if self.masked and not self.action_codec.allows(actions, self._latest[MASK][row, None]):
                return False
            _, terminated, truncated = env.step(self.action_codec.decode(actions)[0])
            if terminated or truncated:
                return False
            self._observe(row)
        self._tapes[row] = tape
        return True
