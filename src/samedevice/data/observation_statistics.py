"""The running statistics from which a `Normaliser`'s buffers are set."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from samedevice.data.arrays import Array, as_type, assign, library, saved, zeros
from samedevice.data.moments import RunningMeanStd
from samedevice.data.outliers import Outliers
from samedevice.envs.spaces.observations import REAL, ObservationCodec
from samedevice.envs.spaces.packing import SequencePacker
from samedevice.nn.normaliser import Normaliser
from samedevice.placement import upload

TINY = float(np.finfo(np.float32).tiny)


class ObservationStatistics:
    """Of NumPy arrays or, given a `device`, of tensors there."""

    def __init__(
        self,
        codec: ObservationCodec,
        buffers: Sequence[str] = (),
        device: torch.device | None = None,
    ) -> None:
        """A MultiBinary is not standardised, nor are Unity's `buffers`, whose padding is 0."""
        width = codec.widths[REAL]
        self.moments = RunningMeanStd(width, device=device)
        is_raw = np.zeros(width, bool)
        for field in codec.fields:
            if field.array == REAL:
                is_flag = isinstance(field.space, spaces.MultiBinary)
                is_raw[field.columns] = is_flag or field.path[:1] in zip(buffers)
        self._is_raw = zeros((width,), device, bool)
        assign(self._is_raw, is_raw)
        self._origin = None if codec.origin is None else zeros((width,), device)
        if self._origin is not None:
            assign(self._origin, codec.origin)
        # Some grids declare 0 to 255 and hold 0 to 10, so images are scaled by what is seen.
        self._images = [image.array for image in codec.images]
        self._peaks = zeros((len(self._images),), device)
        widths = {image.array: 1 for image in codec.images if image.space.dtype != np.uint8}
        widths |= {REAL: width} if width else {}
        self._outliers = {name: Outliers(n, device=device) for name, n in widths.items()}
        self._sets: dict[str, tuple[RunningMeanStd, Array]] = {}
        """Of each Sequence, the moments of its items, and which columns are standardised."""
        for field in (field for field in codec.sets if isinstance(field.packer, SequencePacker)):
            is_real = zeros(field.packer.is_real.shape, device, bool)
            assign(is_real, field.packer.is_real & (field.path[:1] not in zip(buffers)))
            self._sets[field.array] = RunningMeanStd(len(is_real), device=device), is_real

    def add(
        self, observations: dict[str, Array], counts: Array | None = None
    ) -> list[tuple[Array, Array]]:
        """Take in [B, ...] observations. Return rows that may hold outliers, with their flags."""
        suspects = []

        def clipped(name: str, rows: Array) -> Array:
            if name not in self._outliers:
                return rows
            ordinary, found = self._outliers[name].clipped(rows)
            suspects.extend([] if found is None else [(rows, found)])
            return ordinary

        if REAL in self._outliers:
            frames = observations[REAL].reshape(len(observations[REAL]), -1, len(self._is_raw))
            rows = frames.reshape(-1, len(self._is_raw))
            if self._origin is None:
                rows = clipped(REAL, rows)
            else:  # an outlier is one among the environment's own numbers
                rows = clipped(REAL, rows + self._origin) - self._origin
            if counts is None:
                self.moments.update(rows)
            else:
                each = library(counts).broadcast_to(counts[:, None], frames.shape[:2])
                self.moments.update(rows, each.reshape(-1))
        for index, name in enumerate(self._images):
            sizes = _largest_sizes(observations[name])
            peak = clipped(name, (sizes if counts is None else sizes * counts)[:, None]).max()
            self._peaks[index] = library(sizes).maximum(self._peaks[index], peak)
        for name, (moments, is_real) in self._sets.items():
            rows = observations[name].reshape(-1, len(is_real))
            moments.update(rows, rows[:, 0] > 0)
        return suspects

    def end_iteration(self, normaliser: Normaliser) -> None:
        """Set `normaliser` from all that was seen so far."""
        for outliers in self._outliers.values():
            outliers.end_iteration()
        xp, buffers = library(self._peaks), {}
        if REAL in self._outliers:
            buffers["shift"] = xp.where(self._is_raw, 0.0, self.moments.mean)
            buffers["scale"] = xp.where(self._is_raw, 1.0, 1 / self.moments.deviation())
        if self._images:  # 0 for an image that has not shown anything yet
            buffers["image_scale"] = (self._peaks > 0) / self._peaks.clip(TINY)
        for name, (moments, is_real) in self._sets.items():
            buffers[f"{name}_shift"] = xp.where(is_real, moments.mean, 0.0)
            buffers[f"{name}_scale"] = xp.where(is_real, 1 / moments.deviation(), 1.0)
        if xp is np:
            arrays = {name: as_type(values, np.float32) for name, values in buffers.items()}
            buffers = upload(arrays, normaliser.scale.device)
        for name, values in buffers.items():
            old = normaliser.get_buffer(name)
            old.copy_(torch.where(values > 0, values, old) if name == "image_scale" else values)

    def state(self) -> dict[str, Any]:
        peaks = dict(zip(self._images, saved(self._peaks).tolist(), strict=True))
        outliers = {name: each.state() for name, each in self._outliers.items()}
        sets = {name: moments.state() for name, (moments, _) in self._sets.items()}
        return {"moments": self.moments.state(), "peaks": peaks, "outliers": outliers} | sets

    def restore(self, state: dict[str, Any]) -> None:
        self.moments.restore(state["moments"])
        assign(self._peaks, [float(state["peaks"][name]) for name in self._images])
        for name, (moments, _) in self._sets.items():
            moments.restore(state[name])
        for name, outliers in self._outliers.items():
            outliers.restore(state["outliers"].get(name))


def _largest_sizes(images: Array) -> Array:
    """max |pixel| of each of [B, ...] images, without a copy of them."""
    xp, pixels = library(images), images.reshape(len(images), -1)
    highest = as_type(xp.amax(pixels, 1), np.float64)
    if pixels.dtype == xp.uint8:
        return highest
    return xp.maximum(highest, -as_type(xp.amin(pixels, 1), np.float64))
