"""The one warning that a run gets, once it is sure to be failing."""

from samedevice.diagnosis import diagnoses
from samedevice.diagnosis.outcomes import ENOUGH_STEPS, LONG_EPISODE
from samedevice.errors import warn
from samedevice.training.run import Run

# Between two looks the run grows by this much, which keeps their cost far below 1% of its time.
GROWTH = 1.3


class Alarm:
    def __init__(self) -> None:
        self._due, self._has_warned = ENOUGH_STEPS / GROWTH, False

    def check(self, run: Run) -> None:
        steps, total = run.history.steps, run.learner.options.steps
        if self._has_warned or (
            steps < self._due and not (total and steps >= total >= LONG_EPISODE)
        ):
            return
        self._due, evidence = GROWTH * steps, run.evidence()
        evidence.is_over &= bool(total)
        if found := next((each for each in diagnoses(evidence) if each.is_sure), None):
            self._has_warned = True
            warn(f"this run is failing ({found.kind}): {found.message} {found.help}")
