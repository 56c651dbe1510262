"""One iteration, wherever the collector and the learner do their work."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from samedevice.algorithms.learnable import Clock
from samedevice.config import Options
from samedevice.data.rollout import Rollout
from samedevice.envs.episodes import Episode
from samedevice.errors import DivergedError
from samedevice.training.collector import Collector, LocalCollector
from samedevice.training.learner import Learner


class Iteration(NamedTuple):
    steps: int
    episodes: list[Episode]
    metrics: dict[str, float]


class Engine:
    """Knows nothing of files, callbacks or displays."""

    def __init__(self, collector: Collector, learner: Learner) -> None:
        self.collector, self.learner = collector, learner
        self.needs_new_episodes = False
        self._thread = None
        if learner.options.threaded:
            self._thread = ThreadPoolExecutor(1, "samedevice-collector")
        layout = collector.spec
        self._can_interleave = not (
            self._thread or learner.options.learners > 1 or layout.is_team or layout.is_vector
        )
        self._ahead: Rollout | None = None
        """What the thread collected during the last update."""

    def set_options(self, options: Options) -> None:
        self.learner.set_options(options)
        self.collector.set_options(options)

    def iterate(self, steps: int, total: int | None) -> Iteration:
        """Collect and learn, from step `steps`."""
        learner, clock, episodes, lags = self.learner, Clock(steps, total), [], []
        if self.needs_new_episodes:
            self._ahead = None
            self.collector.restart()
        self.needs_new_episodes = True  # stays so if an exception breaks the iteration off
        with learner.working(steps):
            learner.begin_iteration(clock)
            while clock.steps - steps < learner.algorithms[0].iteration_steps:
                lags.append(self._ahead is not None)
                rollout, self._ahead = self._ahead, None
                if rollout is None:
                    rollout = self._collect(clock)
                after = Clock(clock.steps + rollout.steps, total)
                self._update(rollout, clock, after)
                episodes += rollout.episodes
                clock = after
            metrics = learner.end_iteration(clock)
        self.needs_new_episodes = False
        if broken := [name for name, value in metrics.items() if not np.isfinite(value)]:
            raise DivergedError(f"{broken[0]} is {metrics[broken[0]]} at step {clock.steps:,}")
        if self._thread:
            metrics["policy_lag"] = sum(lags) / len(lags)
        return Iteration(clock.steps - steps, episodes, metrics)

    def _collect(self, clock: Clock) -> Rollout:
        collector, learner = self.collector, self.learner
        collector.catch_up()
        if isinstance(collector, LocalCollector) and self._can_interleave:
            both = learner.algorithms[0].interleaved(clock)
            if both:
                return collector.collect(*both)
        return collector.collect(learner.sampling(clock))

    def _update(self, rollout: Rollout, clock: Clock, after: Clock) -> None:
        """With a thread, collect the next rollout meanwhile, with the weights from before.

        The two meet after every update. So the lag is never more than one update, no result
        depends on timing, and nothing runs between iterations.
        """
        if self._thread is None:
            self.learner.update(rollout, clock)
            return
        self.collector.catch_up()
        collecting = self._thread.submit(self.collector.collect, self.learner.sampling(after))
        try:
            self.learner.update(rollout, clock)
        finally:
            wait([collecting])
        self._ahead = collecting.result()

    def state(self) -> dict[str, Any]:
        return {
            **self.learner.state(),
            "collector": self.collector.state(),
            "ahead": self._ahead and self._ahead.state(),
        }

    def restore_ahead(self, state: dict[str, Any]) -> None:
        self._ahead = state["ahead"] and Rollout.from_state(state["ahead"])

    def close(self) -> None:
        with ExitStack() as closing:
            closing.callback(self.learner.close)
            closing.callback(self.collector.close)
            if self._thread:
                self._thread.shutdown(wait=False)
