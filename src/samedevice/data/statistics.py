"""Running statistics of observations, rewards and episodes, kept on the host, in float64."""

import re
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any

import numpy as np
from gymnasium import spaces

from samedevice.data.rollout import discounted_sums
from samedevice.envs.base import Episode, mean_info
from samedevice.envs.observations import REAL, ObservationCodec
from samedevice.envs.spaces import Arrays
from samedevice.nn.policy import Normaliser
from samedevice.placement import download, upload

# Keeps an input that never varies from being divided by zero.
MIN_DEVIATION = 1e-8
REWARD_CLIP = 10.0
RECENT_EPISODES = 100
# An outlier is over this, and over this many times the largest value so far. Each raises the limit
# tenfold, which 20 iterations take back.
OUTLIER_RATIO, LEEWAY_DECAY = 1000, 0.05
# A reward that is one may be a true jackpot, and so stays well above the others.
REWARD_OUTLIER_CLIP = 100
# What would break a CSV file's lines or its encoding, or begin a formula where ; ends a cell.
UNSAFE_IN_NAMES = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]|;(?=\s*[=+@-])")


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
        self.count, shape = int(state["count"]), np.shape(self.mean)
        self.mean, self.variance = (
            np.asarray(state[name], np.float64).reshape(shape) for name in ("mean", "variance")
        )


class Outliers:
    """Finds values, in each of C columns, so large that one would swamp a running variance.

    Such a value is clipped to `clip` times the largest ordinary one. If they keep coming they are
    part of the task, and the limit rises. `xp` is NumPy or torch, and `zeros` its [2, C] float64
    array to keep the state in.
    """

    def __init__(self, xp: Any, zeros: Any, clip: float = 1) -> None:
        self._xp, self._columns, self._clip, self.has_begun = xp, zeros, clip, False
        self.peak, self._leeway = zeros  # the largest ordinary size; log10 of the limit's rise
        self._least_peak = 0.0

    def begin(self, rows: Any) -> None:
        """With nothing before them, the first [B, C] rows are held against their geometric mean."""
        xp, sizes = self._xp, abs(rows)
        typical = xp.exp(xp.log(sizes.clip(1)).mean(0))
        self.peak[...] = xp.amax(sizes * (sizes <= OUTLIER_RATIO * typical), 0)
        self.has_begun = True

    def clipped(self, rows: Any) -> tuple[Any, Any]:
        """Return the [B, C] rows, clipped, and which of their values were outliers."""
        xp, sizes = self._xp, abs(rows)
        found = sizes > OUTLIER_RATIO * self.peak.clip(1) * 10**self._leeway
        self.peak[...] = xp.maximum(self.peak, xp.amax(sizes * ~found, 0))
        self._leeway[...] += found.any(0)
        if xp is np and not found.any():
            return rows, found
        bound = self._clip * xp.where(self.peak > 0, self.peak, 1)
        return xp.where(found, xp.sign(rows) * bound, rows), found

    def find(self, rows: np.ndarray) -> tuple[np.ndarray, tuple[int, float] | None]:
        """For the host. Return the rows, clipped, and the first outlier's row and value."""
        if not self.has_begun:
            self.begin(rows)
        # No value can matter while the mean square is ordinary, and this is quick to see.
        if float(np.vdot(rows, rows)) <= rows.size * self._least_peak**2:
            return rows, None
        clipped, found = self.clipped(rows)
        self._least_peak = float(self.peak.min())
        if clipped is rows:
            return rows, None
        row, column = np.argwhere(found)[0]
        return clipped, (int(row), float(rows[row, column]))

    def end_iteration(self) -> None:
        self._leeway[...] = (self._leeway - LEEWAY_DECAY).clip(0)

    def state(self) -> np.ndarray | None:
        columns = self._columns if self._xp is np else download({"": self._columns})[""]
        return columns.copy() if self.has_begun else None

    def restore(self, state: np.ndarray | None) -> None:
        if state is not None:
            columns = state.reshape(self._columns.shape)
            self.has_begun, self._least_peak = True, float(min(columns[0], default=0))
            on_device = self._xp is not np and upload({"": columns}, self._columns.device)
            self._columns[...] = on_device[""] if on_device else columns


