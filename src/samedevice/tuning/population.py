"""Running a search on Ray Tune, keeping its trial history, and choosing the best agent."""

import json
import math
import re
import shutil
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray import tune

from samedevice.config.markers import EnvTraits
from samedevice.config.schedules import Clock
from samedevice.config.variables import environment
from samedevice.distributed.session import Session, is_remote, require_free, require_room
from samedevice.envs.stepping.generators import SeededGenerators
from samedevice.errors import EnvError, add_note, warn
from samedevice.evaluation.evaluate import FRESH_SEED
from samedevice.runs.folder import RunFolder
from samedevice.runs.trial_history import Round, TrialHistory
from samedevice.storage.files import retrying
from samedevice.training.requests import traits_of
from samedevice.trust import DamagedError, inside
from samedevice.tuning.schedulers import Config, GivenTrials, first_configs, scheduler_for
from samedevice.tuning.trial import SCORE, START, Job, read_progress, trial_class

FINAL_EPISODES = 20
# The scheduler may still be copying from an older one, and a resume may go back to one.
CHECKPOINTS_KEPT = 4
NAME = "trial-"
TRIAL_NAME = re.compile(NAME + "[0-9]{1,4}")


class Population(tune.Callback):
    def __init__(
        self, job: Job, history: TrialHistory, folder: RunFolder, address: str | None
    ) -> None:
        self._job, self._history, self._folder, self._address = job, history, folder, address
        self._rng = np.random.default_rng(history.options["seed"])
        self._firsts = first_configs(history.space, history.search.population, self._rng)
        for number, config in enumerate(self._firsts):
            config.setdefault("seed", history.options["seed"] + number)

    def __reduce__(self) -> tuple[Any, ...]:
        """Tune pickles its callbacks for a resume of its own, which the history replaces."""
        return tune.Callback, ()

    def run(
        self, callbacks: Sequence[Any], require_effect: Callable[[EnvTraits], None] | None
    ) -> None:
        history = self._history
        # Trials are ranked by their training episodes, and evaluate only if told how often.
        job = self._job if history.options.get("eval_every") else self._job._replace(eval_env=None)
        trial = trial_class(job, remote=is_remote(self._address))
        self._try_out(require_effect)
        if configs := self._remaining():
            if self._folder.is_tuning:  # before Ray's slow start, for what a resume was given
                with self._folder.locked():
                    history.write(self._folder.path)
            with closing(Session(self._address)):
                sized = tune.with_resources(trial, self._resources(len(configs)))
                with self._folder.locked():
                    history.write(self._folder.path)
                    self._fit(sized, configs, callbacks)
        with self._folder.locked():
            if len(history.finished) < history.search.population:
                raise KeyboardInterrupt  # Tune takes Ctrl-C as a wish to stop, and returns
            if configs or history.best_trial is None:
                self._keep_best()

    def _try_out(self, require_effect: Callable[[EnvTraits], None] | None) -> None:
        """Build one trainer before Ray starts, to find the errors that every trial would have."""
        with self._job.trainer(self._firsts[0], None, device="cpu", actor_device=None) as trainer:
            spec, algorithm = trainer._collector.spec, trainer._learner.algorithms[0]
        if require_effect:
            require_effect(traits_of(trainer.agent.policy.spec))
        if spec.is_singleton:
            raise EnvError(
                f"{spec.name} cannot be made twice in a process, which a trial does whenever it "
                "takes over another's weights. Compare separate runs of `samedevice train`."
            )
        batch = algorithm.sampling(Clock(0, None)).steps * spec.num_envs
        least = max(batch, algorithm.iteration_steps)
        if least > 1.25 * self._job.steps_per_round:
            warn(
                f"a round takes at least one iteration of {least:,} steps, so each trial will take "
                f"{least * self._history.search.rounds:,}. Lower rounds, or raise steps."
            )

    def _remaining(self) -> dict[int, Config]:
        """Return each unfinished trial's config, with the checkpoint that it resumes from."""
        history, configs = self._history, {}
        for entry in history.rounds:  # old checkpoints are deleted, and Tune can write over one
            try:
                progress = read_progress(self._checkpoint(entry))
            except DamagedError:
                progress = {}
            if progress.get("round") != entry.round or not TRIAL_NAME.fullmatch(progress["trial"]):
                entry.checkpoint = ""
        history.rewind()
        for trial in sorted({*range(history.search.population)} - {*history.finished}):
            last = history.newest(trial)
            start = last and str(self._checkpoint(history.source_for(last)))
            configs[trial] = (last.config if last else self._firsts[trial]) | {START: start}
        return configs

    def _checkpoint(self, entry: Round) -> Path:
        return inside(self._folder.path, self._folder.path / entry.checkpoint)

    def _resources(self, count: int) -> dict[str, float]:
        """Trials of a synchronous scheduler all run at once, so each keeps its actor."""
        search = self._history.search
        at_once, gpus = count if search.exploits else 1, search.gpus_per_trial
        cores = ray.cluster_resources().get("CPU", 1)
        cpus = search.cpus_per_trial or min(max(100 * cores // at_once / 100, 0.01), 1)
        remedy = "Lower population, gpus_per_trial or cpus_per_trial."
        require_room(at_once, "trials", cpus, gpus, remedy)
        require_free(at_once, "trials", cpus, gpus)
        return {"cpu": cpus, "gpu": gpus}

    def _fit(self, trial: Any, configs: dict[int, Config], callbacks: Sequence[Any]) -> None:
        history, numbers, names = self._history, iter(configs), {}

        def name(new: Any) -> str:
            if new.trial_id not in names:
                names[new.trial_id] = f"{NAME}{next(numbers)}"
            return names[new.trial_id]

        def tried() -> list[Config]:
            return [*self._firsts, *(entry.config for entry in history.rounds)]

        for callback in callbacks if history.search.exploits else ():
            # MLflow's would log them at each exploit, and MLflow refuses a parameter that changes.
            if hasattr(callback, "log_params_on_trial_end"):
                callback.log_params_on_trial_end = True
        home = self._folder.path / "trials"
        search = tune.TuneConfig(
            scheduler=scheduler_for(history.search, history.space, tried, self._rng),
            search_alg=GivenTrials(list(configs.values())),
            num_samples=len(configs),
            reuse_actors=True,
            trial_name_creator=name,
            trial_dirname_creator=name,
        )
        running = tune.RunConfig(
            name=f"part-{1 + len(list(home.glob('part-*')))}",
            storage_path=str(home),
            callbacks=[self, *callbacks],
            verbose=0,
            failure_config=tune.FailureConfig(fail_fast=True),
            checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1, checkpoint_at_end=True),
        )
        keys = dict.fromkeys(next(iter(configs.values())), tune.choice([None]))
        with _tune_settings(int(self._rng.integers(2**32)), len(configs)):
            results = tune.Tuner(
                trial, param_space=keys, tune_config=search, run_config=running
            ).fit()
        for error in results.errors:
            error = getattr(error, "cause", error)
            add_note(error, f"This was in a trial. Resume {self._folder.path} to go on.")
            raise error

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: Config, **info: Any
    ) -> None:
        history, score = self._history, result[SCORE]
        entry = Round(
            trial=_number(trial),
            parent=_number(result["parent"]),
            score=None if math.isnan(score) else score,
            **{name: result[name] for name in ("round", "steps", "options")},
            config=json.loads(result["searched"]),
        )
        history.rounds = sorted([*history.rounds, entry], key=lambda each: (each.round, each.trial))
        if history.options.get("progress", True):
            print(_progress_line(entry, history.search.rounds), file=sys.stderr, flush=True)

    def on_checkpoint(
        self, iteration: int, trials: list[Any], trial: Any, checkpoint: Any, **info: Any
    ) -> None:
        entry, root = self._history.newest(_number(trial)), self._folder.path.resolve()
        assert entry is not None
        entry.checkpoint = Path(checkpoint.path).resolve().relative_to(root).as_posix()
        self._history.write(self._folder.path)
        # Not Tune's `num_to_keep`: under PBT it can give two checkpoints one name, and then
        # fails to delete the second.
        for old in sorted(Path(checkpoint.path).parent.glob("checkpoint_*"))[:-CHECKPOINTS_KEPT]:
            shutil.rmtree(old, ignore_errors=True)

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._history.finished.append(_number(trial))
        self._history.write(self._folder.path)

    def _keep_best(self) -> None:
        """All play the same episodes, since a score from training includes exploration."""
        history, best = self._history, self._folder.path / "best"
        latest = [r for t in range(history.search.population) if (r := history.newest(t))]
        returns = {}
        for last in latest:
            if not last.checkpoint or not (self._checkpoint(last) / "checkpoints").is_dir():
                continue  # it diverged
            placement = {"device": "cpu", "actor_device": None, "workers": 0}
            with self._job.trainer(last.config, self._checkpoint(last), **placement) as trainer:
                score = trainer._run.evaluation.score
                result = score(trainer.agent, FINAL_EPISODES, seed=0)
                returns[last.trial] = result.mean_return, last.steps
                if max(returns, key=returns.__getitem__) == last.trial:
                    shutil.rmtree(best.with_name(".best"), ignore_errors=True)
                    trainer.save(best.with_name(".best"))
                    # On other episodes, since the best of several scores is partly luck.
                    fresh = score(trainer.agent, FINAL_EPISODES, FRESH_SEED)
                    history.best_trial, history.best_return = last.trial, fresh.mean_return
        if returns:
            shutil.rmtree(best, ignore_errors=True)
            retrying(lambda: best.with_name(".best").rename(best))
        history.write(self._folder.path)


def _number(trial: Any) -> int:
    return int(str(trial).removeprefix(NAME))


def _progress_line(entry: Round, rounds: int) -> str:
    score = "-" if entry.score is None else f"{entry.score:.4g}"
    values = (
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in entry.options.items()
        if name != "seed"
    )
    origin = f"  (from trial {entry.parent})" * (entry.parent != entry.trial)
    return (
        f"round {entry.round}/{rounds}  trial {entry.trial}  {entry.steps:,} steps  "
        f"return {score}  {' '.join(values)}{origin}"
    )


@contextmanager
def _tune_settings(seed: int, trials: int) -> Iterator[None]:
    """The schedulers draw from the global generators, which are seeded and then given back."""
    variables = {"TUNE_MAX_PENDING_TRIALS_PG": str(trials), "RAY_AIR_NEW_OUTPUT": "0"}
    variables["TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S"] = "0"
    with SeededGenerators()(seed), environment(variables), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="sklearn|scipy|ray")
        yield
