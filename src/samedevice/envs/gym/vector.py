"""A user's Gymnasium vector environment, in any autoreset mode, stepped a whole batch at a time.

Rows are visited one by one only to report an episode that has ended, where the environment returns
a Python object for each, or to find the row that failed a check.
"""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from samedevice.config import Options
from samedevice.config.curriculum import Parameters
from samedevice.envs.base import EnvCall, EnvSpec, EpisodeEnd, PolicyGroup, SubEnv
from samedevice.envs.gym import sub_envs
from samedevice.envs.gym.saving import VectorState
from samedevice.envs.making.factory import EnvFactory
from samedevice.envs.making.interface import single_spaces, without_tensors
from samedevice.envs.spaces import guards
from samedevice.envs.spaces.actions import ActionCodec
from samedevice.envs.spaces.masks import (
    MASK,
    MASK_KEYS,
    batch_mask_method,
    expose_hidden_mask,
    find_masks,
    flatten_mask,
)
from samedevice.envs.spaces.nested import (
    Arrays,
    ContractError,
    is_packed,
    leaves,
    stack_rows,
    take_row,
)
from samedevice.envs.spaces.observations import LARGEST, ObservationCodec
from samedevice.envs.spaces.packing import indexable
from samedevice.envs.state.history import warn_of_lost
from samedevice.envs.state.values import checksum
from samedevice.envs.stepping.buffer import ObservationBuffer
from samedevice.envs.stepping.generators import SeededGenerators
from samedevice.envs.stepping.outcomes import outcome_text
from samedevice.envs.stepping.parameters import set_on_vector_env
from samedevice.envs.stepping.slots import AgentSlot
from samedevice.envs.vector import pools
from samedevice.envs.vector.autoreset import Autoreset, declared_mode, report_missing_final
from samedevice.envs.vector.info import (
    FINAL_INFO,
    BatchStats,
    as_columns,
    final_observations,
    info_row,
)
from samedevice.errors import EnvError

ALL = slice(None)
PROBE_STEPS = 32
# What a batch that cannot be read whole raises. Its rows are then read, and blamed, one by one.
UNREADABLE = (ValueError, LookupError, TypeError)


