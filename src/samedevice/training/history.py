"""A run's counters, and the metrics of its episodes."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from samedevice.envs.episodes import Episode, mean_info

RECENT_EPISODES = 100


class History:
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
        return metrics | mean_info([_info_columns(episode) for episode in episodes])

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
