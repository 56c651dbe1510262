"""The current observations and masks of agents of one kind, checked as they are written."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from samedevice.envs.actions import ActionCodec
from samedevice.envs.base import PolicyGroup, View
from samedevice.envs.checked import AgentSlot
from samedevice.envs.frames import FrameStack
from samedevice.envs.masks import MASK, branches_are_open, check_open, find_masks
from samedevice.envs.observations import REAL, ObservationCodec, UnfitError, check_keys
from samedevice.envs.spaces import Arrays


class ObservationBuffer:
    def __init__(
        self,
        kind: PolicyGroup,
        slots: Sequence[AgentSlot],
        frame_stack: int,
        *,
        has_gaps: bool = False,
    ) -> None:
        """With `has_gaps`, a row is empty until it is observed, and can be vacated."""
        self._slots, self._masked = slots, kind.masked
        self._codec = ObservationCodec(kind.observation_space)
        self._actions = ActionCodec(kind.action_space)
        self._blank = self._codec.blank()
        if kind.masked:
            self._blank[MASK] = np.ones((1, self._actions.mask_width), bool)
        self._latest = {name: row.repeat(len(slots), 0) for name, row in self._blank.items()}
        self._frames = FrameStack(self._latest, frame_stack)
        self.view = View(self._frames.arrays, np.zeros(len(slots), bool) if has_gaps else None)
        self._is_stacked, self._has_checked_keys = frame_stack > 1, False
        space = kind.observation_space
        is_plain = self._codec.is_one_vector and not (kind.masked or has_gaps or self._is_stacked)
        self._shape, self._dtype = (space.shape, space.dtype) if is_plain else (None, None)
        self._rows = list(self._latest[REAL]) if is_plain else []

    def decode(self, actions: Arrays) -> list[Any]:
        return self._actions.decode(actions, self._latest.get(MASK))

    def decode_if_legal(self, actions: Arrays, rows: slice) -> list[Any] | None:
        """A replayed episode that has gone another way may forbid what was legal the first time."""
        masks = self._latest[MASK][rows] if self._masked else None
        return self._actions.decode(actions) if self._actions.allows(actions, masks) else None

    def observe(self, row: int, *, first: bool = False, last: bool = False) -> None:
        seat = self._slots[row]
        seen = seat.observation
        # The commonest case, one vector as declared and nothing else, needs no taking apart.
        if (
            type(seen) is np.ndarray
            and seen.shape == self._shape
            and seen.dtype is self._dtype
            and not (seat.ask_for_mask or (seat.info and find_masks(None, seat.info)))
        ):
            self._rows[row][...] = seen
            return
        mask = seat.mask(last=last)
        try:
            self._codec.write(seat.observation, self._latest, row)
            if not self._has_checked_keys:
                check_keys(seat.observation, self._codec.space)
                self._has_checked_keys = True
            if self._masked and mask is not None:
                self._latest[MASK][row] = mask
            elif self._masked and last:
                self._latest[MASK][row] = True
            elif self._masked != (mask is not None):
                raise UnfitError(
                    "there is an action mask at some steps and none at others. Return one from "
                    "reset() and from every step(), or ignore masks with use_masking=False."
                )
        except UnfitError as error:
            raise seat.fault(error) from None
        if self._is_stacked:
            self._frames.push(row, first=first)
        if first and self.view.present is not None:
            self.view.present[row] = True

    def observe_last(self, row: int, *, terminated: bool) -> Arrays | None:
        """Check an episode's last observation, and return it if the episode was cut short."""
        self.observe(row, last=True)
        self._check_observation(row)
        if terminated:
            return None
        last = {name: array[row].copy() for name, array in self.view.observations.items()}
        if self._masked:
            # With no legal choice left, the future is estimated over all of them.
            is_open = branches_are_open(last[MASK], self._actions)
            last[MASK] |= np.repeat(~is_open, self._actions.branches)
        return last

    def vacate(self, row: int) -> None:
        assert self.view.present is not None
        self.view.present[row] = False
        for name, blank in self._blank.items():
            self._latest[name][row] = blank[0]
        self._frames.push(row, first=True)

    def check(self) -> None:
        """Judge all rows at once, and look for the culprit only if there is one."""
        if not self._codec.fits(self._latest):
            for row in range(len(self._slots)):
                self._check_observation(row)
        if self._masked and not branches_are_open(self._latest[MASK], self._actions).all():
            for seat, mask in zip(self._slots, self._latest[MASK], strict=True):
                try:
                    check_open(mask, self._actions)
                except UnfitError as error:
                    raise seat.fault(error) from None

    def _check_observation(self, row: int) -> None:
        try:
            if not self._codec.fits(self._latest):
                self._codec.check(self._latest, row)
        except UnfitError as error:
            raise self._slots[row].fault(error) from None

    def digest(self, rows: slice) -> str:
        """Stands for what these rows show, to tell whether a replay has led to the same."""
        arrays = self.view.observations.values()
        return hashlib.sha256(b"".join(array[rows].tobytes() for array in arrays)).hexdigest()
