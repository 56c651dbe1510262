"""Bringing observations to the scales and shapes that encoders take."""

from collections.abc import Callable

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from samedevice.config.common import CLIP_OBS
from samedevice.envs.spaces.images import image_layout
from samedevice.envs.spaces.observations import DISCRETE, REAL, Field, ObservationCodec
from samedevice.envs.spaces.packing import SequencePacker
from samedevice.nn.distributions import Tensors
from samedevice.nn.spec import VECTOR, image_shape

CLIP = CLIP_OBS


class Normaliser(nn.Module):
    """Raw observations to "vector" (standardised reals, then one-hot categories) and CHW images.

    The statistics are buffers, so they are saved and moved with the weights. They change only
    between iterations, from outside.
    """

    shift: Tensor
    scale: Tensor
    image_scale: Tensor
    offsets: Tensor
    limits: Tensor | None
    """The largest size of each standardised entry, unless it is CLIP for all."""

    def __init__(
        self,
        codec: ObservationCodec,
        frame_stack: int,
        standardise: bool,
        clip_of: Callable[[Field], float] = lambda field: CLIP,
    ) -> None:
        super().__init__()
        self.standardise = standardise
        self.categories = sum(codec.category_counts)
        self.images = {
            image.array: (image_layout(image.space) or "", image_shape(image.space, frame_stack))
            for image in codec.images
        }
        bounds = [_magnitude(image.space) for image in codec.images]
        offsets = np.cumsum([0, *codec.category_counts], dtype=np.int64)[:-1]
        self.register_buffer("shift", torch.zeros(codec.widths[REAL]))
        self.register_buffer("scale", torch.ones(codec.widths[REAL]))
        self.register_buffer("image_scale", 1 / torch.tensor(bounds))
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)
        limits = torch.full((codec.widths[REAL],), CLIP)
        for field in (field for field in codec.fields if field.array == REAL):
            limits[field.columns] = clip_of(field)
        self.register_buffer("limits", limits if (limits != CLIP).any() else None, persistent=False)
        sequences = [f for f in codec.sets if standardise and isinstance(f.packer, SequencePacker)]
        self.sets = {field.array: clip_of(field) for field in sequences}
        for field in sequences:  # all of its rows share these
            self.register_buffer(f"{field.array}_shift", torch.zeros(len(field.packer.is_real)))
            self.register_buffer(f"{field.array}_scale", torch.ones(len(field.packer.is_real)))

    def forward(self, observations: Tensors) -> Tensors:
        """Entries that are no observation, such as the mask, pass through."""
        inputs = dict(observations)
        parts = []
        if (real := inputs.pop(REAL, None)) is not None:
            if self.standardise:
                real = self._clipped((real - self.shift).mul_(self.scale))
            parts.append(real)
        if (discrete := inputs.pop(DISCRETE, None)) is not None:
            one_hot = self.scale.new_zeros((*discrete.shape[:-1], self.categories))
            parts.append(one_hot.scatter_(-1, discrete + self.offsets, 1.0))
        if parts:
            inputs[VECTOR] = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        for index, (name, (layout, shape)) in enumerate(self.images.items()):
            if name not in inputs:  # an agent has no image that is for the critic alone
                continue
            last = inputs[name].dim() - 1  # not -1, which PyTorch 2.6 would export as it is
            image = inputs[name].movedim(last, last - 2) if layout.endswith("C") else inputs[name]
            # Convolutions are fastest channels-last, and bytes are the cheapest to rearrange.
            image = image.reshape(-1, *shape).contiguous(memory_format=torch.channels_last)
            inputs[name] = image.to(torch.float32, copy=True).mul_(self.image_scale[index])
        for name in (name for name in self.sets if name in inputs):
            shift, scale = self.get_buffer(f"{name}_shift"), self.get_buffer(f"{name}_scale")
            rows, limit = inputs[name], max(self.sets[name], 1)
            inputs[name] = ((rows - shift) * scale).clamp(-limit, limit) * rows[..., :1]
        return inputs

    def _clipped(self, real: Tensor) -> Tensor:
        if self.limits is None:
            return real.clamp_(-CLIP, CLIP)
        return real.minimum(self.limits).maximum(-self.limits)


def _magnitude(space: spaces.Space) -> float:
    assert isinstance(space, spaces.Box)
    return max(abs(float(space.low.min())), abs(float(space.high.max()))) or 1.0
