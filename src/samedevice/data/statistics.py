"""Running statistics of observations, rewards and episodes, kept on the host, in float64."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium import spaces

from samedevice.data.rollout import discounted_sums
from samedevice.envs.base import Episode, mean_info
from samedevice.envs.observations import REAL, ObservationCodec
from samedevice.envs.spaces import Arrays
from samedevice.nn.policy import Normaliser
from samedevice.placement import upload

# Keeps an input that never varies from being divided by zero.
MIN_DEVIATION = 1e-8
REWARD_CLIP = 10.0
RECENT_EPISODES = 100


class RunningMeanStd:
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


def flag_columns(codec: ObservationCodec) -> np.ndarray:
    """Which reals come from a MultiBinary, and so are not standardised."""
    is_flag = np.zeros(codec.widths[REAL], bool)
    for field in codec.fields:
        if isinstance(field.space, spaces.MultiBinary):
            is_flag[field.columns] = True
    return is_flag


class ObservationStatistics:
    """The running statistics from which a `Normaliser`'s buffers are set."""

    def __init__(self, codec: ObservationCodec) -> None:
        self.moments = RunningMeanStd(codec.widths[REAL])
        # Some grids declare 0 to 255 and hold 0 to 10, so images are scaled by what is seen.
        self.peaks = {image.array: 0.0 for image in codec.images}
        self._is_flag = flag_columns(codec)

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
        self.moments = RunningMeanStd()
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
        discounts = gamma * np.concatenate([~ended[-2::-1], np.ones((2, ended.shape[1]))])
        seen = discounted_sums(earned, discounts)[-2::-1]
        self.returns = seen[-1] * ~ended[-1]
        self.moments.update(seen.ravel() if present is None else seen[present])
        return (rewards / self.deviation).clip(-REWARD_CLIP, REWARD_CLIP)

    def state(self) -> dict[str, Any]:
        return {"moments": self.moments.state(), "returns": self.returns}

    def restore(self, state: dict[str, Any]) -> None:
        self.moments.restore(state["moments"])
        self.returns = state["returns"]


class History:
    """A run's counters, and the statistics of its recent episodes."""

    def __init__(self) -> None:
        self.steps = 0
        self.iterations = 0
        self.episodes = 0
        self.seconds = 0.0
        self._recent: deque[tuple[float, int]] = deque(maxlen=RECENT_EPISODES)

    def add(self, steps: int, seconds: float, episodes: Sequence[Episode]) -> dict[str, float]:
        """Count an iteration, and return its metrics."""
        self.steps += steps
        self.iterations += 1
        self.episodes += len(episodes)
        self.seconds += seconds
        self._recent.extend((episode.total_reward, episode.length) for episode in episodes)
        metrics = {
            "steps": self.steps,
            "iteration": self.iterations,
            "episodes": self.episodes,
            "seconds": self.seconds,
            "steps_per_second": steps / seconds,
        }
        if self._recent:
            returns, lengths = zip(*self._recent, strict=True)
            metrics |= {"mean_return": fmean(returns), "mean_length": fmean(lengths)}
        infos = [_info_columns(episode) for episode in episodes if episode.info]
        return metrics | mean_info(infos) if infos else metrics

    def rows(self, episodes: Sequence[Episode]) -> list[dict[str, float]]:
        """Return the log rows of the episodes that were just added."""
        return [
            {
                "episode": number,
                "steps": self.steps,
                "return": episode.total_reward,
                "length": episode.length,
                **_info_columns(episode),
            }
            for number, episode in enumerate(episodes, self.episodes - len(episodes) + 1)
        ]

    def state(self) -> dict[str, Any]:
        counters = self.steps, self.iterations, self.episodes, self.seconds
        return {"counters": counters, "recent": list(self._recent)}

    def restore(self, state: dict[str, Any]) -> None:
        self.steps, self.iterations, self.episodes, self.seconds = state["counters"]
        self._recent.extend(map(tuple, state["recent"]))


def _info_columns(episode: Episode) -> dict[str, float]:
    # The prefix also keeps a key such as "=1+1" from being a formula in a spreadsheet.
    last = {f"info/{name}": value for name, value in episode.info.items()}
    return last | {f"info_mean/{name}": value for name, value in episode.info_mean.items()}