class VectorEnvAdapter:
    """In next-step mode, the step in which a sub-environment resets is padding."""

    def __init__(
        self,
        factory: EnvFactory,
        env: VectorEnv,
        first: SubEnv,
        options: Options,
        *,
        training: bool = True,
        codecs: tuple[ObservationCodec, ActionCodec] | None = None,
    ) -> None:
        """Outside `training` nothing bootstraps, and a declared mode wins over `autoreset`.

        `codecs` are those of a policy that exists already, whose keys may be in another order.
        """
        self._made = env
        self.instances: Sequence[Any] = [env]
        self._factory, self._env, self._first = factory, env, first
        self._name, self._count = factory.name_for(env), env.num_envs
        self.stats, self._all = BatchStats(self._count), np.ones(self._count, bool)
        self._is_ale, self._is_envpool = pools.is_ale(env), pools.is_envpool(env)
        pools.require_whole_batches(env, self._name)
        self._ale_score = pools.AleScore(self._name)
        sub_envs.prepare(env, use_masking=options.use_masking, refuse=factory.is_for_new_run)
        if options.use_masking:
            expose_hidden_mask(env)
        unsorted = guards.guards_for(env) if options.use_masking else []
        # The state of these lies in a program or on a device, out of reach.
        is_closed = self._is_ale or self._is_envpool or hasattr(env, "tensor_env")
        unaided = options.env_replay != "off" and not is_closed
        self._saved = VectorState(env, options, first, unaided=unaided) if training else None
        self._parameters: Parameters = {}
        self._set_parameters(options.parameters if training else factory.parameters)
        self._env, result = without_tensors(env, self._name, self._reset())

        is_wrapped = isinstance(env, VectorWrapper)
        self.tensor_env = tensor_env = getattr(self._env, "tensor_env", None)
        self._guard = guards.needed(unsorted, any_is=not tensor_env)
        declared = tensor_env.declared if tensor_env else declared_mode(env, self._name)
        given = options.autoreset if training or not declared else None
        if tensor_env:
            declared, given = tensor_env.use_mode(given), given if tensor_env.is_next_step else None
        self._autoreset, self._needs_finals = Autoreset(self._name, declared, given), training
        observation_space, action_space = single_spaces(self._env, self._name)
        has_packed = any(is_packed(leaf) for _, leaf in leaves(observation_space, "observation"))
        self._packed_space = observation_space if has_packed else None
        observed, self._actions = codecs or (None, ActionCodec(action_space))
        self._use_masking = options.use_masking and bool(self._actions.branches)
        self._mask_method = batch_mask_method(self._env) if self._use_masking else None
        self._receive_reset(result)
        self._autoreset.see_start(self._observations, self._count, is_wrapped=is_wrapped)

        self._masked = self._slot(0).mask() is not None
        if tensor_env and self._masked:
            guards.require_unchanged_actions(tensor_env.env)
        group = PolicyGroup(observation_space, action_space, self._masked)
        can_replay = unaided and not (tensor_env and tensor_env.device.type != "cpu")
        spec = EnvSpec(self._name, self._count, (group,), is_vector=True, can_replay=can_replay)
        self.spec = replace(spec, is_singleton=getattr(env, "is_singleton", False))
        padded = self._autoreset.mode is AutoresetMode.NEXT_STEP
        self._buffer = ObservationBuffer(
            group, self._count, self._slot, options, padded=padded, codec=observed
        )
        self.views = [self._buffer.view]
        self.outcomes: list[list[str]] = [[]] if getattr(options, "her", False) else []
        self._observe(first=self._all, final=~self._all)
        self._buffer.check()

    def step(self, actions: Sequence[Arrays], rewards: Sequence[np.ndarray]) -> list[EpisodeEnd]:
        buffer, view = self._buffer, self._buffer.view
        decoded = self._actions.decode_batch(actions[0], view.observations.get(MASK))
        if self._guard:
            self._guard.arm()
        reward, terminated, truncated = self._receive_step(self._env.step(decoded))
        acted = self._all if view.present is None else view.present.copy()
        done = terminated | truncated
        rows = np.flatnonzero(ended := done & acted)
        truncated_rows = rows[~terminated[rows]]
        self.stats.lengths += acted
        rewards[0][:] = checked = self._checked_rewards(reward, acted)
        if not acted.all():
            self._autoreset.see_resets(np.flatnonzero(~acted), reward, done, self._observations)
        if self._autoreset.is_in_doubt:
            self._autoreset.see_first_steps(checked[acted & (self.stats.lengths == 1)])
        if len(rows):
            self._autoreset.see_ends(rows, self._observations, self._info)
        mode = self._autoreset.mode

        if mode is not AutoresetMode.SAME_STEP:
            self._observe(first=~acted, final=ended)
        elif len(rows):
            self._observe_finals(rows, truncated_rows)
        if len(rows):  # before the final observations are overwritten; their masks may be empty
            buffer.check(masks=False)
        if self.outcomes:
            self.outcomes[0] = self._outcomes(ended, rows[terminated[rows]])
        is_over = self._score(checked, acted, ended, truncated)
        ends = self._end_episodes(rows, truncated_rows, rows[is_over[rows]]) if len(rows) else []

        if mode is AutoresetMode.SAME_STEP:
            self._observe(first=ended, final=~acted)
        elif mode is AutoresetMode.NEXT_STEP:
            buffer.pad(rows)
        elif len(rows):
            self._reset_rows(rows, ended)
        if self._lost_life is not None and len(lost := np.flatnonzero(self._lost_life & acted)):
            buffer.begin_stacks(lost)
            ends += [EpisodeEnd(0, row, None, None) for row in lost.tolist()]
        buffer.check()
        return ends

    def _outcomes(self, ended: np.ndarray, terminal: np.ndarray) -> list[str]:
        infos = [self._info] * self._count
        if self._autoreset.mode is AutoresetMode.SAME_STEP:
            infos = [(has_ended and self._final_info) or self._info for has_ended in ended]
            terminal, finals = final_observations(self._info, terminal)
        else:
            finals = take_row(self._observations, terminal)
        final_of = {row: take_row(finals, at) for at, row in enumerate(terminal.tolist())}.get
        return [
            outcome_text(info_row(info, row, self._count, shared=True), final_of(row))
            for row, info in enumerate(infos)
        ]

    def _end_episodes(
        self, rows: np.ndarray, truncated: np.ndarray, over: np.ndarray
    ) -> list[EpisodeEnd]:
        """`truncated` and `over`, for the logs, are each some of the `rows` that have ended."""
        with _garbage_collector_paused():
            finals = self._buffer.final_observations(truncated)
            final_of = dict(zip(truncated.tolist(), finals, strict=True)).get
            episode_of = dict(zip(over.tolist(), self.stats.so_far(over), strict=True)).get
            self.stats.begin_episodes(over)
            return [EpisodeEnd(0, row, final_of(row), episode_of(row)) for row in rows.tolist()]

    def _receive_reset(self, result: Any) -> None:
        try:
            observations, info = result if isinstance(result, tuple | list) else ()
            info = as_columns(info, self._count)
        except (TypeError, ValueError):
            raise EnvError(
                f"the reset() of {self._name} must return (observations, info), with a dict as "
                f"info, but returned {result!r:.200}."
            ) from None
        self._receive(observations, info)

    def _receive_step(self, result: Any) -> tuple[Any, np.ndarray, np.ndarray]:
        """Return the rewards as they came, and `terminated` and `truncated` as booleans, [N]."""
        count = self._count
        try:
            observations, rewards, *flags, info = result
            terminated, truncated = (np.asarray(each, bool).reshape(count) for each in flags)
            info = as_columns(info, count)
            final_info = info.get(FINAL_INFO)
            self._final_info = None if final_info is None else as_columns(final_info, count)
            if len(rewards) != count:
                raise ValueError
        except (TypeError, ValueError):
            raise EnvError(
                f"the step() of {self._name} must return (observations, rewards, terminated, "
                f"truncated, info), with {count} rows in each and a dict as info, but returned "
                f"{result!r:.200}."
            ) from None
        self._receive(observations, info)
        return rewards, terminated, truncated

    def _receive(self, observations: Any, info: Mapping[Any, Any]) -> None:
        if self._packed_space is not None:
            observations = indexable(observations, self._packed_space)
        self._observations, self._lost_life = observations, None
        if self._is_ale:
            self._lost_life = info.get(pools.LOST_LIFE)
        self._info = pools.without_row_numbers(info) if self._is_ale or self._is_envpool else info
        self._method_masks = self._mask_method() if self._mask_method else None

    def _checked_rewards(self, rewards: Any, acted: np.ndarray) -> np.ndarray:
        with suppress(TypeError, ValueError, RuntimeError):  # the last, if they require a gradient
            batch = np.where(acted, np.asarray(rewards, np.float64).reshape(self._count), 0)
            if np.abs(batch).max() <= LARGEST:
                return batch
        batch = np.zeros(self._count)
        for row in np.flatnonzero(acted).tolist():
            batch[row] = self._slot(row).checked_reward(rewards[row])
        return batch

    def _score(
        self, rewards: np.ndarray, acted: np.ndarray, ended: np.ndarray, truncated: np.ndarray
    ) -> np.ndarray:
        """Add the step to the statistics. Return where an episode is over for the logs, [N]."""
        own = acted
        if self._autoreset.mode is AutoresetMode.SAME_STEP:
            # Then the ended rows of `info` already describe the next episode.
            if self._final_info is not None or self._is_ale:
                own = ~ended
            self.stats.add_info(self._final_info or {}, ended, ended)
        info = self._info
        if self._is_ale:
            rewards, info = (
                self._ale_score.of(rewards, info, ended) * acted,
                pools.without_own(info),
            )
        self.stats.add_info(info, own, acted)
        if self._is_envpool and (game := pools.whole_game(self._info)):
            rewards, ended = game[0] * acted, ended & (game[1] | truncated)
        self.stats.returns += rewards
        return ended

    def _observe(self, *, first: np.ndarray, final: np.ndarray) -> None:
        """Write all rows. `first` and `final`, [N], say where an episode begins or ends."""
        try:
            masks = self._masks(self._observations, self._info, self._method_masks, ALL, final)
            self._buffer.observe_batch(self._observations, masks, first)
        except UNREADABLE:
            for row in range(self._count):
                self._buffer.observe(row, self._slot(row), first=first[row], final=final[row])

    def _observe_finals(self, ended_rows: np.ndarray, truncated_rows: np.ndarray) -> None:
        """Same-step mode. A row without a final observation keeps its previous one in its place."""
        rows, finals = final_observations(self._info, ended_rows)
        misses_some = len(rows) < len(ended_rows) and not np.isin(truncated_rows, rows).all()
        if misses_some and self._needs_finals:
            self._needs_finals = False
            report_missing_final(self._name, is_simulator=bool(self.tensor_env))
        if not len(rows):
            return
        info = self._final_info or {}  # but not the method, which describes the next episode
        try:
            batch = stack_rows(finals) if isinstance(finals, list) else finals
            masks = self._masks(batch, info, None, rows, self._all[rows])
            self._buffer.observe_rows(rows, batch, masks, first=False)
        except UNREADABLE:
            for index, row in enumerate(rows.tolist()):
                slot = self._slot(row)
                slot.observation, slot.mask_method = take_row(finals, index), None
                slot.info = info_row(info, row, self._count)
                self._buffer.observe(row, slot, final=True)

    def _reset_rows(self, rows: np.ndarray, ended: np.ndarray) -> None:
        self._receive_reset(self._env.reset(options={"reset_mask": ended}))
        try:
            batch = take_row(self._observations, rows)
            masks = self._masks(batch, self._info, self._method_masks, rows, ~self._all[rows])
            self._buffer.observe_rows(rows, batch, masks, first=True)
        except UNREADABLE:
            for row in rows.tolist():
                self._buffer.observe(row, self._slot(row), first=True)

    def _masks(
        self,
        observations: Any,
        info: Mapping[Any, Any],
        from_method: Any,
        rows: np.ndarray | slice,
        final: np.ndarray,
    ) -> np.ndarray | None:
        """Combine the masks of K `rows` into [K, mask_width]. `observations`, `final` have K."""
        if not self._use_masking:
            return None
        by_row = [(info[key], info.get(f"_{key}", self._all)) for key in info.keys() & MASK_KEYS]
        by_row.append((from_method, self._all))
        sources = [(mask, self._all[rows]) for mask in find_masks(observations)]
        sources += [
            (_mask_rows(mask, rows), np.asarray(has, bool)[rows])
            for mask, has in by_row
            if mask is not None
        ]
        if not sources and not self._masked:
            return None
        legal, found = np.ones((len(final), self._actions.mask_width), bool), final.copy()
        for mask, has in sources:
            legal &= flatten_mask(mask, self._actions, final.shape) | ~has[:, None]
            found |= has
        if not (self._masked and found.all()):
            raise ContractError("a mask has appeared or is missing.")
        return legal

    def _slot(self, row: int) -> AgentSlot:
        """One row of the latest batch."""
        slot = AgentSlot(self._actions, f"{self._name} (copy {row})", use_masking=self._use_masking)
        slot.episodes, slot.stats.length = self.stats.episodes[row], self.stats.lengths[row]
        try:
            slot.observation = take_row(self._observations, row)
        except (LookupError, TypeError):
            raise slot.error(f"the observations must have {self._count} rows.") from None
        slot.info = info_row(self._info, row, self._count)
        if self._method_masks is not None:
            masks = self._method_masks  # a tuple is one mask for each row, as from `call`
            slot.mask_method = lambda: masks[row] if type(masks) is tuple else take_row(masks, row)
        return slot

    def _reset(self) -> Any:
        seed = self._first.seed(int(self.stats.episodes.sum()))
        self.stats.begin_episodes(ALL)
        return self._env.reset(seed=pools.usable_seed(self._made, seed))

    def restart(self) -> None:
        self._interrupt()
        self._receive_reset(self._reset())
        self._observe(first=self._all, final=~self._all)
        self._buffer.check()

    def set_options(self, options: Options) -> None:
        self._set_parameters(options.parameters)

    def _set_parameters(self, parameters: Parameters) -> None:
        if parameters != self._parameters:
            self._interrupt()
            set_on_vector_env(self._made, self._name, parameters)
            self._parameters = parameters

    @property
    def _parts(self) -> list[Any]:
        return [self._buffer, self.stats, self._autoreset]

    def state(self) -> list[dict[str, Any]]:
        assert self._saved is not None
        rows = self._saved.state()
        if self.spec.can_replay:
            rows[0]["batch"] = [part.state() for part in self._parts]
        counts = self.stats.episodes.tolist()
        return [row | {"episodes": count} for row, count in zip(rows, counts, strict=True)]

    def restore(self, state: list[dict[str, Any]]) -> list[bool]:
        """Only all can be reset together. So either all episodes go on, or none does."""
        assert self._saved is not None
        batch, is_rebuilt = state[0].get("batch", []) if self.spec.can_replay else [], False

        def take_up(*, whole: bool) -> None:
            self.stats.episodes[:] = [saved["episodes"] for saved in state]
            for part, own in zip(self._parts, batch, strict=True) if whole else ():
                part.restore(own)

        def play() -> list[int]:
            take_up(whole=True)
            return self._probe()

        if "whole" in state[0]:  # which earlier releases did not store
            is_rebuilt, lost = self._saved.restore(
                state, play if batch else None, is_altered=self._factory.is_altered
            )
            warn_of_lost(self._name, lost)
            parameters, self._parameters = self._parameters, {}
            self._set_parameters(parameters)  # which the resume may have changed
        take_up(whole=is_rebuilt)
        if not is_rebuilt:
            self.restart()
        return [is_rebuilt] * len(state)

    def _probe(self) -> list[int]:
        """Take random steps and reset, the same way each time. Return checksums of the results."""
        rng, rewards, seen = np.random.default_rng(0), np.empty(self._count), self.views[0]
        results = []
        with SeededGenerators()(0):
            for _ in range(PROBE_STEPS):
                actions = self._actions.sample(self._count, seen.observations.get(MASK), rng)
                ended = [end.row for end in self.step([actions], [rewards])]
                results.append(checksum([seen.observations, rewards, np.array(ended)]))
            return [*results, checksum(self._env.reset()[0])]

    def _interrupt(self) -> None:
        if self._saved:
            self._saved.interrupt()

    def call(self, function: EnvCall) -> list[Any]:
        self._interrupt()
        return function(self.instances)

    def close(self) -> None:
        if self._saved:
            self._saved.close()
        self._factory.close(self._made)


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """Thousands of new objects would start it again and again, so that each cost more the more
    there are. These hold no cycles.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _mask_rows(masks: Any, rows: np.ndarray | slice) -> Any:
    """Take rows of a batched mask, or of a sequence of N. Raises ValueError if they are ragged."""
    if isinstance(masks, Mapping) or getattr(masks, "dtype", object) != np.dtype(object):
        return take_row(masks, rows)
    return np.array(list(np.fromiter(masks, object)[rows]))
