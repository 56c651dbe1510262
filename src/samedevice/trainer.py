"""The one training loop: collect, transform, update, log."""

import math
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from typing_extensions import Self

from samedevice.algorithms.base import Algorithm
from samedevice.algorithms.dqn import DQNAlgorithm
from samedevice.algorithms.poca import POCAAlgorithm
from samedevice.algorithms.ppo import PPOAlgorithm
from samedevice.algorithms.sac import SACAlgorithm
from samedevice.algorithms.td3 import TD3Algorithm
from samedevice.algorithms.tqc import TQCAlgorithm
from samedevice.algorithms.trainable import Clock
from samedevice.assembly import assemble, describe_run, warn_if_inexact
from samedevice.config import Options, references
from samedevice.config.common import NOT_PLAIN, PLACEMENT_AND_CODE
from samedevice.config.curriculum import last_parameters
from samedevice.config.formats import configured, naming_lines
from samedevice.config.values import RAMP
from samedevice.curriculum import Progression, lesson_metrics
from samedevice.data.rollout import Rollout
from samedevice.data.statistics import History
from samedevice.envs.base import Episode
from samedevice.envs.calls import Call, call_envs
from samedevice.envs.factory import EnvFactory
from samedevice.envs.generators import SeededGenerators
from samedevice.envs.spaces import Arrays
from samedevice.envs.stored import StoredEnv
from samedevice.errors import (
    DivergedError,
    EnvError,
    LearnerLost,
    OptionError,
    RunError,
    add_note,
    warn,
)
from samedevice.evaluation.lending import Lender
from samedevice.evaluation.periodic import PeriodicEvaluation
from samedevice.evaluation.source import EnvSource
from samedevice.learner import stored_demonstrations
from samedevice.nn.agent import EXPLORATION_RATE, agent_for
from samedevice.nn.spec import AnySpec
from samedevice.origin import origin_of, reward_scales
from samedevice.remedies import with_remedies
from samedevice.room import SIZES, require_room_for_data
from samedevice.runs.callbacks import Metrics, ProgressDisplay, as_callbacks
from samedevice.runs.checkpoint import Checkpoint, Manifest, class_name
from samedevice.runs.folder import RunFolder
from samedevice.runs.interrupts import asks_to_stop, deferred_interrupts
from samedevice.runs.logbook import Logbook
from samedevice.runs.logger import RunLogger
from samedevice.runs.migration import upgrade_state
from samedevice.runs.rerun import move_aside, replaces_a_run
from samedevice.runs.stopping import early_stops
from samedevice.signatures import show_options
from samedevice.warm_start import starting_options


