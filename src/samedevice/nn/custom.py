"""A user's own encoder, fed observations in the structure that the environment gives them."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from samedevice.envs.spaces.nested import Path, assemble, replace_leaves
from samedevice.envs.spaces.observations import DISCRETE, REAL, Field
from samedevice.errors import NetworkError
from samedevice.nn.distributions import Tensors
from samedevice.nn.layers import copy_trainable
from samedevice.nn.preflight import looks_up, try_encoder
from samedevice.nn.spec import VECTOR, PolicySpec, image_shape
from samedevice.placement import HOST, upload

PREFLIGHT_ROWS = 3


class CustomEncoder(nn.Module):
    """The module is built with the observation space, less masks and critic-only keys, and with
    images channels-first.

    It then gets float32 tensors with a batch axis: images scaled to at most 1, Discrete and
    MultiDiscrete one-hot, and the rest in their own shape.
    """

    def __init__(
        self, factory: Callable[..., nn.Module], spec: PolicySpec, normaliser: nn.Module
    ) -> None:
        super().__init__()
        codec, self.frame_stack = spec.actor_observations, spec.frame_stack
        self.images = {image.path: image.array for image in codec.images + codec.sets}
        self.columns: dict[Path, tuple[slice, tuple[int, ...]]] = {}
        for field in codec.fields:
            if at := codec.vector_columns.get(field.path):
                shape = (field.space.shape or ()) if field.array == REAL else (len(at),)
                self.columns[field.path] = slice(at.start, at.stop), shape
        seen = {field.path: self._space_as_seen(field) for field in codec.fields}
        self._source_space = spec.actor_space

        is_new = spec.own_layers is None
        sample_inputs = normaliser(upload(random_observations(spec), HOST))
        try:
            self.module, self.widths = try_encoder(
                factory,
                replace_leaves(spec.actor_space, seen.get),
                self._nest(sample_inputs),
                is_new=is_new,
            )
        except KeyError as error:
            if not any(key in path for path in spec.critic_paths for key in error.args):
                raise
            raise NetworkError(
                f"the encoder reads the key {error}, which critic_only keeps from it. Leave that "
                "key out of the encoder: the critic gets it beside the encoder's features."
            ) from error

        if spec.norm_obs and is_new:
            self._refuse_standardised_indices(spec, sample_inputs)

    def _refuse_standardised_indices(self, spec: PolicySpec, inputs: Tensors) -> None:
        for field in spec.actor_observations.fields:
            is_whole = isinstance(field.space, spaces.Box) and field.space.low.dtype.kind in "iu"
            if is_whole and field.array == REAL and field.path[:1] not in zip(spec.raw_keys):
                changed = inputs[VECTOR].clone()
                changed[..., self.columns[field.path][0]] += 1
                if looks_up(
                    self.module, self._nest(inputs), self._nest(inputs | {VECTOR: changed})
                ):
                    raise NetworkError(
                        f"the encoder's nn.Embedding looks up {field.name}, which would reach it "
                        "standardised. Set norm_obs=False or, in a Dict, leave that key out of "
                        "norm_obs_keys."
                    )

    def __deepcopy__(self, memo: dict[int, Any]) -> "CustomEncoder":
        twin = memo[id(self)] = type(self).__new__(type(self))
        copy_trainable(self.module, memo)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def forward(self, inputs: Tensors) -> list[Tensor]:
        features = self.module(self._nest(inputs))
        streams = [features] if isinstance(features, Tensor) else features
        return [stream.flatten(1) for stream in streams]

    def _nest(self, inputs: Tensors) -> Any:
        values = {path: inputs[array] for path, array in self.images.items()}
        for path, (columns, shape) in self.columns.items():
            vector = inputs[VECTOR]
            # A copy, which the module is free to `view` or to change in place.
            values[path] = vector[..., columns].reshape(*vector.shape[:-1], *shape).clone()
        return assemble(self._source_space, values)

    def _space_as_seen(self, field: Field) -> spaces.Space:
        space = field.space
        if field.packer and field.path in self.images:
            stack = (self.frame_stack,) * (self.frame_stack > 1)
            low, high = field.packer.box.low.min(), field.packer.box.high.max()
            return spaces.Box(low, high, stack + (space.shape or ()), field.packer.box.dtype.type)
        if field.path in self.images:
            assert isinstance(space, spaces.Box)
            shape = image_shape(space, self.frame_stack)
            low, high = np.full(shape, space.low.min()), np.full(shape, space.high.max())
            return spaces.Box(low, high, dtype=low.dtype.type)
        if self.frame_stack == 1:
            return space
        return spaces.Box(-math.inf, math.inf, (self.frame_stack, *self.columns[field.path][1]))


def random_observations(
    spec: PolicySpec, seed: int = 0, rows: int = PREFLIGHT_ROWS
) -> dict[str, np.ndarray]:
    """A few rows on which to try an encoder."""
    rng, arrays = np.random.default_rng(seed), spec.observations.allocate(rows)
    for name, array in arrays.items():
        if name == DISCRETE:
            array[...] = rng.integers(spec.observations.category_counts, size=array.shape)
        else:
            array[...] = rng.random(array.shape) * (255 if array.dtype == np.uint8 else 1)
        if any(name == each.array for each in spec.observations.sets):
            array[..., 0] = 1  # no row is padding
        if spec.frame_stack > 1:
            arrays[name] = np.repeat(array[:, None], spec.frame_stack, axis=1)
    return arrays


@contextmanager
def training_mode(network: nn.Module, *, repeatable: bool) -> Iterator[None]:
    """Put a network that acts in eval mode into the mode in which it learns.

    With `repeatable`, its outputs stay those that it gave when acting: dropout stays off and
    BatchNorm keeps to its running statistics, wherever they are hidden. Recurrent layers do enter
    training mode, without their dropout, because cuDNN has no gradient for them otherwise.
    """
    recurrent = {rnn: rnn.dropout for rnn in network.modules() if isinstance(rnn, nn.RNNBase)}
    if repeatable:
        for rnn in recurrent:
            rnn.training, rnn.dropout = True, 0.0
    else:
        network.train()
        for norm in filter(is_frozen_norm, network.modules()):
            norm.eval()
    try:
        yield
    finally:
        network.eval()
        for rnn, dropout in recurrent.items():
            rnn.dropout = dropout


def running_norms(network: nn.Module) -> list[nn.Module]:
    """Return the BatchNorm and InstanceNorm layers that keep running statistics."""
    norms = [m for m in network.modules() if isinstance(m, _NormBase) and m.track_running_stats]
    return [norm for norm in norms if not is_frozen_norm(norm)]


def is_frozen_norm(layer: nn.Module) -> bool:
    """As in a pretrained backbone, whose statistics are as fixed as its weights."""
    return isinstance(layer, _NormBase) and layer.affine and not layer.weight.requires_grad


@contextmanager
def refreshing(norms: list[nn.Module]) -> Iterator[None]:
    """Forward passes in this block update the layers' running statistics, and nothing else."""
    for norm in norms:
        norm.train()
    try:
        with torch.no_grad():
            yield
    finally:
        for norm in norms:
            norm.eval()
