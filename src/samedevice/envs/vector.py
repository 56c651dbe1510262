"""A user's Gymnasium vector environment, in any autoreset mode, stepped a whole batch at a time.

Rows are visited one by one only where an episode has ended, where the environment returns a Python
object for each, or to find the row that failed a check.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from samedevice.config import Options
from samedevice.envs.actions import ActionCodec
from samedevice.envs.base import (
    LARGEST_INFO,
    ContractError,
    EnvSpec,
    Episode,
    EpisodeEnd,
    PolicyGroup,
    SubEnv,
    info_numbers,
)
from samedevice.envs.factory import EnvFactory
from samedevice.envs.masks import MASK, MASK_KEYS, find_masks, flatten_mask
from samedevice.envs.observations import LARGEST, ObservationBuffer
from samedevice.envs.spaces import Arrays, take_row
from samedevice.envs.sync import AgentSlot

NUMBERS = (int, float, np.integer, np.floating, np.bool_)


class BatchStats:
    """The episode number, return, length and info statistics of each sub-environment, all [N]."""

    def __init__(self, count: int) -> None:
        self.episodes, self.lengths = np.zeros((2, count), np.int64)
        self.returns = np.zeros(count)
        self._info: Arrays = {}  # [N, 3]: last value, sum and count

    def add_info(self, info: Mapping[Any, Any], where: np.ndarray, strip: str = "") -> None:
        for name, rows, values in _info_columns(info, where):
            if (name := name.removeprefix(strip)) not in self._info:
                self._info[name] = np.zeros((len(where), 3))
            last, total, count = self._info[name].T
            last[rows], total[rows], count[rows] = values, total[rows] + values, count[rows] + 1

    def end_episodes(self, rows: np.ndarray) -> list[Episode]:
        """Return the episodes of these rows, and start counting their next ones."""
        totals = zip(self.returns[rows].tolist(), self.lengths[rows].tolist(), strict=True)
        episodes = [Episode(total, length, {}, {}) for total, length in totals]
        for name, stats in self._info.items():
            for episode, (last, total, count) in zip(episodes, stats[rows].tolist(), strict=True):
                if count:
                    episode.info[name], episode.info_mean[name] = last, total / count
        for array in (self.returns, self.lengths, *self._info.values()):
            array[rows] = 0
        self.episodes[rows] += 1
        return episodes


class VectorEnvAdapter:
    """In next-step mode, the step in which a sub-environment resets is padding."""

    def __init__(
        self, factory: EnvFactory, env: VectorEnv, first: SubEnv, options: Options
    ) -> None:
        self._factory, self._env, self._first = factory, env, first
        self._name, self._count = factory.name_for(env), env.num_envs
        # The attribute comes first, because instances of one class can share their metadata.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._actions, self._stats = ActionCodec(env.single_action_space), BatchStats(self._count)
        self._use_masking = options.use_masking and bool(self._actions.branches)
        self._all = np.ones(self._count, bool)
        result = self._reset()
        self._mask_method = _mask_method(env) if self._use_masking else None
        self._receive(*result)

        self._masked = self._slot(0).mask() is not None
        group = PolicyGroup(env.single_observation_space, env.single_action_space, self._masked)
        self.spec = EnvSpec(self._name, self._count, (group,), is_vector=True)
        padded = self._mode is AutoresetMode.NEXT_STEP
        self._buffer = ObservationBuffer(
            group, self._count, self._slot, options.frame_stack, padded=padded
        )
        self.views = [self._buffer.view]
        self._observe(first=self._all, final=~self._all)
        self._buffer.check()

    def step(self, actions: Sequence[Arrays], rewards: Sequence[np.ndarray]) -> list[EpisodeEnd]:
        buffer, stats, view = self._buffer, self._stats, self._buffer.view
        decoded = self._actions.decode_batch(actions[0], view.observations.get(MASK))
        observations, reward, terminated, truncated, info = self._env.step(decoded)
        self._receive(observations, info)
        acted = self._all if view.present is None else view.present.copy()
        ended = np.logical_or(terminated, truncated).ravel() & acted
        rows = np.flatnonzero(ended)
        truncated_rows = rows[np.logical_not(np.ravel(terminated)[rows])]
        stats.lengths += acted
        rewards[0][:] = reward = self._checked_rewards(reward, acted)
        stats.returns += reward

        if self._mode is AutoresetMode.SAME_STEP:
            stats.add_info(info, ~ended)
            stats.add_info({"final_info": info.get("final_info")}, ended, strip="final_info/")
            for row in rows.tolist():
                buffer.observe(row, self._slot(row, final=True), final=True)
        else:
            stats.add_info(info, acted)
            self._observe(first=~acted, final=ended)
        if len(rows):  # before the final observations are overwritten; their masks may be empty
            buffer.check(masks=False)
        finals = {row: buffer.final_observation(row) for row in truncated_rows.tolist()}
        episodes = zip(rows.tolist(), stats.end_episodes(rows), strict=True)

        if self._mode is AutoresetMode.SAME_STEP:
            self._observe(first=ended, final=~acted)
        elif self._mode is AutoresetMode.NEXT_STEP:
            buffer.pad(rows)
        elif len(rows):
            self._receive(*self._env.reset(options={"reset_mask": ended}))
            for row in rows.tolist():
                buffer.observe(row, self._slot(row), first=True)
        buffer.check()
        return [EpisodeEnd(0, row, finals.get(row), episode) for row, episode in episodes]

    def _receive(self, observations: Any, info: Mapping[Any, Any]) -> None:
        self._observations, self._info = observations, info
        self._method_masks = self._mask_method() if self._mask_method else None

    def _checked_rewards(self, rewards: Any, acted: np.ndarray) -> np.ndarray:
        with suppress(TypeError, ValueError):
            batch = np.where(acted, np.asarray(rewards, np.float64).reshape(self._count), 0)
            if np.abs(batch).max() <= LARGEST:
                return batch
        batch = np.zeros(self._count)
        for row in np.flatnonzero(acted).tolist():
            batch[row] = self._slot(row).checked_reward(rewards[row])
        return batch

    def _observe(self, *, first: np.ndarray, final: np.ndarray) -> None:
        """Write all rows. `first` and `final`, [N], say where an episode begins or ends."""
        try:
            self._buffer.observe_batch(self._observations, self._masks(final), first)
        except (ContractError, ValueError):
            for row in range(self._count):
                self._buffer.observe(row, self._slot(row), first=first[row], final=final[row])

    def _masks(self, final: np.ndarray) -> np.ndarray | None:
        """Combine the masks of observation, info and method into [N, mask_width]."""
        if not self._use_masking:
            return None
        by_row = [(self._info.get(key), self._info.get(f"_{key}", True)) for key in MASK_KEYS]
        by_row.append((self._method_masks, True))
        sources = [(mask, True) for mask in find_masks(self._observations)]
        sources += [(_stacked(mask), has) for mask, has in by_row if mask is not None]
        if not sources and not self._masked:
            return None
        legal, found = np.ones((self._count, self._actions.mask_width), bool), final.copy()
        for mask, has in sources:
            legal &= flatten_mask(mask, self._actions, (self._count,)) | ~np.reshape(has, (-1, 1))
            found |= has
        if not (self._masked and found.all()):
            raise ContractError("a mask has appeared or is missing.")
        return legal

    def _slot(self, row: int, *, final: bool = False) -> AgentSlot:
        """One row of the latest batch, or with `final` the end of the episode before it."""
        slot = AgentSlot(self._actions, f"{self._name} (copy {row})", use_masking=self._use_masking)
        slot.episodes, slot.stats.length = self._stats.episodes[row], self._stats.lengths[row]
        slot.observation, slot.info = take_row(self._observations, row), _info_row(self._info, row)
        if final:  # the method already describes the next episode
            slot.observation, slot.info = slot.info["final_obs"], slot.info.get("final_info", {})
        elif self._method_masks is not None:
            slot.mask_method = lambda: self._method_masks[row]
        return slot

    def _reset(self) -> tuple[Any, dict[str, Any]]:
        seed = self._first.seed(int(self._stats.episodes.sum()))
        self._stats.end_episodes(np.arange(self._count))
        return self._env.reset(seed=seed)

    def restart(self) -> None:
        self._receive(*self._reset())
        self._observe(first=self._all, final=~self._all)
        self._buffer.check()

    def set_options(self, options: Options) -> None:
        """No option that can change concerns a vector environment."""

    def state(self) -> list[dict[str, Any]]:
        return [{"episodes": count} for count in self._stats.episodes.tolist()]

    def restore(self, state: list[dict[str, Any]]) -> list[bool]:
        """Its sub-environments cannot be replayed one by one, so all begin new episodes."""
        self._stats.episodes[:] = [saved["episodes"] for saved in state]
        self.restart()
        return [False] * len(state)

    def close(self) -> None:
        self._factory.close(self._env)


def _info_entries(info: Mapping[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each key, its column, and which rows have a value: Gymnasium puts that in "_key"."""
    for key, column in info.items():
        is_flags = str(key).startswith("_") and key[1:] in info
        if isinstance(column, Mapping | np.ndarray | list | tuple) and not is_flags:
            yield key, column, info.get(f"_{key}")


