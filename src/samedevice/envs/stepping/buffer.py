"""The current observations of a policy group's agents, which a collector sees as a `View`."""

import hashlib
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from samedevice.config.common import StackPadding
from samedevice.envs.base import PolicyGroup, View
from samedevice.envs.spaces.frames import FrameStack
from samedevice.envs.spaces.masks import MASK, branches_are_open, check_open, find_masks
from samedevice.envs.spaces.nested import (
    Arrays,
    ContractError,
)
from samedevice.envs.spaces.observations import REAL, ObservationCodec, check_keys
from samedevice.envs.stepping.slots import AgentSlot


class Layout(Protocol):
    """A run's options, or a policy's spec."""

    frame_stack: int
    stack_padding: StackPadding
    max_items: int


class ObservationBuffer:
    """The current observations and masks of a policy group, [N, ...], checked as they arrive."""

    def __init__(
        self,
        group: PolicyGroup,
        rows: int,
        slot_at: Callable[[int], AgentSlot],
        layout: Layout,
        *,
        padded: bool = False,
        codec: ObservationCodec | None = None,
    ) -> None:
        """If `padded`, a row is padding until its first observation, and again after `pad`.

        `codec` is by default the group's own. A policy's may have more keys, or skip some.
        """
        self._count, self._slot_at, self._masked = rows, slot_at, group.masked
        space, self._actions = group.observation_space, slot_at(0).actions
        self._space, self._codec = (
            space,
            codec or ObservationCodec(space, max_items=layout.max_items),
        )
        self._padding = self._codec.blank()
        if group.masked:
            self._padding[MASK] = np.ones((1, self._actions.mask_width), bool)
        self._latest = {name: row.repeat(rows, 0) for name, row in self._padding.items()}
        self._frames = FrameStack(self._latest, layout.frame_stack, layout.stack_padding)
        self.view = View(self._frames.arrays, np.zeros(rows, bool) if padded else None)
        self._is_stacked, self._has_checked_keys = layout.frame_stack > 1, False
        is_flat = self._codec.is_one_vector and not (group.masked or padded or self._is_stacked)
        self._shape, self._dtype = (space.shape, space.dtype) if is_flat else (None, None)
        self._rows = list(self._latest[REAL]) if is_flat else []

    def decode(self, actions: Arrays) -> list[Any]:
        return self._actions.decode(actions, self._masks(slice(None)))

    def _masks(self, rows: slice) -> np.ndarray | None:
        """An agent that waits its turn keeps its old mask, and its row's action means nothing."""
        if not self._masked or self.view.present is None:
            return self._latest[MASK][rows] if self._masked else None
        return self._latest[MASK][rows] | ~self.view.present[rows, None]

    def decode_if_legal(self, actions: Arrays, rows: slice) -> list[Any] | None:
        """A replay that has diverged may mask an action that was legal the first time."""
        is_legal = self._actions.allows(actions, self._masks(rows))
        return self._actions.decode(actions) if is_legal else None

    def observe(
        self, row: int, slot: AgentSlot, *, first: bool = False, final: bool = False
    ) -> None:
        """Write the slot's observation, which may be the `first` or `final` of its episode."""
        observation = slot.observation
        # The commonest case, one vector as declared and no mask, is a plain copy.
        if (
            type(observation) is np.ndarray
            and observation.shape == self._shape
            and observation.dtype is self._dtype
            and not (slot.mask_method or (slot.info and find_masks(None, slot.info)))
        ):
            self._rows[row][...] = observation
            return
        mask = slot.mask(final=final)
        try:
            self._write(observation, row)
            if self._masked and (mask is not None or final):
                self._latest[MASK][row] = True if mask is None else mask
            elif self._masked or mask is not None:
                raise ContractError(
                    "there is an action mask at some steps and none at others. Return one from "
                    "reset() and from every step(), or ignore masks with use_masking=False."
                )
        except ContractError as error:
            raise slot.error(error) from None
        if self._is_stacked:
            self._frames.push(row, first=first)
        if first and self.view.present is not None:
            self.view.present[row] = True

    def observe_batch(self, observations: Any, masks: np.ndarray | None, first: np.ndarray) -> None:
        """Write all rows at once. A ContractError from here names no row."""
        self._write(observations, slice(None))
        if masks is not None:
            self._latest[MASK][:] = masks
        self._frames.push(slice(None), first=False)
        self._frames.push(first, first=True)
        if self.view.present is not None:
            self.view.present[first] = True

    def observe_rows(
        self, rows: np.ndarray, observations: Any, masks: np.ndarray | None, *, first: bool
    ) -> None:
        """Write K rows from a batch of K. A ContractError from here names no row."""
        arrays = {name: np.zeros_like(array[rows]) for name, array in self._latest.items()}
        arrays.pop(MASK, None)
        self._codec.write(observations, arrays, slice(None))
        for name, array in (arrays if masks is None else arrays | {MASK: masks}).items():
            self._latest[name][rows] = array
        self._frames.push(rows, first=first)

    def begin_stacks(self, rows: np.ndarray) -> None:
        """Take the latest observations of these rows for an episode's first."""
        self._frames.push(rows, first=True)

    def _write(self, observation: Any, row: int | slice) -> None:
        self._codec.write(observation, self._latest, row)
        if not self._has_checked_keys:
            check_keys(observation, self._space)
            self._has_checked_keys = True

    def observe_final(self, row: int, slot: AgentSlot, *, terminated: bool) -> Arrays | None:
        """Check an episode's final observation, and return it if the episode was truncated."""
        self.observe(row, slot, final=True)
        if not self._codec.fits(self._latest):
            self._check_row(row)
        return None if terminated else self.final_observations(np.array([row]))[0]

    def final_observations(self, rows: np.ndarray) -> list[Arrays]:
        """Copies of these rows."""
        finals = {name: array[rows] for name, array in self.view.observations.items()}
        if self._masked:  # where no choice is legal, bootstrap over all of them
            is_open = branches_are_open(finals[MASK], self._actions)
            finals[MASK] |= np.repeat(~is_open, self._actions.branches, axis=1)
        return [dict(zip(finals, row, strict=True)) for row in zip(*finals.values(), strict=True)]

    def pad(self, rows: int | slice | np.ndarray) -> None:
        assert self.view.present is not None
        self.view.present[rows] = False
        for name, padding in self._padding.items():
            self._latest[name][rows] = padding[0]
        self._frames.push(rows, first=True)

    def check(self, *, masks: bool = True) -> None:
        """Check all rows at once, and search them one by one only if that fails."""
        if not self._codec.fits(self._latest):
            for row in range(self._count):
                self._check_row(row)
        if self._masked and masks:
            is_open = branches_are_open(self._latest[MASK], self._actions)
            if not is_open.all():
                row = int(is_open.all(axis=1).argmin())
                try:
                    check_open(self._latest[MASK][row], self._actions)
                except ContractError as error:
                    raise self._slot_at(row).error(error) from None

    def _check_row(self, row: int) -> None:
        try:
            self._codec.check(self._latest, row)
        except ContractError as error:
            raise self._slot_at(row).error(error) from None

    def state(self) -> dict[str, Any]:
        observations, present = self.view
        frames = {name: array.copy() for name, array in observations.items()}
        return {"observations": frames, "present": None if present is None else present.copy()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, array in self.view.observations.items():
            array[:] = state["observations"][name]
            if array is not self._latest[name]:
                self._latest[name][:] = array[:, -1]
        if self.view.present is not None:
            self.view.present[:] = True if state["present"] is None else state["present"]

    def digest(self, rows: slice) -> str:
        arrays = (array[rows] for array in self.view.observations.values())
        rounded = (a.astype(np.float32) if a.dtype == np.float64 else a for a in arrays)
        return hashlib.sha256(b"".join(array.tobytes() for array in rounded)).hexdigest()
