"""What the rules read: a run's setup, its log, and how its returns compare."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from samedevice.diagnosis.log import RETURN, Log, Point, Tally
from samedevice.nn.spec import AnySpec

# A level of return is that of at least so many episodes, and the last one of this part of the run.
EPISODES, LAST_PART = 10, 0.1
# Differences, in standard errors, that count as a gain, and as beyond doubt.
GAIN, CERTAIN = 2.5, 4.0
# A gain below this many deviations of a return is none, however many episodes show it.
LEAST_EFFECT = 0.1


@dataclass(frozen=True)
class Diagnosis:
    """A reason why a run fails."""

    kind: str
    """Its name, such as "no-reward"."""
    message: str
    """The evidence."""
    help: str
    """What to change."""
    is_sure: bool = field(default=False, repr=False)
    """Whether training on is unlikely to mend it."""

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}\n  help: {self.help}"


def exceeds(high: Tally, low: Tally, errors: float) -> bool:
    """By Welch's t. A few numbers may agree by chance, and so take the larger variance."""
    widest = max(high.variance, low.variance)
    variances = ((t.variance if t.size >= EPISODES / 2 else widest) / t.size for t in (high, low))
    return high.mean - low.mean > errors * math.sqrt(sum(variances))


def since(points: Sequence[Point], steps: float) -> Tally:
    return Tally.joined(point.tally for point in points if point.steps > steps)


class Evidence:
    def __init__(self, log: Log, spec: AnySpec, options: Mapping[str, Any], is_over: bool) -> None:
        self.log, self.spec, self.options, self.is_over = log, spec, options, is_over
        self.steps, self.series = log.steps, log.series()
        self.n_envs = options.get("n_envs") or 1
        self.steps_per_env = log.steps // self.n_envs
        # Sub-environments begin together, so their short episodes end before their long ones.
        self._enough = max(EPISODES, self.n_envs)
        self.returns = self.series.get(RETURN, [])
        self.untrained = log.untrained
        is_cloned = "bc" in (options.get("imitation") or "")
        has_head_start = is_cloned or options.get("init_from") or options.get("replay_from")
        self.began_at_random = log.is_whole and not has_head_start
        has_played = any(name.endswith("nonzero_rewards") for name in self.series)
        self.is_offline = bool(options.get("replay_from")) and not has_played
        is_game = getattr(spec, "takes_turns", False) or options.get("teams")
        self.has_one_task = not (is_game or options.get("self_play") or options.get("curriculum"))
        """Whether returns can be compared over time."""

    @cached_property
    def is_unrewarded(self) -> bool:
        logged = [each for name, each in self.series.items() if name.endswith("nonzero_rewards")]
        every = Tally.joined(point.tally for points in logged or [self.returns] for point in points)
        is_zero = every.mean == 0 and not every.variance
        return is_zero and self.log.is_whole and not self.options.get("imitation")

    @cached_property
    def levels(self) -> list[Point]:
        """The returns, in groups of enough episodes to tell a level."""
        levels, group = [], Tally()
        for steps, tally in self.returns:
            if (group := Tally.joined([group, tally])).size >= self._enough:
                levels.append(Point(steps, group))
                group = Tally()
        return levels

    @cached_property
    def last(self) -> Tally:
        """The returns of the run's last part, or of its last few episodes."""
        last = Tally()
        most = sum(point.tally.size for point in self.returns) - self.untrained.size
        for steps, tally in reversed(self.returns):
            is_enough = (
                last.size >= min(self._enough, most / 2) and steps < (1 - LAST_PART) * self.steps
            )
            if is_enough or last.size + tally.size > most:
                break
            last = Tally.joined([last, tally])
        return last

    def gains(self, returns: Tally, errors: float = GAIN) -> bool:
        """Whether they are better than the untrained policy's."""
        first = self.untrained
        deviation = math.sqrt(min(first.variance, returns.variance))
        is_large = returns.mean - first.mean > LEAST_EFFECT * deviation
        return is_large and exceeds(returns, first, errors)

    @cached_property
    def is_like_random(self) -> bool:
        """Exploration may hide what a greedy evaluation shows, unless it is the policy's own."""
        if not (self.has_one_task and self.began_at_random and self.last.size >= 3):
            return False
        evaluations = self.series.get("eval_return")
        if evaluations and self.spec.members[0].head != "stochastic":
            episodes = self.options.get("eval_episodes", 1)
            greedy = Tally(episodes, evaluations[-1].tally.mean, self.last.variance)
            if not self.options.get("eval_env") and self.gains(greedy, CERTAIN):
                return False
        # If the last were random play too, the few first would vary no more than they do.
        first, last = self.untrained, self.last
        is_large = last.mean - first.mean > math.sqrt(first.variance) / 2
        alike = first._replace(variance=last.variance)
        return not (self.gains(last) or (is_large and exceeds(last, alike, CERTAIN)))

    @cached_property
    def is_bandit(self) -> bool:
        """Whether most episodes are single steps."""
        return since(self.returns, 0).size > self.steps / 2

    def halfway_to(self, returns: Tally) -> float:
        """The return that has half of their gain."""
        gain = returns.mean - self.untrained.mean if self.began_at_random else abs(returns.mean)
        return returns.mean - gain / 2

    @cached_property
    def lost_peak(self) -> Point | None:
        """The best level, if the last returns are surely below it."""
        if not (self.has_one_task and self.levels and self.last.size):
            return None
        peak = max(self.levels, key=lambda level: level.tally.mean)
        return peak if exceeds(peak.tally, self.last, CERTAIN) else None

    @cached_property
    def collapse(self) -> tuple[Point, int] | None:
        """The best level, and the step by which over half of its gain was lost for good."""
        peak = self.lost_peak
        if not peak or (self.began_at_random and not self.gains(peak.tally, CERTAIN)):
            return None
        if self.last.mean >= (halfway := self.halfway_to(peak.tally)):
            return None
        held = max(level.steps for level in self.levels if level.tally.mean >= halfway)
        return peak, next((steps for steps, _ in self.levels if steps > held), self.steps)

    @cached_property
    def fails(self) -> bool:
        """Much that is a cause in a run that fails is normal in one that has mastered its task."""
        return self.is_unrewarded or self.is_like_random or bool(self.collapse)