def flag_columns(codec: ObservationCodec) -> np.ndarray:
    """Which reals come from a MultiBinary, and so are not standardised."""
    is_flag = np.zeros(codec.widths[REAL], bool)
    for field in codec.fields:
        if isinstance(field.space, spaces.MultiBinary):
            is_flag[field.columns] = True
    return is_flag


class ObservationStatistics:
    """The running statistics from which a `Normaliser`'s buffers are set."""

    def __init__(self, codec: ObservationCodec, buffers: Sequence[str] = ()) -> None:
        """The padding of Unity's `buffers` has to stay 0, so they are not standardised."""
        self.moments = RunningMeanStd(codec.widths[REAL])
        # Some grids declare 0 to 255 and hold 0 to 10, so images are scaled by what is seen.
        self.peaks = {image.array: 0.0 for image in codec.images}
        self._is_flag = flag_columns(codec)
        for field in codec.fields:
            if field.array == REAL and field.path[:1] in [(key,) for key in buffers]:
                self._is_flag[field.columns] = True
        widths = {image.array: 1 for image in codec.images if image.space.dtype != np.uint8}
        widths |= {REAL: codec.widths[REAL]} if codec.widths[REAL] else {}
        self._outliers = {name: Outliers(np, np.zeros((2, n))) for name, n in widths.items()}

    def update(self, observations: Arrays, normaliser: Normaliser) -> tuple[float, float] | None:
        """Take in observations with any leading axes, and set `normaliser` from all seen so far.

        If one held an outlier, return how far into them it came, from 0 to 1, and its value.
        """
        buffers, rows, outlier = {}, {}, None
        for name, outliers in self._outliers.items():
            rows[name], found = outliers.find(observations[name].reshape(-1, len(outliers.peak)))
            outlier = outlier or (found and ((found[0] + 0.5) / len(rows[name]), found[1]))
            outliers.end_iteration()
        if REAL in rows:
            self.moments.update(rows[REAL])
            deviation = np.sqrt(self.moments.variance)
            scale = 1 / np.where(deviation > MIN_DEVIATION, deviation, 1.0)
            buffers["shift"] = np.where(self._is_flag, 0.0, self.moments.mean)
            buffers["scale"] = np.where(self._is_flag, 1.0, scale)
        for name, peak in self.peaks.items():
            image = rows.get(name, observations[name])
            lowest = 0.0 if image.dtype == np.uint8 else float(image.min())
            self.peaks[name] = max(peak, float(image.max()), -lowest)
        if self.peaks and all(self.peaks.values()):
            buffers["image_scale"] = 1 / np.array([*self.peaks.values()])
        arrays = {name: values.astype(np.float32) for name, values in buffers.items()}
        for name, tensor in upload(arrays, normaliser.scale.device).items():
            normaliser.get_buffer(name).copy_(tensor)
        return outlier

    def state(self) -> dict[str, Any]:
        outliers = {name: each.state() for name, each in self._outliers.items()}
        return {"moments": self.moments.state(), "peaks": self.peaks, "outliers": outliers}

    def restore(self, state: dict[str, Any]) -> None:
        self.moments.restore(state["moments"])
        self.peaks = {name: float(state["peaks"][name]) for name in self.peaks}
        for name, outliers in self._outliers.items():
            outliers.restore(state.get("outliers", {}).get(name))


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
        infos = [_info_columns(episode) for episode in episodes if episode.info or episode.returns]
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
        self.steps, self.iterations, self.episodes = map(int, state["counters"][:3])
        self.seconds = float(state["counters"][3])
        self._recent.extend((float(total), int(length)) for total, length in state["recent"])


def _info_columns(episode: Episode) -> dict[str, float]:
    # The prefix also keeps a key such as "=1+1" from being a formula in a spreadsheet.
    last = {f"info/{escaped(name)}": value for name, value in episode.info.items()}
    last |= {f"return/{escaped(team)}": own for team, own in episode.returns.items()}
    return last | {f"info_mean/{escaped(name)}": mean for name, mean in episode.info_mean.items()}


@lru_cache(maxsize=4096)
def escaped(name: str) -> str:
    return UNSAFE_IN_NAMES.sub(lambda found: f"\\u{ord(found[0]):04x}", name)
