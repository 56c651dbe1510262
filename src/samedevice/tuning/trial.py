"""A trainer as a Ray Tune Trainable."""

import json
import logging
import math
import sys
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import ray
from ray import tune

from samedevice.envs.pickling import CloudpickleWrapper
from samedevice.errors import DivergedError
from samedevice.trainer import Trainer
from samedevice.tuning.job import Job

SCORE = "score"
START = "start_from"
"""In a config, the checkpoint that a resumed trial begins with."""
NOTES = "trial.json"


def trial_class(job: Job, *, abroad: bool) -> type["Trial"]:
    what = f"the environment {job.factory.name}, or the encoder,"
    parcel = CloudpickleWrapper.of(what, job.portable(abroad=abroad), abroad=abroad)
    return type(job.trainer_type.__name__, (Trial,), {"parcel": parcel})


class Trial(tune.Trainable):
    """A checkpoint is a run folder. The trainer is built late, since one may replace it."""

    parcel: ClassVar[CloudpickleWrapper[Job]]

    def setup(self, config: dict[str, Any]) -> None:
        self._job = self.parcel.open()
        for name in ("ray.tune", "ray.train"):  # which announce every save and restore
            logging.getLogger(name).setLevel(logging.WARNING)
        self.trainer: Trainer | None = None
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.parcel.enter()  # Tune has just changed to a folder of its own
        self._config = {k: v for k, v in new_config.items() if k != START}
        self._start: str | None = new_config.get(START)
        self._notes: dict[str, Any] = {"round": 0, "trial": self.trial_name}
        return True

    def step(self) -> dict[str, Any]:
        if self._start:
            self.load_checkpoint(self._start)
        trainer = self.trainer = self.trainer or self._build(None)
        number, total = self._notes["round"] + 1, trainer.options.steps or math.inf
        target = round(number * self._job.steps_per_round)
        metrics, score = self._train(trainer, min(target, total))
        used = trainer.options.model_dump(mode="json", include={*self._job.searched(self._config)})
        result = {"round": number, "parent": self._notes["trial"], "steps": trainer.steps}
        self._notes = {"round": number, "trial": self.trial_name}
        return {
            "mean_return": math.nan,
            **metrics,
            **result,
            SCORE: math.nan if score is None else score,
            "diverged": self.trainer is None,
            "options": used,
            # Tune's own "config" may be the next round's by the time a callback reads it.
            "searched": json.dumps(self._config, default=str),
            "done": target >= total,
        }

    def _train(self, trainer: Trainer, target: float) -> tuple[dict[str, float], float | None]:
        """Return the last iteration's metrics, and the mean return of this round's episodes."""
        metrics: dict[str, float] = {}
        returns: list[float] = []
        try:
            while not metrics or trainer.steps < target:
                metrics, episodes = trainer._iterate()
                returns += (episode.total_reward for episode in episodes)
        except DivergedError as error:  # one trial's bad luck must not end the search
            print(f"warning: {self.trial_name}: {error}", file=sys.stderr)
            self.cleanup()
            return {}, None
        return metrics, fmean(returns) if returns else metrics.get("mean_return")

    def _build(self, run: Path | None) -> Trainer:
        placed: dict[str, Any] = {"progress": False}
        if (self._job.options | self._config).get("device", "auto") == "auto":
            placed["device"] = "cuda" if ray.is_initialized() and ray.get_gpu_ids() else "cpu"
        return self._job.trainer(self._config, run, **placed)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        if self.trainer:
            self.trainer.save(checkpoint_dir)
        Path(checkpoint_dir, NOTES).write_text(json.dumps(self._notes))

    def load_checkpoint(self, checkpoint: Any) -> None:
        self.cleanup()
        self._start, self._notes = None, json.loads(Path(checkpoint, NOTES).read_bytes())
        if Path(checkpoint, "checkpoints").is_dir():  # a trial that diverged begins again
            self.trainer = self._build(Path(checkpoint))

    def cleanup(self) -> None:
        if self.trainer:
            self.trainer.close()
        self.trainer = None
