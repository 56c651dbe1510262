"""The codecs of observations, masks and actions for tensors, with checks that never wait.

A check replaces a bad value by a harmless one, and raises a flag on the device.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samedevice.envs.base import PolicyGroup
from samedevice.envs.spaces.actions import CHOICES, CONTROLS, ActionCodec
from samedevice.envs.spaces.nested import Arrays, Path, assemble, choices
from samedevice.envs.spaces.observations import DISCRETE, Field, ObservationCodec
from samedevice.errors import EnvError
from samedevice.placement import torch_dtype, upload

Tensors = dict[str, Tensor]

NOT_FINITE = "contains NaN or infinity (as float32). Look for a division by zero or an overflow."
DIVERGED = "the policy's outputs are not finite"
CLOSED = (
    "the action mask allows no action, but the episode has not ended. End the episode there, or "
    "keep one action (such as 'do nothing') legal."
)


class TensorCodec:
    """All tensors are [N, ...]."""

    def __init__(
        self,
        group: PolicyGroup,
        count: int,
        device: torch.device,
        observations: ObservationCodec | None = None,
    ) -> None:
        self.observations = observations or ObservationCodec(group.observation_space)
        if self.observations.is_packed:
            raise EnvError("an environment of tensors has no Sequence, Text or OneOf. Use a Box.")
        self.actions = actions = ActionCodec(group.action_space)
        self._count, self._device = count, device
        self.faults: Tensors = {}
        """For each problem that is checked for, the sub-environments that have had it."""
        discrete = [field for field in self.observations.fields if field.array == DISCRETE]
        self._categories = {
            field.path: [*upload(dict(enumerate(choices(field.space))), device).values()]
            for field in discrete
        }
        branch_of = np.repeat(np.arange(len(actions.branches)), actions.branches)
        constants: Arrays = {"starts": actions.starts, "branch_of": branch_of}
        for name in ("low", "high", "centre", "radius"):
            constants[name] = getattr(actions, name)
        if self.observations.origin is not None:
            constants["origin"] = self.observations.origin
        if group.masked:  # [choices, branches]
            constants["branches"] = np.eye(len(actions.branches), dtype=np.float32)[branch_of]
        self._constants = upload({k: a for k, a in constants.items() if a.size}, device)

    def flag(self, problem: str, rows: Tensor) -> None:
        if problem not in self.faults:
            self.faults[problem] = torch.zeros(self._count, dtype=torch.bool, device=self._device)
        self.faults[problem] |= rows

    def finite(self, values: Tensor, problem: str) -> Tensor:
        values = values.float()
        return self._mended(values, values.nan_to_num(0.0, 0.0, 0.0), problem)

    def _mended(self, values: Tensor, mended: Tensor, problem: str) -> Tensor:
        self.flag(problem, (values != mended).reshape(self._count, -1).any(1))
        return mended

    def encode(self, leaves: Mapping[Path, Tensor]) -> Tensors:
        """As `ObservationCodec.write` lays them out."""
        parts: dict[str, list[Tensor]] = {}
        for field in self.observations.fields:
            parts.setdefault(field.array, []).append(self._encode(field, leaves[field.path]))
        return {k: each[0] if len(each) == 1 else torch.cat(each, 1) for k, each in parts.items()}

    def _encode(self, field: Field, values: Tensor) -> Tensor:
        is_image = any(field is image for image in self.observations.images)
        values = values if is_image else values.reshape(self._count, -1)
        outside = f"{field.name} is outside {field.space}. Make the two agree."
        if field.array == DISCRETE:
            first, counts = self._categories[field.path]
            values = values.double() - first  # which takes every dtype, and keeps a fraction
            return self._mended(values, values.long().clamp(min=0).minimum(counts - 1), outside)
        if is_image and field.space.dtype == np.uint8:
            is_bytes = values.dtype == torch.uint8
            return values if is_bytes else self._mended(values, values.to(torch.uint8), outside)
        if "origin" in self._constants and not is_image:
            values = values.double() - self._constants["origin"][field.columns]
        return self.finite(values, f"{field.name} {NOT_FINITE}")

    def mask(self, parts: Sequence[Tensor]) -> Tensor:
        """Join one mask's branches. Of a stack of masks, only the latest holds."""
        flat = torch.cat([part.reshape(self._count, -1) != 0 for part in parts], 1)
        return flat.view(self._count, -1, self.actions.mask_width)[:, -1]

    def opened(self, mask: Tensor, acts: Tensor | None = None) -> Tensor:
        """Allow every choice of a branch that has none. That is a fault where an agent `acts`."""
        is_closed = mask.float() @ self._constants["branches"] == 0
        if acts is not None:
            self.flag(CLOSED, is_closed.any(1) & acts)
        return mask | is_closed.index_select(1, self._constants["branch_of"])

    def decode(self, actions: Tensors) -> dict[Path, Tensor]:
        """Each leaf of the action, clipped to its space. `nested` puts them together."""
        constants, columns = self._constants, {}
        if CHOICES in actions:
            columns[CHOICES] = actions[CHOICES] + constants["starts"]
        if CONTROLS in actions:
            scaled = constants["centre"].addcmul(actions[CONTROLS], constants["radius"])
            columns[CONTROLS] = scaled.clamp(constants["low"], constants["high"])
        decoded = {}
        for field in self.actions.fields:
            values, dtype = columns[field.array][:, field.columns], np.dtype(field.space.dtype)
            values = values.round() if field.array == CONTROLS and dtype.kind != "f" else values
            decoded[field.path] = values.to(torch_dtype(dtype)).reshape(
                -1, *field.space.shape or ()
            )
        return decoded

    def nested(self, decoded: Mapping[Path, Tensor]) -> Any:
        """Copies, since the environment may keep or change them."""
        return assemble(self.actions.space, {path: each.clone() for path, each in decoded.items()})
