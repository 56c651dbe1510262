"""The one training loop: collect, transform, update, log."""

import math
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from typing_extensions import Self

from samedevice.algorithms.base import Algorithm
from samedevice.collect.thread import CollectorThread
from samedevice.config import Options
from samedevice.config.markers import Setup, Size
from samedevice.config.schedules import Clock
from samedevice.config.values import RAMP
from samedevice.diagnosis.log import ENV_SHARE
from samedevice.envs.base import Episode
from samedevice.envs.making.factory import NO_ENV, EnvFactory
from samedevice.envs.processes.calls import Call, call_envs
from samedevice.envs.stepping.generators import SeededGenerators
from samedevice.errors import (
    DivergedError,
    LearnerLost,
    MissingAttribute,
    OptionError,
    add_note,
    warn,
)
from samedevice.integrations.formats import configured, naming_lines
from samedevice.runs.checkpoint import Checkpoint
from samedevice.runs.folder import RunFolder
from samedevice.runs.rerun import move_aside, replaces_a_run
from samedevice.training.alarm import Alarm
from samedevice.training.assembly import describe_run
from samedevice.training.callbacks import Metrics, ProgressDisplay, as_callbacks
from samedevice.training.curriculum import lesson_metrics
from samedevice.training.interrupts import asks_to_stop, deferred_interrupts
from samedevice.training.logbook import Logbook
from samedevice.training.remedies import with_remedies
from samedevice.training.requests import require_effect_of_change, traits_of, with_dataset
from samedevice.training.run import Run
from samedevice.training.signatures import show_options
from samedevice.training.stopping import early_stops
from samedevice.training.warm_start import starting_options


