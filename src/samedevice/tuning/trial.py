"""A trainer as a Ray Tune Trainable."""

import json
import logging
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import ray
from ray import tune

from samedevice.config import references
from samedevice.config.files import Config
from samedevice.config.functions import names_function
from samedevice.config.markers import Fixed, Setup
from samedevice.config.search import options_in
from samedevice.envs.making.factory import EnvFactory, split_wrapper
from samedevice.envs.processes.pickling import CloudpickleWrapper
from samedevice.errors import DivergedError
from samedevice.runs.folder import RunFolder
from samedevice.storage.secrets import holds_secret
from samedevice.training.trainer import Trainer
from samedevice.trust import DamagedError, read_json

SCORE = "score"
START = "start_from"
"""In a config, the checkpoint that a resumed trial begins with."""
TRIAL_FILE = "trial.json"


class Job(NamedTuple):
    """What every trial of a search has in common."""

    trainer_type: type[Trainer]
    factory: EnvFactory
    options: dict[str, Any]
    encoder: Any
    steps_per_round: float
    eval_env: EnvFactory | None = None

    def searched(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return options_in(config, self.trainer_type.algorithm.options_type)

    def trainer(self, config: Mapping[str, Any], run: Path | None, **placement: Any) -> Trainer:
        """Start, or resume `run`. The config overrides all but the options that are fixed."""
        factory, options_type = self.factory, self.trainer_type.algorithm.options_type
        code = {"env_kwargs": factory.kwargs, "wrappers": factory.wrappers, "encoder": self.encoder}
        code["eval_env"] = self.eval_env
        options = self.options | code | self.searched(config) | placement
        factory.register()
        if run is None:
            is_offline = self.trainer_type.algorithm.is_offline
            source = options["replay_from"] if is_offline else factory.source
            return self.trainer_type(source, config=Config(options, {}))
        checkpoint = RunFolder(run).newest(whole=True)
        # Code is taken from the job alone, since a checkpoint may be a stranger's.
        stored, skipped = checkpoint.manifest.options, {"behaviors", *options_type.marked(Setup)}
        stored = {k: v for k, v in stored.items() if k not in skipped and not names_function(v)}
        fixed = {k: v for k, v in stored.items() if k in options_type.marked(Fixed)}
        parsed = options_type.parse(stored | options | fixed)
        factory = EnvFactory(factory.source, parsed.env_kwargs, parsed.wrappers)
        return self.trainer_type._resumed(factory, parsed, checkpoint, None)


def read_progress(checkpoint: Path) -> dict[str, Any]:
    """The round that a checkpoint ended, and the trial that trained it."""
    match read_json(checkpoint, checkpoint / TRIAL_FILE):
        case {"round": int(number), "trial": str(name)}:
            return {"round": number, "trial": name}
    raise DamagedError(f"{checkpoint / TRIAL_FILE} is damaged.")


def trial_class(job: Job, *, remote: bool) -> type["Trial"]:
    what = f"the environment {job.factory.name}, or the encoder,"
    encoder = references.resolved(job.encoder) if remote else job.encoder
    eval_env = job.eval_env and job.eval_env.portable(remote=remote)
    job = job._replace(
        factory=job.factory.portable(remote=remote), encoder=encoder, eval_env=eval_env
    )
    pickled_job = CloudpickleWrapper.of(what, job, remote=remote)
    name, envs = job.trainer_type.__name__, filter(None, (job.factory, job.eval_env))
    if any(holds_secret([dict(env.kwargs), [*map(split_wrapper, env.wrappers)]]) for env in envs):
        # Tune writes the class into the search's folder, but not what is in Ray's object store.
        return tune.with_parameters(type(name, (Trial,), {}), job=pickled_job)
    return type(name, (Trial,), {"pickled_job": pickled_job})


def report_unless_exit(unraisable: Any) -> None:
    """Ray ends an actor by raising SystemExit from a signal, which may land in a finalizer."""
    if unraisable.exc_type is not SystemExit:
        sys.__unraisablehook__(unraisable)


class Trial(tune.Trainable):
    """A checkpoint is a run folder. The trainer is built late, as a checkpoint may replace it."""

    pickled_job: CloudpickleWrapper[Job]

    def setup(self, config: dict[str, Any], job: CloudpickleWrapper[Job] | None = None) -> None:
        self.pickled_job = job or self.pickled_job
        self._job = self.pickled_job.open()
        for name in ("ray.tune", "ray.train"):  # which announce every save and restore
            logging.getLogger(name).setLevel(logging.WARNING)
        if ray.is_initialized() and ray.get_runtime_context().get_actor_id():
            sys.unraisablehook = report_unless_exit
        self.trainer: Trainer | None = None
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.pickled_job.enter()  # Tune has just changed to a folder of its own
        self._config = {k: v for k, v in new_config.items() if k != START}
        self._start: str | None = new_config.get(START)
        self._progress: dict[str, Any] = {"round": 0, "trial": self.trial_name}
        return True

    def step(self) -> dict[str, Any]:
        if self._start:
            self.load_checkpoint(self._start)
        trainer = self.trainer = self.trainer or self._build(None)
        number, total = self._progress["round"] + 1, trainer.options.steps or math.inf
        target = round(number * self._job.steps_per_round)
        metrics, score = self._train(trainer, min(target, total))
        used = trainer.options.model_dump(mode="json", include={*self._job.searched(self._config)})
        result = {"round": number, "parent": self._progress["trial"], "steps": trainer.steps}
        self._progress = {"round": number, "trial": self.trial_name}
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
        """Return the last iteration's metrics, and the round's score."""
        metrics: dict[str, float] = {}
        returns: list[float] = []
        try:
            while not metrics or trainer.steps < target:
                metrics, episodes = trainer._iterate()
                returns += (episode.total_reward for episode in episodes)
        except DivergedError as error:  # one trial that diverges must not end the search
            print(f"warning: {self.trial_name}: {error}", file=sys.stderr)
            self.cleanup()
            return {}, None
        options = trainer.options
        # Each trial has its own lesson or opponent, and an easy one pays more.
        if options.self_play or any(len(lessons) > 1 for lessons in options.curriculum.values()):
            result = trainer._run.evaluation.score(trainer.agent, options.eval_episodes, seed=0)
            return metrics, result.mean_return
        return metrics, fmean(returns) if returns else metrics.get("mean_return")

    def _build(self, run: Path | None) -> Trainer:
        placement: dict[str, Any] = {"progress": False}
        if (self._job.options | self._config).get("device", "auto") == "auto":
            placement["device"] = "cuda" if ray.is_initialized() and ray.get_gpu_ids() else "cpu"
        return self._job.trainer(self._config, run, **placement)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        if self.trainer:
            self.trainer.save(checkpoint_dir)
        Path(checkpoint_dir, TRIAL_FILE).write_text(json.dumps(self._progress))

    def load_checkpoint(self, checkpoint: Any) -> None:
        self.cleanup()
        self._start, self._progress = None, read_progress(Path(checkpoint))
        if Path(checkpoint, "checkpoints").is_dir():  # a trial that diverged begins again
            self.trainer = self._build(Path(checkpoint))

    def cleanup(self) -> None:
        if self.trainer:
            self.trainer.close()
        self.trainer = None
