"""Running statistics of observations and rewards. They are kept on the host, in float64."""

from typing import Any

import numpy as np
from gymnasium import spaces

from samedevice.envs.observations import REAL, ObservationCodec
from samedevice.envs.spaces import Arrays
from samedevice.nn.normaliser import Normaliser
from samedevice.placement import upload

# Keeps an input that never varies from being divided by zero.
MIN_DEVIATION = 1e-8
REWARD_CLIP = 10.0


def discounted_sums(terms: np.ndarray, carried: np.ndarray) -> np.ndarray:
    """S_t = terms_t + carried_t · S_{t+1}, in log T passes that each double the reach."""
    sums, carried, reach = terms.copy(), carried.copy(), 1
    while reach < len(sums):
        sums[:-reach] += carried[:-reach] * sums[reach:]
        carried[:-reach] *= carried[reach:]
        reach *= 2
    return sums


class Moments:
    """Mean and variance of a stream of rows, merged batch by batch (Chan et al.)."""

    def __init__(self, *shape: int) -> None:
        self.count = 0
        self.mean = np.zeros(shape)
        self.variance = np.zeros(shape)

    def update(self, rows: np.ndarray) -> None:
        self.count += len(rows)
        share = len(rows) / self.count
        delta = rows.mean(axis=0, dtype=np.float64) - self.mean
        spread = rows.var(axis=0, dtype=np.float64) + (1 - share) * delta**2
        self.mean = self.mean + share * delta
        self.variance = self.variance + share * (spread - self.variance)

    def state(self) -> dict[str, Any]:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}

    def restore(self, state: dict[str, Any]) -> None:
        self.count, self.mean, self.variance = state["count"], state["mean"], state["variance"]


class ObservationStatistics:
    """What a `Normaliser` is set from."""

    def __init__(self, codec: ObservationCodec) -> None:
        self.moments = Moments(codec.widths[REAL])
        # Some grids declare 0 to 255 and hold 0 to 10, so images are scaled by what is seen.
        self.peaks = {image.array: 0.0 for image in codec.images}
        self._is_flag = np.zeros(codec.widths[REAL], bool)
        for field in codec.fields:
            if isinstance(field.space, spaces.MultiBinary):
                self._is_flag[field.columns] = True

    def update(self, observations: Arrays, normaliser: Normaliser) -> None:
        """Take in observations with any leading axes, and set `normaliser` from all seen so far."""
        buffers = {}
        if REAL in observations:
            self.moments.update(observations[REAL].reshape(-1, len(self._is_flag)))
            deviation = np.sqrt(self.moments.variance)
            scale = 1 / np.where(deviation > MIN_DEVIATION, deviation, 1.0)
            buffers["shift"] = np.where(self._is_flag, 0.0, self.moments.mean)
            buffers["scale"] = np.where(self._is_flag, 1.0, scale)
        for name, peak in self.peaks.items():
            image = observations[name]
            lowest = 0.0 if image.dtype == np.uint8 else float(image.min())
            self.peaks[name] = max(peak, float(image.max()), -lowest)
        if self.peaks and all(self.peaks.values()):
            buffers["image_scale"] = 1 / np.array([*self.peaks.values()])
        arrays = {name: values.astype(np.float32) for name, values in buffers.items()}
        for name, tensor in upload(arrays, normaliser.scale.device).items():
            normaliser.get_buffer(name).copy_(tensor)

    def state(self) -> dict[str, Any]:
        return {"moments": self.moments.state(), "peaks": self.peaks}

    def restore(self, state: dict[str, Any]) -> None:
        self.moments.restore(state["moments"])
        self.peaks = state["peaks"]


class RewardScale:
    """The deviation of the discounted return, by which rewards are divided."""

    def __init__(self, n_envs: int) -> None:
        self.moments = Moments()
        self.returns = np.zeros(n_envs)

    @property
    def deviation(self) -> float:
        deviation = float(np.sqrt(self.moments.variance))
        return deviation if deviation > MIN_DEVIATION else 1.0

    def scaled(
        self,
        rewards: np.ndarray,
        ended: np.ndarray,
        gamma: float,
        present: np.ndarray | None = None,
    ) -> np.ndarray:
        """Take in rewards and episode ends of shape [T, N], and return the rewards divided."""
        earned = np.concatenate([rewards[::-1], self.returns[None]])
        carried = gamma * np.concatenate([~ended[-2::-1], np.ones((2, ended.shape[1]))])
        seen = discounted_sums(earned, carried)[-2::-1]
        self.returns = seen[-1] * ~ended[-1]
        self.moments.update(seen.ravel() if present is None else seen[present])
        return (rewards / self.deviation).clip(-REWARD_CLIP, REWARD_CLIP)

    def state(self) -> dict[str, Any]:
        return {"moments": self.moments.state(), "returns": self.returns}

    def restore(self, state: dict[str, Any]) -> None:
        self.moments.restore(state["moments"])
        self.returns = state["returns"]