class Trainer:
    """Trains one agent. A subclass names the algorithm.

    `env` is a Gymnasium id, an environment class or factory, its name as `module:Name` or
    `file.py:Name`, or an instance. It may be a PettingZoo or a vector environment.
    `samedevice train ALGO --help` lists the options.
    """

    algorithm: ClassVar[type[Algorithm]]

    if not TYPE_CHECKING:
        predict = MissingAttribute(
            "Write trainer.agent.act(obs), which returns the greedy action alone."
        )
        load = MissingAttribute(
            "Write sd.load(path) for an agent, sd.resume(path) or sd.import_sb3(...)."
        )

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        show_options(cls)

    @with_remedies
    def __init__(self, env: Any, **options: Any) -> None:
        if self.algorithm.is_offline:
            env, options = NO_ENV, with_dataset(type(self), env, options)
        name = env if isinstance(env, str) else EnvFactory(env).name
        config = configured(options, self.algorithm.name, name)
        with naming_lines(config.where):
            parsed, warm_start = starting_options(self.algorithm, config.options)
            parsed.require_effect(config.requested)
            folder = None if parsed.out is None else RunFolder(parsed.out)
            if folder and not replaces_a_run(folder, parsed.rerun):
                folder.require_unused()
            if env is NO_ENV and (own := parsed.eval_env) is not None:
                env = own.source if isinstance(own, EnvFactory) else own
            factory = EnvFactory(env, parsed.env_kwargs, parsed.wrappers)
            self._begin(run := Run(self.algorithm, factory, parsed, folder))
            with run.closed_on_failure():
                self.options.require_effect(config.requested, traits_of(self._learner.policy.spec))
                if warm_start:
                    warm_start.apply(self._learner)
                if warm_start and parsed.self_play:  # snapshot the opponent after loading
                    self._collector.attach(self._learner.policy, self.options)
                if folder and replaces_a_run(folder, parsed.rerun):  # only once all else has worked
                    move_aside(folder.path)

    @classmethod
    def _resumed(
        cls, factory: EnvFactory, options: Options, checkpoint: Checkpoint, folder: RunFolder | None
    ) -> Self:
        """Continue from `checkpoint`, writing in `folder`."""
        trainer = cls.__new__(cls)
        with checkpoint.blamed():
            state = checkpoint.state()
        run = Run.shaped_for(checkpoint, state, cls.algorithm, factory, options, folder)
        trainer._begin(run)
        with run.closed_on_failure():
            run.restore(checkpoint, state, trainer._seeding)
        return trainer

    def _begin(self, run: Run) -> None:
        self._run, self._collector, self._learner = run, run.collector, run.learner
        self._seeded, self._logbook = SeededGenerators(), Logbook()
        self._alarm = Alarm()
        self._thread: CollectorThread | None = None
        if self.options.threaded:
            self._thread = CollectorThread(run.collector, self.device)
            run.closing.callback(self._thread.close)
        run.closing.callback(self._logbook.close)
        self.agent: Any = run.agent
        """The `Agent` or `TeamAgent` being trained. It shares the trainer's weights."""

    def _seeding(self) -> AbstractContextManager[None]:
        """Have the global generators follow from the seed and the step."""
        if self._collector.spec.is_builtin:
            return nullcontext()
        return self._seeded(self.options.seed or 0, self.steps)

    @contextmanager
    def _saved_when_stopped(self, interrupts: Sequence[int] = ()) -> Iterator[None]:
        """Save before an exit or a closed pipe ends the run, unless a second signal caused it."""
        try:
            yield
        except BaseException as error:
            is_urgent = interrupts and isinstance(error, SystemExit)
            logger = self._run.logger
            is_unsaved = logger and self.steps != (logger.saved_steps or 0)
            if asks_to_stop(error) and is_unsaved and not is_urgent:
                self.save()
            raise

    @property
    def options(self) -> Options:
        """The options in force. Change them with `set`."""
        return self._learner.options

    @property
    def steps(self) -> int:
        """Environment steps taken in the whole run."""
        return self._run.history.steps

    @property
    def device(self) -> torch.device:
        """Where it learns."""
        return self._learner.placement.device

    def __repr__(self) -> str:
        return describe_run(type(self).__name__, self._collector, self._learner)

    def set(self, **options: Any) -> None:
        """Change options. They hold from the next gradient step."""
        if refused := sorted(options.keys() & self.options.marked(Setup)):
            raise OptionError(
                f"{refused[0]} cannot be set on a trainer. Save it and use sd.resume."
            )
        new = self.options.changed(options)
        require_effect_of_change(self.options, new, options, self._learner.policy.spec)
        self._run.set_options(new, is_resized=bool(options.keys() & new.marked(Size)))

    def call_envs(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Call a method of each training environment, or read an attribute. Return the results."""
        results = call_envs(self._collector, call := Call(name, arguments, keywords))
        if goal_reward := self._learner.algorithms[0].goal_reward:
            call(goal_reward.copies)
        return results

    def log(self, name: str, value: float) -> None:
        """Log a number of your own at the current step, beside the last iteration's metrics."""
        self._logbook.log(name, value, self._run.logger)

    @with_remedies
    def learn(self, steps: int | str | None = None, callback: Any = None) -> Self:
        """Train until `self.steps`, the run's total, reaches `steps`, in whole iterations.

        `callback` is an `sd.Callback`, a function of (trainer, metrics), or a list of those.
        Ctrl-C, SIGTERM and SIGHUP take effect once the iteration is over and saved.
        """
        if steps is not None:
            self.set(steps=steps)
        if self.options.steps is None:
            raise OptionError("say how long to train, as in learn(100_000).")
        callbacks = early_stops(self.options, bool(self._run.evaluation.interval))
        callbacks += as_callbacks(callback)
        if self.steps >= self.options.steps:
            warn(
                f"learn({self.options.steps:,}) has nothing to do: that is the run's total, and it "
                f"is at step {self.steps:,}. To train on, call learn(trainer.steps + 10_000)."
            )
        if self.options.progress:
            callbacks.insert(0, ProgressDisplay(self.options.steps))
        with deferred_interrupts() as interrupts, self._run.writing(), ExitStack() as endings:
            endings.enter_context(self._saved_when_stopped(interrupts))
            endings.callback(self._logbook.flush)
            for each in callbacks:
                each.on_start(self)
                endings.callback(each.on_end, self)
            going = True
            while going and not interrupts and self.steps < (self.options.steps or 0):
                metrics, episodes = self._iterate(interrupts)
                if not metrics:
                    break
                for each in callbacks:
                    for episode in episodes:
                        each.on_episode(self, episode)
                    verdict = each.on_iteration(self, metrics)
                    going = going and (verdict is None or bool(verdict))
            if (logger := self._run.logger) and logger.saved_steps != self.steps:
                self._run.checkpoint(logger)
        return self

    def step(self) -> Metrics:
        """Run one iteration, and return its metrics."""
        total, rate = self.options.steps, self.options.learning_rate
        if total and self.steps >= total and isinstance(rate, str) and not RAMP.fullmatch(rate):
            warn(
                f"the run is past its {total:,} steps, so learning_rate={rate!r} stays at 1% of "
                "its start. Set a larger `steps`, or a constant learning_rate."
            )
        with self._saved_when_stopped():
            return self._iterate()[0]

    def _iterate(self, interrupts: Sequence[int] = ()) -> tuple[Metrics, list[Episode]]:
        """There are no metrics if a learner was lost and an interrupt rules out another try."""
        run = self._run
        logger, before, result = run.logger, self.steps, None
        if self._logbook.tracking != self._learner.options.track:
            self._logbook.track(self.options.track, run.manifest(), logger)
        with run.first_checkpoint(logger) if logger else nullcontext():
            began = time.perf_counter()
            with suppress(LearnerLost) if logger else nullcontext(), self._seeding():
                result = self._collect_and_learn()
        if result is None:
            assert logger
            run.roll_back(logger.folder, self._seeding)
            return ({}, []) if interrupts else self._iterate(interrupts)
        taken, episodes, learned = result
        seconds, in_env = time.perf_counter() - began, self._collector.take_env_seconds()
        metrics = run.history.add(taken, seconds, episodes) | learned
        timed = {ENV_SHARE: in_env / seconds} if in_env else None
        if self.options.curriculum:
            metrics |= self._follow_curriculum(episodes)
        is_due = logger and logger.is_due(before, self.steps, self.options.checkpoint_every)
        try:
            every, total = run.evaluation.interval, self.options.steps or 0
            if every and (self.steps // every > before // every or before < total <= self.steps):
                run.evaluation.mean_length = metrics.get("mean_length", 0.0)
                metrics |= self._evaluate()
        except Exception as error:
            add_note(error, "This was in a periodic evaluation, which eval_every=0 turns off.")
            is_due = True  # the training itself is sound
            raise
        finally:
            run.log.add(metrics | timed if timed else metrics, [e.total_reward for e in episodes])
            self._logbook.latest = metrics
            if self._logbook.waiting or self._logbook.tracking:
                self._logbook.add(metrics)
            if logger:
                logger.log(metrics, run.history.rows(episodes))
                if is_due:
                    run.checkpoint(logger)
        self._alarm.check(run)
        return metrics, episodes

    def _follow_curriculum(self, episodes: list[Episode]) -> Metrics:
        options = self.options
        if reached := self._run.progression.reached(options, episodes, self.steps):
            self.set(lesson=options.lesson | reached)
            ended = (options.curriculum[k][options.lesson.get(k, 0) : reached[k]] for k in reached)
            if any(lesson.require_reset for lessons in ended for lesson in lessons):
                self._collector.restart()
        return lesson_metrics(self.options)

    def _collect_and_learn(self) -> tuple[int, list[Episode], Metrics]:
        """One iteration. Return its steps, its episodes and the learner's metrics."""
        run, collector, learner = self._run, self._collector, self._learner
        algorithm = learner.algorithms[0]
        run.recover_episodes()
        run.is_broken_off = True  # stays so if an exception breaks the iteration off
        start = clock = Clock(self.steps, self.options.steps)
        episodes, lags = [], []
        with learner.working(start.steps, acts_on_gpu=collector.place.startswith("cuda")):
            collector.begin_iteration()
            learner.begin_iteration(clock)
            while clock.steps - start.steps < algorithm.iteration_steps:
                lags.append(run.ahead is not None)
                rollout, run.ahead = run.ahead, None
                if rollout is None:
                    collector.prepare(sampling := algorithm.sampling(clock))
                    rollout = collector.collect(sampling)
                after = Clock(clock.steps + rollout.steps, clock.total)
                if self._thread:
                    update = partial(learner.update, rollout, clock)
                    run.ahead = self._thread.collect_during(update, algorithm.sampling(after))
                else:
                    learner.update(rollout, clock)
                episodes += rollout.episodes
                clock = after
            further, padding, acted = collector.end_iteration()
            metrics = learner.end_iteration(clock)
        run.is_broken_off = False
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise DivergedError(f"{broken[0]} is {metrics[broken[0]]} at step {clock.steps:,}")
        lag = {"policy_lag": sum(lags) / len(lags)} if self._thread else {}
        metrics |= acted | lag
        return clock.steps - start.steps - padding, episodes + further, metrics

    def _evaluate(self) -> Metrics:
        if (result := self._run.evaluation.run(self.agent)) is None:
            return {}
        self._run.keep_if_best(result.mean_return)
        return {"eval_return": result.mean_return}

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write a checkpoint, for `sd.load` and `sd.resume`, in `path` or the run's own folder."""
        return self._run.save(path)

    def close(self) -> None:
        """Close the environments and processes, and let another process write the run."""
        self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