class Trainer:
    """Trains one agent. A subclass names the algorithm.

    `env` is a Gymnasium id, an environment class or factory, its name as `module:Name` or
    `file.py:Name`, or an instance. It may be a PettingZoo or a vector environment.
    `samedevice train ALGO --help` lists the options.
    """

    algorithm: ClassVar[type[Algorithm]]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        show_options(cls)

    @with_remedies
    def __init__(self, env: Any, **options: Any) -> None:
        name = env if isinstance(env, str) else EnvFactory(env).name
        config = configured(options, self.algorithm.name, name)
        with naming_lines(config.where):
            parsed, warm_start = starting_options(self.algorithm, config.options)
            folder = None if parsed.out is None else RunFolder(parsed.out)
            self._logger: RunLogger | None = RunLogger(folder) if folder else None
            if folder and not replaces_a_run(folder, parsed.rerun):
                folder.require_unused()
            self._assemble(EnvFactory(env, parsed.env_kwargs, parsed.wrappers), parsed, None)
            with self._closed_on_failure():
                if warm_start:
                    warm_start.apply(self._learner)
                if warm_start and parsed.self_play:  # whose first snapshot has to be of these
                    self._collector.attach(self._learner.policy, self.options)
                if folder and replaces_a_run(folder, parsed.rerun):  # only once all else has worked
                    move_aside(folder.path)

    def _assemble(
        self, factory: EnvFactory, options: Options, stored: tuple[AnySpec, list[Any]] | None
    ) -> None:
        if options.seed is None:
            options = options.model_copy(update={"seed": secrets.randbelow(2**31)})
        parameters = last_parameters(options.curriculum)
        factory = replace(factory, atari=options.atari, parameters=parameters)
        self._progression = Progression()
        self._factory, self._run_id, self._history = factory, secrets.token_hex(8), History()
        self._collector, self._learner = assemble(self.algorithm, factory, options, stored)
        self._closing = ExitStack()
        self._closing.callback(self._learner.close)
        self._closing.callback(self._collector.close)
        self._lender, self._seeded = Lender(self._collector), SeededGenerators()
        self._closing.callback(self._lender.close)
        self._needs_new_episodes = False
        self._ahead: Rollout | None = None  # what the thread collected during the last update
        self._thread = ThreadPoolExecutor(1, "samedevice-collector") if options.threaded else None
        if self._thread:
            self._closing.callback(self._thread.shutdown, wait=False)
        with self._closed_on_failure():
            if options.autoreset and not self._collector.spec.is_vector and not options.eval_env:
                raise OptionError(
                    f"autoreset is for a vector environment, which {self._collector.spec.name} is "
                    "not. Leave it out.",
                    "autoreset",
                )
            vector_env = getattr(getattr(self._collector, "envs", None), "made", None)
            self._evaluation = PeriodicEvaluation(
                factory, vector_env, self._lender, self._learner.policy, options
            )
        self._closing.callback(self._evaluation.close)
        self._logbook = Logbook()
        self._closing.callback(self._logbook.close)
        self.agent: Any = self._new_agent()
        """The `Agent` or `TeamAgent` being trained. It shares the trainer's weights."""

    def _new_agent(self) -> Any:
        source = EnvSource(self._amended_factory, self.options.autoreset)
        self._origin = origin_of(self._learner, self._manifest)
        agent = agent_for(self._learner.policy, source, self.options.seed, self._origin)
        agent.exploration_rate = getattr(self.options, "exploration_final_eps", EXPLORATION_RATE)
        return agent

    def _amended_factory(self, *given: Any) -> EnvFactory:
        factory = self._factory.amended(*given)
        is_same = factory.source is self._factory.source
        if is_same and self._evaluation.is_singleton and not factory.is_instance:
            raise EnvError(
                f"{self._collector.spec.name} cannot be made twice in a process. Name another "
                "environment, or save the run and use `samedevice eval`."
            )
        return factory

    @classmethod
    def _resumed(
        cls, factory: EnvFactory, options: Options, checkpoint: Checkpoint, folder: RunFolder | None
    ) -> Self:
        """Continue from `checkpoint`, writing in `folder`."""
        trainer, manifest = cls.__new__(cls), checkpoint.manifest
        with checkpoint.blamed():
            state = checkpoint.state()
            demonstrations = stored_demonstrations(state, len(manifest.policy.members))
            if options.n_envs != len(state["collector"]["copies"]):
                raise ValueError("n_envs is not the number of stored environments")
            for own in (options.for_behavior(each.behavior) for each in manifest.policy.members):
                checkpoint.require_networks(sum(own.least_parameters().values()))
        trainer._assemble(factory, options, (manifest.policy, demonstrations))
        trainer._run_id = manifest.run_id
        trainer._logger = RunLogger(folder) if folder else None
        with trainer._closed_on_failure():
            trainer._restore(checkpoint, state)
        return trainer

    def _restore(self, checkpoint: Checkpoint, state: dict[str, Any]) -> None:
        with checkpoint.blamed():
            upgrade_state(state, checkpoint.manifest.version, self._learner.trainables)
            self._history.restore(state["history"])
            if "curriculum" in state:
                self._progression.restore(state["curriculum"])
            self._learner.restore(checkpoint.weights(), state)
            self._ahead = state["ahead"] and Rollout.from_state(state["ahead"])
            if self._logger and self._logger.folder.checkpoints():
                self._logger.continue_from(checkpoint.manifest, state["log_rows"])
            with self._seeding():
                restarted = self._collector.restore(state["collector"])
            self._needs_new_episodes = bool(state.get("broken_off"))
        warn_if_inexact(self._collector.spec, self.options, restarted, state)

    def _roll_back(self, folder: RunFolder) -> None:
        """Resume from the last checkpoint in place, with the options now in force."""
        learner: Any = self._learner  # only a data-parallel one can be lost
        learner.reset()
        self._collector.attach(learner.policy, self.options)
        vars(self.agent).update(vars(self._new_agent()))  # the caller may have a reference to it
        self._history, self._logger = History(), RunLogger(folder)
        checkpoint = folder.newest(whole=True)
        self._restore(checkpoint, checkpoint.state())

    @contextmanager
    def _closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._closing.close()
            raise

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
            is_unsaved = self._logger and self.steps != (self._logger.saved_steps or 0)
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
        return self._history.steps

    @property
    def device(self) -> torch.device:
        """Where it learns."""
        return self._learner.placement.device

    def __repr__(self) -> str:
        return describe_run(type(self).__name__, self._collector, self._learner)

    def set(self, **options: Any) -> None:
        """Change options. They hold from the next gradient step."""
        if refused := sorted({*PLACEMENT_AND_CODE, "autoreset"} & options.keys()):
            raise OptionError(
                f"{refused[0]} cannot be set on a trainer. Save it and use sd.resume."
            )
        changed = self.options.changed(options)
        if not options.keys().isdisjoint(SIZES):
            require_room_for_data(self._learner, self._collector.spec, changed)
        self._evaluation.set_options(changed)
        self._learner.set_options(changed)
        self._collector.set_options(changed)
        self._factory = replace(self._factory, parameters=last_parameters(changed.curriculum))

    def call_envs(self, name: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        """Call a method of each training environment, or read an attribute. Return the results."""
        elsewhere = bool(self.options.workers or self.options.runners)
        return call_envs(self._collector, Call(name, arguments, keywords), elsewhere=elsewhere)

    def log(self, name: str, value: float) -> None:
        """Log a number of your own at the current step, beside the last iteration's metrics."""
        self._logbook.log(name, value, self._logger)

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
        callbacks = early_stops(self.options, bool(self._evaluation.interval))
        callbacks += as_callbacks(callback)
        if self.steps >= self.options.steps:
            warn(
                f"learn({self.options.steps:,}) has nothing to do: that is the run's total, and it "
                f"is at step {self.steps:,}. To train on, call learn(trainer.steps + 10_000)."
            )
        if self.options.progress:
            callbacks.insert(0, ProgressDisplay(self.options.steps))
        with deferred_interrupts() as interrupts, self._writing(), ExitStack() as endings:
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
            if self._logger and self._logger.saved_steps != self.steps:
                self._checkpoint(self._logger)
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
        logger, before, result = self._logger, self.steps, None
        if self._logbook.tracking != self._learner.options.track:
            self._logbook.track(self.options.track, self._manifest(), logger)
        with self._first_checkpoint(logger) if logger else nullcontext():
            began = time.perf_counter()
            with suppress(LearnerLost) if logger else nullcontext(), self._seeding():
                result = self._collect_and_learn()
        if result is None:
            assert logger
            self._roll_back(logger.folder)
            return ({}, []) if interrupts else self._iterate(interrupts)
        taken, episodes, learned = result
        metrics = self._history.add(taken, time.perf_counter() - began, episodes) | learned
        if self.options.curriculum:
            metrics |= self._follow_curriculum(episodes)
        is_due = logger and logger.is_due(before, self.steps, self.options.checkpoint_every)
        try:
            every, total = self._evaluation.interval, self.options.steps or 0
            if every and (self.steps // every > before // every or before < total <= self.steps):
                metrics |= self._evaluate()
        except Exception as error:
            add_note(error, "This was in a periodic evaluation, which eval_every=0 turns off.")
            is_due = True  # the training itself is sound
            raise
        finally:
            self._logbook.latest = metrics
            if self._logbook.waiting or self._logbook.tracking:
                self._logbook.add(metrics)
            if logger:
                logger.log(metrics, self._history.rows(episodes))
                if is_due:
                    self._checkpoint(logger)
        return metrics, episodes

    def _follow_curriculum(self, episodes: list[Episode]) -> Metrics:
        options = self.options
        if names := self._progression.completed(options, episodes, self.steps):
            self.set(lesson=options.lesson | {k: options.lesson.get(k, 0) + 1 for k in names})
            if any(options.curriculum[k][options.lesson.get(k, 0)].require_reset for k in names):
                self._collector.restart()
        return lesson_metrics(self.options)

    def _collect_and_learn(self) -> tuple[int, list[Episode], Metrics]:
        """One iteration. Return its steps, its episodes and the learner's metrics."""
        collector, learner, algorithm = self._collector, self._learner, self._learner.algorithms[0]
        if self._lender.kept:
            self._lender.take_back()
        if self._needs_new_episodes:
            self._ahead = None
            collector.restart()
        self._needs_new_episodes = True  # stays so if an exception breaks the iteration off
        start = clock = Clock(self.steps, self.options.steps)
        episodes, lags = [], []
        with learner.working(start.steps, acts_on_gpu=collector.place.startswith("cuda")):
            collector.begin_iteration()
            learner.begin_iteration(clock)
            while clock.steps - start.steps < algorithm.iteration_steps:
                lags.append(self._ahead is not None)
                rollout, self._ahead = self._ahead, None
                if rollout is None:
                    collector.prepare(sampling := algorithm.sampling(clock))
                    rollout = collector.collect(sampling)
                after = Clock(clock.steps + rollout.steps, clock.total)
                if self._thread:
                    self._update_while_collecting(self._thread, rollout, clock, after)
                else:
                    learner.update(rollout, clock)
                episodes += rollout.episodes
                clock = after
            further, padding = collector.end_iteration()
            metrics = learner.end_iteration(clock)
        self._needs_new_episodes = False
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise DivergedError(f"{broken[0]} is {metrics[broken[0]]} at step {clock.steps:,}")
        lag = {"policy_lag": sum(lags) / len(lags)} if self._thread else {}
        metrics |= collector.take_metrics() | lag
        return clock.steps - start.steps - padding, episodes + further, metrics

    def _update_while_collecting(
        self, thread: ThreadPoolExecutor, rollout: Rollout, clock: Clock, after: Clock
    ) -> None:
        """The thread acts with the weights from before the update, and the two meet after it.

        So the lag is at most one update, no result depends on timing, and nothing runs between
        iterations.
        """
        self._collector.prepare(sampling := self._learner.algorithms[0].sampling(after))
        collecting = thread.submit(self._collector.collect, sampling)
        try:
            self._learner.update(rollout, clock)
        finally:
            wait([collecting])
        self._ahead = collecting.result()

    def _evaluate(self) -> Metrics:
        if (result := self._evaluation.run(self.agent)) is None:
            return {}
        score = result.mean_return
        if self._logger and self.options.self_play:
            if self._evaluation.beats(self.agent, self._logger.best):
                self._logger.best.add(self._manifest(score), self._weights(), None, keep=1)
        elif self._logger:
            self._logger.keep_if_best(self._manifest(score), self._weights())
        return {"eval_return": score}

    @contextmanager
    def _first_checkpoint(self, logger: RunLogger) -> Iterator[None]:
        """Before this trainer's first iteration, see that a kill leaves this very run to resume."""
        logger.folder.lock()
        is_new = logger.saved_steps is None
        if not logger.has_logged and not logger.has_saved(self._manifest()):
            self._checkpoint(logger)
        try:
            yield
        except Exception:
            if is_new:  # so that the same command works once the fault is mended
                logger.discard()
            raise

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write a checkpoint, for `sd.load` and `sd.resume`, in `path` or the run's own folder."""
        own = self._logger
        if own and (path is None or RunFolder(path).path.resolve() == own.folder.path.resolve()):
            with self._writing():
                self._checkpoint(own)
            return own.folder.path
        if path is None:
            raise OptionError("this run has no folder. Give one, as in save('runs/first').")
        folder = RunFolder(path)
        if replaces_a_run(folder, self.options.rerun) and folder.belongs_to_another(self._run_id):
            move_aside(folder.path)
            folder = RunFolder(path)
        if folder.belongs_to_another(self._run_id):
            # Refusing outright would cost the caller everything that was trained.
            spare = self.save(folder.free_neighbour())
            raise RunError(
                f"{folder.path} already holds another run. This one was saved in {spare}."
            )
        with folder.locked():
            logger = RunLogger(folder)
            logger.catch_up(own.folder if own else None, self.steps)
            self._checkpoint(logger)
        return folder.path

    def close(self) -> None:
        """Close the environments and processes, and let another process write the run."""
        self._closing.close()
        if self._logger:
            self._logger.folder.unlock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _writing(self) -> AbstractContextManager[None]:
        return self._logger.folder.locked() if self._logger else nullcontext()

    def _checkpoint(self, logger: RunLogger) -> None:
        state = self._learner.state() | {
            "collector": self._lender.collector_state(),
            "broken_off": self._needs_new_episodes,
            "ahead": self._ahead and self._ahead.state(),
            "history": self._history.state(),
            "curriculum": self._progression.state(),
        }
        logger.checkpoint(self._manifest(), self._weights(), state, self.options.keep_checkpoints)

    def _weights(self) -> Arrays:
        return self._learner.weights() | self._origin.network_weights()

    def _names_code(self) -> bool:
        """Whether opening this run will take trust."""
        envs = StoredEnv.of(self._factory), self._evaluation.stored
        return self.options.encoder is not None or any(env and env.needs_trust for env in envs)

    def _manifest(self, eval_return: float | None = None) -> Manifest:
        return Manifest(
            run_id=self._run_id,
            algorithm=self.algorithm.name,
            algorithm_class=class_name(self.algorithm),
            steps=self.steps,
            options=self.options.model_dump(mode="json", exclude=NOT_PLAIN),
            env=StoredEnv.of(self._factory),
            eval_env=self._evaluation.stored,
            policy=self._learner.policy.spec,
            encoder=references.name_of(self.options.encoder),
            eval_return=eval_return,
            reward_scales=reward_scales(self._learner),
        )


class PPO(Trainer):
    """Proximal policy optimisation, for any observation and action space.

    `sd.PPO("CartPole-v1", seed=0).learn(100_000).save("runs/pole")`
    """

    algorithm = PPOAlgorithm


class DQN(Trainer):
    """Deep Q-learning, for discrete actions: double and dueling by default."""

    algorithm = DQNAlgorithm


class SAC(Trainer):
    """Soft actor-critic, for bounded continuous actions, discrete ones, or a mix."""

    algorithm = SACAlgorithm


class TD3(Trainer):
    """Twin delayed DDPG, for bounded continuous actions."""

    algorithm = TD3Algorithm


class TQC(Trainer):
    """Truncated quantile critics, for bounded continuous actions: SAC with quantiles for values."""

    algorithm = TQCAlgorithm


class POCA(Trainer):
    """MA-POCA, for a cooperative PettingZoo environment whose agents may leave and join."""

    algorithm = POCAAlgorithm


BUILT_IN = {trainer.algorithm.name: trainer for trainer in (PPO, DQN, SAC, TD3, TQC, POCA)}
