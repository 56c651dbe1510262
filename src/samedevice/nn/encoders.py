"""Parts of encoders: for an image, for a set of rows, and separate ones for actor and critic."""

from typing import Any

import torch
from torch import Tensor, nn

from samedevice.envs.spaces.images import axes_of
from samedevice.envs.spaces.observations import Field
from samedevice.envs.spaces.packing import VOCABULARY
from samedevice.nn.distributions import Tensors
from samedevice.nn.spec import (
    NATURE_MIN_SIDE,
    SET_WIDTH,
    TEXT_WIDTH,
    VECTOR,
    PolicySpec,
    image_shape,
)

# (channels, kernel, stride) of the network of Mnih et al. (2015).
NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
# Feature maps are halved until no side is longer, which bounds the size of the linear layer.
MAX_FINAL_SIDE = 10
LEAST_UNPADDED_SIDE = 5
# A row of a set whose squared norm is below this is padding, as in ML-Agents.
LEAST_SQUARED_NORM = 0.01
HEADS, MASKED = 4, 1e9


class ImageEncoder(nn.Module):
    """Takes [B, C, H, W] of any size to [B, features]."""

    def __init__(self, field: Field, spec: PolicySpec) -> None:
        super().__init__()
        self.shape = image_shape(field.space, spec.frame_stack)
        channels, *sides = self.shape
        features, grid_channels = spec.features_dim, spec.grid_channels
        deepens = not spec.features_extractor
        layers: list[nn.Module] = []

        def add(width: int, kernel: int, strides: list[int], padding: int) -> None:
            nonlocal channels, sides
            stride = strides[0], strides[1]
            layers.extend([nn.Conv2d(channels, width, kernel, stride, padding), nn.ReLU(True)])
            channels = width
            sides = [
                (n + 2 * padding - kernel) // s + 1 for n, s in zip(sides, stride, strict=True)
            ]

        if grid_channels:
            # Without padding, a board of a few cells would be down to one window.
            add(grid_channels, 3, [1, 1], int(min(sides) < LEAST_UNPADDED_SIDE))
        elif min(sides) >= NATURE_MIN_SIDE:
            for width, kernel, stride in NATURE_LAYERS:
                add(width, kernel, [stride, stride], 0)
        while (len(layers) < 4 and not grid_channels) or (deepens and max(sides) > MAX_FINAL_SIDE):
            add(max(32, min(channels, 64)), 3, [1 + (n > MAX_FINAL_SIDE) for n in sides], 1)
        self.convolutions = nn.Sequential(*layers)
        self.linear = nn.Linear(channels * sides[0] * sides[1], features)
        self.norm = nn.LayerNorm(features) if spec.layer_norm else None
        for parameter in self.convolutions.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)

    def forward(self, image: Tensor) -> Tensor:
        # Flattened in the order in which it lies in memory, which needs no copy.
        maps = self.convolutions(image).permute(0, 2, 3, 1).flatten(1)
        features = self.linear(maps)
        return (features if self.norm is None else self.norm(features)).relu_()


class CameraEncoder(ImageEncoder):
    """For an image that lies among the columns of the vector."""

    def __init__(self, field: Field, spec: PolicySpec) -> None:
        super().__init__(field, spec)
        self.columns, self.given = field.columns, field.space.shape or ()

    def forward(self, vector: Tensor) -> Tensor:
        image = vector[..., self.columns].reshape(-1, *self.given[-3:])
        image = image.permute(0, 3, 1, 2) if axes_of(self.given).endswith("C") else image
        image = image.reshape(-1, *self.shape).contiguous(memory_format=torch.channels_last)
        return super().forward(image)


