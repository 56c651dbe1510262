"""From raw observations on the device to a network's inputs."""

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from samedevice.envs.observations import DISCRETE, REAL, Field, ObservationCodec, image_layout

Tensors = dict[str, Tensor]

VECTOR = "vector"
CLIP = 10.0


def image_shape(image: Field, frame_stack: int) -> tuple[int, int, int]:
    """Return the channels, height and width in which an encoder sees this image."""
    sizes = dict(zip(image_layout(image.space) or "", image.space.shape or (), strict=True))
    return frame_stack * sizes.get("F", 1) * sizes.get("C", 1), sizes["H"], sizes["W"]


class Normaliser(nn.Module):
    """Gives "vector" (standardised reals, then one-hot categories) and each image as float CHW.

    The statistics are buffers, so they are saved and moved with the weights. They change only
    between iterations, from outside.
    """

    shift: Tensor
    scale: Tensor
    image_scale: Tensor
    offsets: Tensor

    def __init__(self, codec: ObservationCodec, frame_stack: int, standardise: bool) -> None:
        super().__init__()
        self.standardise = standardise
        self.categories = sum(codec.category_counts)
        self.width = codec.widths[REAL] + self.categories
        self.images = {
            image.array: (image_layout(image.space) or "", image_shape(image, frame_stack))
            for image in codec.images
        }
        bounds = [_magnitude(image.space) for image in codec.images]
        offsets = np.cumsum([0, *codec.category_counts], dtype=np.int64)[:-1]
        self.register_buffer("shift", torch.zeros(codec.widths[REAL]))
        self.register_buffer("scale", torch.ones(codec.widths[REAL]))
        self.register_buffer("image_scale", 1 / torch.tensor(bounds))
        self.register_buffer("offsets", torch.from_numpy(offsets), persistent=False)

    def forward(self, observations: Tensors) -> Tensors:
        """Entries that are no observation, such as the mask, pass through."""
        inputs = dict(observations)
        parts = []
        if (real := inputs.pop(REAL, None)) is not None:
            if self.standardise:
                real = (real - self.shift).mul_(self.scale).clamp_(-CLIP, CLIP)
            parts.append(real)
        if (discrete := inputs.pop(DISCRETE, None)) is not None:
            one_hot = self.scale.new_zeros((*discrete.shape[:-1], self.categories))
            parts.append(one_hot.scatter_(-1, discrete + self.offsets, 1.0))
        if parts:
            inputs[VECTOR] = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        for index, (name, (layout, shape)) in enumerate(self.images.items()):
            image = inputs[name].movedim(-1, -3) if layout.endswith("C") else inputs[name]
            # Convolutions are fastest channels-last, and bytes are the cheapest to rearrange.
            image = image.reshape(-1, *shape).contiguous(memory_format=torch.channels_last)
            inputs[name] = image.to(torch.float32, copy=True).mul_(self.image_scale[index])
        return inputs


def _magnitude(space: spaces.Space) -> float:
    assert isinstance(space, spaces.Box)
    return max(abs(float(space.low.min())), abs(float(space.high.max()))) or 1.0
