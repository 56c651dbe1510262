"""A user's own Gymnasium vector environment, in any of its autoreset modes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from samedevice.config import Options
from samedevice.envs.base import EnvSpec, EpisodeEnd, PolicyGroup, SubEnv
from samedevice.envs.checked import AgentSlot
from samedevice.envs.factory import EnvFactory
from samedevice.envs.spaces import Arrays
from samedevice.envs.table import ObservationBuffer


class VectorGroup:
    """In next-step mode, the step in which a copy resets is a gap: no agent is present in it."""

    def __init__(
        self, factory: EnvFactory, env: VectorEnv, first: SubEnv, options: Options
    ) -> None:
        self._factory, self._env, self._first = factory, env, first
        # The attribute comes first, because copies of one class can share their metadata.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        name = factory.name_for(env)
        self._slots = [
            AgentSlot(
                env.single_action_space, f"{name} (copy {row})", use_masking=options.use_masking
            )
            for row in range(env.num_envs)
        ]
        self._reset()
        self._ask_for_masks = _mask_method(env) if self._slots[0].use_masking else None
        self._masks: list[Any] = []
        self._refresh_masks()
        for row, seat in enumerate(self._slots if self._ask_for_masks else ()):
            seat.ask_for_mask = partial(self._masks.__getitem__, row)

        masked = self._slots[0].mask() is not None
        kind = PolicyGroup(env.single_observation_space, env.single_action_space, masked)
        self.spec = EnvSpec(name, env.num_envs, (kind,), is_vector=True)
        has_gaps = self._mode is AutoresetMode.NEXT_STEP
        self._table = ObservationBuffer(kind, self._slots, options.frame_stack, has_gaps=has_gaps)
        self.views = [self._table.view]
        self._observe_firsts(np.ones(env.num_envs, bool))

    def step(self, actions: Sequence[Arrays], rewards: Sequence[np.ndarray]) -> list[EpisodeEnd]:
        env, table, space = self._env, self._table, self._env.single_action_space
        joined = concatenate(
            space, table.decode(actions[0]), create_empty_array(space, env.num_envs)
        )
        observations, earned, terminated, truncated, info = env.step(joined)
        self._refresh_masks()
        ended, present = np.logical_or(terminated, truncated), table.view.present
        begun = ended if present is None else ~present
        endings = []
        for row, (seat, seen) in enumerate(self._by_row(observations, info)):
            seat.observation, seat.info = seen
            if present is not None and begun[row]:
                rewards[0][row] = 0
                continue
            if ended[row] and self._mode is AutoresetMode.SAME_STEP:
                seat.observation, seat.info = seen[1]["final_obs"], seen[1].get("final_info", {})
                self._masks[row : row + 1] = [None]  # the method now speaks of the next episode
            rewards[0][row] = reward = seat.checked_reward(earned[row])
            seat.tally.add(reward, seat.info)
            if not ended[row]:
                table.observe(row)
                continue
            last = table.observe_last(row, terminated=bool(terminated[row]))
            endings.append(EpisodeEnd(0, row, last, seat.tally.episode()))
            seat.observation, seat.info = seen
            seat.begin_episode()
            if present is not None:
                table.vacate(row)
        if endings and self._mode is AutoresetMode.DISABLED:
            self._show(*env.reset(options={"reset_mask": ended}))
        if endings and present is None:
            self._refresh_masks()
        self._observe_firsts(begun)
        return endings

    def _by_row(self, observations: Any, info: Any) -> list[tuple[AgentSlot, tuple[Any, Any]]]:
        rows = enumerate(iterate(self._env.observation_space, observations))
        return [(self._slots[row], (each, _info_of(info, row))) for row, each in rows]

    def _show(self, observations: Any, info: Any) -> None:
        for seat, seen in self._by_row(observations, info):
            seat.observation, seat.info = seen

    def _observe_firsts(self, begun: np.ndarray) -> None:
        for row in np.flatnonzero(begun):
            self._table.observe(int(row), first=True)
        self._table.check()

    def _refresh_masks(self) -> None:
        if self._ask_for_masks:
            self._masks[:] = self._ask_for_masks()

    def _reset(self) -> None:
        seed = self._first.seed(sum(seat.episodes for seat in self._slots))
        for seat in self._slots:
            seat.begin_episode()
        self._show(*self._env.reset(seed=seed))

    def restart(self) -> None:
        self._reset()
        self._refresh_masks()
        self._observe_firsts(np.ones(len(self._slots), bool))

    def set_options(self, options: Options) -> None:
        """Nothing that can change concerns a vector environment."""

    def state(self) -> list[dict[str, Any]]:
        return [{"episodes": seat.episodes} for seat in self._slots]

    def restore(self, state: list[dict[str, Any]]) -> list[bool]:
        """Its copies cannot be replayed one by one."""
        for seat, saved in zip(self._slots, state, strict=True):
            seat.episodes = saved["episodes"]
        self.restart()
        return [False] * len(state)

    def close(self) -> None:
        self._factory.close(self._env)


def _info_of(info: Mapping[str, Any], row: int) -> dict[str, Any]:
    """Gymnasium gives each key an array, and under "_key" which rows have a value."""
    return {
        key: _info_of(value, row) if isinstance(value, Mapping) else value[row]
        for key, value in info.items()
        if not (str(key).startswith("_") and key[1:] in info)
        and isinstance(value, Mapping | np.ndarray | list | tuple)
        and (f"_{key}" not in info or info[f"_{key}"][row])
    }


def _mask_method(env: Any) -> Any:
    """Return a function that gives each copy's `action_masks`, if there is such a method."""
    if hasattr(env, "action_masks"):
        return env.action_masks
    core = env.unwrapped
    # Asked first, because a failed call ends an AsyncVectorEnv's workers.
    if hasattr(core, "call") and all(core.call("has_wrapper_attr", "action_masks")):
        return partial(core.call, "action_masks")
    return None