class SetEncoder(nn.Module):
    """Masked attention over a set's rows, whatever their number and order.

    Each row is seen together with the agent's own vector, so that its features can be relative.
    Each head weighs the rows for its share of the features. It also has a row of zeros to attend
    to, which serves for an empty set and lets the result show how many rows there are.
    """

    score_of_zeros = 0.0

    def __init__(self, row: nn.Module, width: int, own: int, *, attends: bool = True) -> None:
        super().__init__()
        self.row, self.width = row, width
        self.own = nn.Linear(own, width, bias=False) if own else None
        self.mix = nn.Linear(width, width)
        self.queries = nn.Parameter(torch.zeros(width, HEADS)) if attends else None

    def pooled(self, rows: Tensor, is_present: Tensor, own: Tensor | None) -> Tensor:
        """[B, frames * width], from embedded rows [B, (frames,) N, width] and flags [..., N, 1]."""
        if self.own is not None:
            rows = rows + self.own(own).reshape(-1, *[1] * (rows.dim() - 2), self.width)
        features = self.mix(rows.relu()).relu()
        if self.queries is None:
            return (features * is_present).sum(1) / is_present.sum(1).clamp(min=1)
        scores = features @ self.queries + (is_present - 1) * MASKED
        of_zeros = torch.full_like(scores[..., :1, :], self.score_of_zeros)
        weights = torch.cat([scores, of_zeros], -2).softmax(-2)
        by_head = features.unflatten(-1, (HEADS, -1)) * weights[..., :-1, :, None]
        return by_head.sum(-3).flatten(1)


class SequenceEncoder(SetEncoder):
    def __init__(self, field: Field, own: int) -> None:
        super().__init__(nn.Linear(field.packer.box.shape[1], SET_WIDTH), SET_WIDTH, own)
        self.array = field.array

    def forward(self, inputs: Tensors, own: Tensor | None = None) -> Tensor:
        rows = inputs[self.array]
        return self.pooled(self.row(rows), rows[..., :1], own)


class TextEncoder(SetEncoder):
    """A token's row is one of its embeddings, plus the other times sinusoids of its place."""

    rates: Tensor

    def __init__(self, field: Field, own: int) -> None:
        super().__init__(nn.Embedding(VOCABULARY, TEXT_WIDTH), TEXT_WIDTH, own)
        self.array = field.array
        rates = 100.0 ** -torch.linspace(0, 1, TEXT_WIDTH // 2)
        self.register_buffer("rates", rates, persistent=False)

    def forward(self, inputs: Tensors, own: Tensor | None = None) -> Tensor:
        tokens = inputs[self.array]
        angles = torch.arange(tokens.shape[-2], device=tokens.device)[:, None] * self.rates
        first, second = self.row(tokens).unbind(-2)
        rows = first + second * torch.cat([angles.sin(), angles.cos()], 1)
        return self.pooled(rows, (tokens[..., :1] > 0).float(), own)


class BufferEncoder(SetEncoder):
    """For Unity's buffer sensor, which lies among the columns of the vector."""

    score_of_zeros = -MASKED / 2  # so that init_from keeps what an agent that averaged has learned

    def __init__(self, field: Field, own: int, *, attends: bool) -> None:
        shape = field.space.shape or ()
        super().__init__(nn.Linear(shape[1], SET_WIDTH), SET_WIDTH, own, attends=attends)
        self.columns, self.shape = field.columns, shape

    def forward(self, inputs: Tensors, own: Tensor | None = None) -> Tensor:
        rows = inputs[VECTOR][:, self.columns].reshape(-1, *self.shape)
        is_present = (rows.square().sum(2, keepdim=True) >= LEAST_SQUARED_NORM).float()
        return self.pooled(self.row(rows), is_present, own)


class AsymmetricEncoder(nn.Module):
    """An encoder for the actor, and one or more, side by side, for the critic.

    They share no weight, so the critic's loss cannot carry its keys into the actor's features.
    """

    def __init__(self, actor: Any, *critic: Any) -> None:
        super().__init__()
        self.actor, self.critic = actor, nn.ModuleList(critic)
        self.widths = [actor.widths[0], sum(part.widths[-1] for part in critic)]

    @property
    def module(self) -> nn.Module:
        """The user's module, as a `CustomEncoder` has it."""
        return self.actor.module

    def forward(self, inputs: Tensors, actor_only: bool = False) -> list[Tensor]:
        """Return the policy's features and, unless `actor_only`, the value's."""
        streams = self.actor(inputs)[:1]
        if actor_only:
            return streams
        parts = [part(inputs)[-1] for part in self.critic]
        return [*streams, parts[0] if len(parts) == 1 else torch.cat(parts, 1)]
