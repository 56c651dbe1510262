"""Running statistics on a device, updated in place. They are saved as the host's are."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from samedevice.data.rollout import discounted_sums
from samedevice.data.statistics import MIN_DEVIATION, REWARD_CLIP, Outliers, flag_columns
from samedevice.envs.observations import REAL, ObservationCodec
from samedevice.nn.policy import Normaliser
from samedevice.placement import download, upload


def _zeros(device: torch.device, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device=device)


def tensor_outliers(device: torch.device, columns: int, clip: float = 1) -> Outliers:
    return Outliers(torch, _zeros(device, 2, columns), clip)


def _load(tensor: Tensor, values: Any) -> None:
    tensor.copy_(upload({"": np.asarray(values, np.float64)}, tensor.device)[""])


class TensorMeanStd:
    """As `RunningMeanStd`. Flags say which rows count, since leaving others out needs a wait."""

    def __init__(self, device: torch.device, *shape: int) -> None:
        self.count, self.mean, self.variance = _zeros(device), *_zeros(device, 2, *shape)

    def update(self, rows: Tensor, counts: Tensor | None = None) -> None:
        rows = rows.reshape(-1, *self.mean.shape).double()
        weights = rows.new_ones(len(rows)) if counts is None else counts.flatten().double()
        weights = weights.view(-1, *[1] * self.mean.dim())
        self.count += (added := weights.sum())
        share, weights = added / self.count.clamp(min=1), weights / added.clamp(min=1)
        mean = (rows * weights).sum(0)
        delta = mean - self.mean
        spread = ((rows - mean).square() * weights).sum(0) + (1 - share) * delta.square()
        self.mean += share * delta
        self.variance += share * (spread - self.variance)

    def deviation(self) -> Tensor:
        deviation = self.variance.sqrt()
        return torch.where(deviation > MIN_DEVIATION, deviation, 1.0)

    def state(self) -> dict[str, Any]:
        arrays = download(vars(self))
        return {**arrays, "count": int(arrays["count"])}

    def restore(self, state: dict[str, Any]) -> None:
        for name, tensor in vars(self).items():
            _load(tensor, state[name])


class TensorObservationStatistics:
    """As `ObservationStatistics`, but it takes in each rollout before the next overwrites it."""

    def __init__(self, codec: ObservationCodec, device: torch.device) -> None:
        self.moments = TensorMeanStd(device, codec.widths[REAL])
        self._images = [image.array for image in codec.images]
        self._peaks = _zeros(device, len(self._images))
        self._is_flag = upload({"": flag_columns(codec)}, device)[""]
        self.outliers = tensor_outliers(device, codec.widths[REAL])

    def begin(self, batch: Any) -> None:
        """Before the first `add`, outside any graph."""
        if REAL in batch.observations:
            self.outliers.begin(batch.observations[REAL].reshape(-1, len(self._is_flag)))
        self.outliers.has_begun = True

    def add(self, batch: Any) -> Tensor:
        """Return whether there was an outlier."""
        found = torch.zeros_like(self._is_flag)
        seen: Any = {name: column[:-1] for name, column in batch.observations.items()}
        counts = torch.ones_like(batch.truncated) if batch.present is None else batch.present[:-1]
        if REAL in seen:
            frames = seen[REAL].reshape(*batch.rewards.shape, -1, len(self._is_flag))
            rows, found = self.outliers.clipped(frames.flatten(0, 2))
            self.moments.update(rows, counts[..., None].expand(frames.shape[:-1]))
        for peak, name in zip(self._peaks, self._images, strict=True):
            peak.clamp_(min=(seen[name].flatten(2).abs().amax(2) * counts).max().double())
        return found.any()

    def set(self, normaliser: Normaliser) -> None:
        self.outliers.end_iteration()
        normaliser.shift.copy_(torch.where(self._is_flag, 0.0, self.moments.mean))
        normaliser.scale.copy_(torch.where(self._is_flag, 1.0, 1 / self.moments.deviation()))
        if self._images:
            scale = normaliser.image_scale
            scale.copy_(torch.where(self._peaks.all(), 1 / self._peaks, scale))

    def state(self) -> dict[str, Any]:
        peaks = dict(zip(self._images, download({"": self._peaks})[""].tolist(), strict=True))
        return {
            "moments": self.moments.state(),
            "peaks": peaks,
            "outliers": {REAL: self.outliers.state()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.moments.restore(state["moments"])
        _load(self._peaks, [state["peaks"][name] for name in self._images])
        self.outliers.restore(state.get("outliers", {}).get(REAL))


class TensorRewardScale:
    """As `RewardScale`."""

    def __init__(self, n_envs: int, device: torch.device) -> None:
        self.moments, self.returns = TensorMeanStd(device), _zeros(device, n_envs)

    def scaled(self, rewards: Any, ended: Any, gamma: float, present: Any = None) -> Any:
        # The returns so far run forwards, so time is reversed for the scan.
        earned = torch.cat([self.returns[None], rewards]).flip(0)
        goes_on = torch.cat([ended.new_ones((2, ended.shape[1])), ~ended[:-1]]).flip(0)
        seen = discounted_sums(earned, gamma * goes_on.double()).flip(0)[1:]
        self.returns.copy_(seen[-1] * ~ended[-1])
        self.moments.update(seen, present)
        return (rewards / self.moments.deviation().float()).clamp(-REWARD_CLIP, REWARD_CLIP)

    def state(self) -> dict[str, Any]:
        return {"moments": self.moments.state(), **download({"returns": self.returns})}

    def restore(self, state: dict[str, Any]) -> None:
        self.moments.restore(state["moments"])
        _load(self.returns, state["returns"])
