"""The one warning that a run gets, once it is sure to be failing."""

from samedevice.diagnosis import diagnoses
from samedevice.diagnosis.outcomes import ENOUGH_STEPS, LONG_EPISODE
from samedevice.errors import warn
from samedevice.training.run import Run

# Between two looks the run grows by this much, which keeps their cost far below 1% of its time.
GROWTH = 1.3


class Alarm:
    def __init__(self) -> None:
        self._steps, self._has_warned = 0, False
        """Those at the last look."""

    def check(self, run: Run) -> None:
        steps, total = run.history.steps, run.learner.options.steps or 0
        has_ended = max(self._steps, LONG_EPISODE - 1) < total <= steps
        if self._has_warned or not (has_ended or steps >= max(GROWTH * self._steps, ENOUGH_STEPS)):
            return
        self._steps, evidence = steps, run.evidence()
        evidence.is_over = has_ended
        if found := next((each for each in diagnoses(evidence) if each.is_sure), None):
            self._has_warned = True
            warn(f"this run is failing ({found.kind}): {found.message} {found.help}")