def _info_row(info: Mapping[Any, Any], row: int) -> dict[Any, Any]:
    return {
        key: _info_row(column, row) if isinstance(column, Mapping) else column[row]
        for key, column, has in _info_entries(info)
        if has is None or has[row]
    }


def _info_columns(
    info: Mapping[Any, Any], where: np.ndarray, prefix: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """`info_numbers` for the rows that `where`, [N], selects. Yields (name, rows, values)."""
    for key, column, has in _info_entries(info):
        selected = where if has is None else np.logical_and(where, has)
        if isinstance(column, Mapping):
            yield from _info_columns(column, selected, f"{prefix}{key}/")
            continue
        column = column if isinstance(column, np.ndarray) else np.fromiter(column, object)
        if column.shape[1:] not in ((), (1,)) or column.size != len(where):
            continue
        rows = np.flatnonzero(selected)
        values = column.ravel()[rows]
        types = set(map(type, values)) if values.dtype == object else {values.dtype.type}
        if all(issubclass(each, NUMBERS) for each in types):
            values = values.astype(np.float64)
            finite = np.abs(values) < LARGEST_INFO
            yield f"{prefix}{key}", rows[finite], values[finite]
        elif values.dtype == object and not types <= {str, type(None)}:
            for row, value in zip(rows, values, strict=True):
                yield from ((name, row, n) for name, n in info_numbers({key: value}, prefix))


def _stacked(masks: Any) -> Any:
    """Join a sequence of N masks into one array. Raises ValueError if they are ragged."""
    is_batch = isinstance(masks, Mapping) or getattr(masks, "dtype", object) != np.dtype(object)
    return masks if is_batch else np.array(list(masks))


def _mask_method(env: Any) -> Any:
    """Return a function that gives every sub-environment's `action_masks`, if they have one."""
    if hasattr(env, "action_masks"):
        return env.action_masks
    core = env.unwrapped
    # Asked first, because a failed call ends an AsyncVectorEnv's workers.
    if hasattr(core, "call") and all(core.call("has_wrapper_attr", "action_masks")):
        return partial(core.call, "action_masks")
    return None
