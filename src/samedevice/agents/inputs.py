"""From an environment's observations and masks to a policy's inputs, for one episode or for N."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from samedevice.envs.spaces.frames import FrameStack
from samedevice.envs.spaces.masks import (
    MASK,
    branches_are_open,
    check_open,
    combine_masks,
    find_masks,
    flatten_mask,
)
from samedevice.envs.spaces.nested import Arrays, is_packed
from samedevice.envs.spaces.observations import ObservationCodec
from samedevice.envs.spaces.packing import TooLong, indexable, stacked
from samedevice.errors import EnvError
from samedevice.nn.memory import STATE
from samedevice.nn.spec import PolicySpec


class Histories:
    """The stacked frames and the memory of N episodes, side by side."""

    def __init__(
        self, codec: ObservationCodec, rows: int, spec: PolicySpec, memory: tuple[int, ...] | None
    ) -> None:
        self.latest = {name: row.repeat(rows, 0) for name, row in codec.blank().items()}
        self.starts = np.ones(rows, bool)
        self.memory = {STATE: np.zeros((rows, *memory), np.float32)} if memory else {}
        self._frames = FrameStack(self.latest, spec.frame_stack, spec.stack_padding)
        self._spec, self.has_grown = spec, False
        self.has_past = spec.frame_stack > 1 or bool(memory)

    def advance(self, codec: ObservationCodec, observation: Any, row: int | slice) -> Arrays:
        """Take in row 0's observation, or a batch for all rows, and return the policy's inputs."""
        try:
            codec.write(observation, self.latest, row)
        except TooLong as error:  # no weight depends on the number of items
            self._make_room(error.array, 2 * error.count)
            return self.advance(codec, observation, row)
        if not codec.fits(self.latest):
            for each in range(len(self.starts)):
                codec.check(self.latest, each)
        if self.has_past:
            self._frames.push(slice(None), first=False)
            if self.starts.any():
                self._frames.push(self.starts, first=True)
                self.memory = {
                    k: a * ~self.starts[:, None, None, None] for k, a in self.memory.items()
                }
                self.starts[:] = False
        return codec.for_policy(self._frames.arrays) | self.memory

    def _make_room(self, name: str, items: int) -> None:
        stacks = self._frames.arrays
        self.latest[name] = np.zeros_like(
            old := self.latest[name], shape=(len(old), items, old.shape[2])
        )
        self._frames = FrameStack(self.latest, self._spec.frame_stack, self._spec.stack_padding)
        for key, stack in stacks.items():
            self._frames.arrays[key][(*map(slice, stack.shape),)] = stack
        self.has_grown = True

    def remember(self, results: Arrays) -> None:
        self.memory = {name: results[name] for name in self.memory}


def legal_actions(spec: PolicySpec, obs: Any, info: Any, mask: Any) -> Arrays:
    """Return the mask [1, mask_width], if there is any."""
    if info is not None and not isinstance(info, Mapping):
        raise EnvError("the second argument of act is the info dict. Pass a mask as mask=.")
    if not (masks := _masks(spec, obs, info, mask, "act(obs, mask=env.action_masks())")):
        return {}
    legal = combine_masks(masks, spec.actions)
    check_open(legal, spec.actions)
    return {MASK: legal[None].copy()}


def legal_batch(spec: PolicySpec, observations: Any, info: Any, given: Any, rows: int) -> Arrays:
    """Return the masks [rows, mask_width], if there are any."""
    actions, legal = spec.actions, np.ones((rows, spec.actions.mask_width), bool)
    if not (found := _masks(spec, observations, info, given, "act_batch(observations, masks)")):
        return {}
    for masks in found:
        is_split = isinstance(masks, tuple) and isinstance(actions.space, spaces.Tuple)
        if isinstance(masks, torch.Tensor):
            masks = masks.numpy(force=True)
        if not isinstance(masks, Mapping) and not is_split and len(masks) != rows:
            raise EnvError(f"there are {rows} observations, and masks for {len(masks)}.")
        if isinstance(masks, list | tuple) and not is_split:  # as from `envs.call("action_masks")`
            legal &= [flatten_mask(mask, actions) for mask in masks]
        else:
            legal &= flatten_mask(masks, actions, (rows,))
    # A vector environment that resets in the next step shows a final observation, whose mask may
    # be empty, and ignores the action for it.
    legal |= np.repeat(~branches_are_open(legal, actions), actions.branches, axis=1)
    return {MASK: legal}


def _masks(spec: PolicySpec, obs: Any, info: Any, given: Any, example: str) -> list[Any]:
    if given is not None:
        return [given]
    masks = find_masks(obs, info) if spec.use_masking and spec.actions.branches else []
    if not masks and spec.masked and not spec.behavior:  # in Unity, masks are optional
        raise EnvError(
            "this agent was trained with action masks, and finds none in obs or info. Pass "
            f"info too, or the mask itself, as in {example}."
        )
    return masks


def as_batch(observations: Any, codec: ObservationCodec) -> tuple[Any, int, torch.device | None]:
    """Return observations with [N, ...] leaves, N, and their device if they are tensors."""
    field = codec.fields[0]
    try:
        if isinstance(observations, list):
            observations = stacked(observations, codec.space)
        elif codec.is_packed:
            observations = indexable(observations, codec.space)
        leaf = observations
        for key in field.path:
            leaf = leaf[key]
        shape = tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else np.shape(leaf)
    except (LookupError, TypeError, ValueError):
        shape = ()
    if len(shape) <= (0 if field.packer else len(field.space.shape or ())) or not shape[0]:
        raise EnvError(
            f"act_batch takes a list of observations, or a batch in which {field.name} has shape "
            f"{('N', *(field.space.shape or ()))}. For one observation, use act.".replace(
                "'N'", "N"
            )
        )
    return observations, shape[0], leaf.device if isinstance(leaf, torch.Tensor) else None


def refuse_whole_results(obs: Any, space: spaces.Space | None) -> None:
    """Explain an `obs` that is all that reset() or step() returned."""
    results = {2: "obs, info = env.reset()", 5: "obs, reward, terminated, truncated, info = ..."}
    ends_in_info = isinstance(obs, tuple) and len(obs) in results and isinstance(obs[-1], Mapping)
    if (
        ends_in_info
        and not is_packed(space)
        and not (isinstance(space, spaces.Tuple) and isinstance(space[-1], spaces.Dict))
    ):
        raise EnvError(
            "act was given all that reset() or step() returned, info included. Write "
            f"`{results[len(obs)]}`, and then act(obs, info)."
        ) from None
