"""The one training loop."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from samedevice.algorithms.base import Algorithm
from samedevice.algorithms.dqn import DQNAlgorithm
from samedevice.algorithms.poca import POCAAlgorithm
from samedevice.algorithms.ppo import PPOAlgorithm
from samedevice.algorithms.sac import SACAlgorithm
from samedevice.assembly import assemble
from samedevice.config import Options, references
from samedevice.config.common import NOT_PLAIN, PLACEMENT_AND_CODE
from samedevice.config.values import RAMP
from samedevice.data.rollout import Batch
from samedevice.envs.episodes import Episode
from samedevice.envs.factory import EnvFactory
from samedevice.envs.stored import StoredEnv
from samedevice.errors import OptionError, RunError, warn
from samedevice.evaluation.evaluate import PeriodicEvaluation
from samedevice.nn.agent import agent_for
from samedevice.nn.spec import AnySpec
from samedevice.runs.callbacks import Metrics, as_callbacks
from samedevice.runs.checkpoint import Checkpoint
from samedevice.runs.folder import RunFolder
from samedevice.runs.interrupts import deferred_interrupts
from samedevice.runs.logger import RunLogger
from samedevice.runs.manifest import Manifest
from samedevice.runs.progress import ProgressDisplay
from samedevice.training.engine import Engine
from samedevice.training.history import History


class Trainer:
    """Trains one agent. A subclass names the algorithm.

    `env` is a Gymnasium id, an environment class or factory, its name as `module:Name` or
    `file.py:Name`, or an instance. It may be a PettingZoo or a vector environment.
    `samedevice train ALGO --help` lists the options.
    """

    algorithm: ClassVar[type[Algorithm]]

    def __init__(self, env: Any, **options: Any) -> None:
        parsed = self.algorithm.options_type.parse(options)
        self._logger: RunLogger | None = None
        if parsed.out is not None:
            self._logger = RunLogger(RunFolder(parsed.out))
            self._logger.folder.require_unused()
        self._assemble(EnvFactory(env, parsed.env_kwargs, parsed.wrappers), parsed, None)

    def _assemble(
        self, factory: EnvFactory, options: Options, stored: tuple[AnySpec, Batch | None] | None
    ) -> None:
        if options.seed is None:
            options = options.model_copy(update={"seed": secrets.randbelow(2**31)})
        self._factory = factory
        self._run_id = secrets.token_hex(8)
        self._history = History()
        self._engine = assemble(self.algorithm, factory, options, stored)
        self._learner, self._layout = self._engine.learner, self._engine.collector.spec
        with _closed_on_failure(self._engine):
            self._evaluation = PeriodicEvaluation(
                factory, options, is_vector=self._layout.is_vector
            )
        self.agent: Any = agent_for(self._learner.policy, self._lend_environment, options.seed)
        """The `Agent` or `TeamAgent` being trained. It shares the trainer's weights."""

    def _lend_environment(self, *given: Any) -> EnvFactory:
        """Evaluating in the very instance that trains ends the episode in progress there."""
        factory = self._factory.amended(*given)
        if factory.is_instance and factory.source is self._factory.source:
            self._engine.needs_new_episodes = True
        return factory

    @classmethod
    def _resumed(
        cls, factory: EnvFactory, options: Options, checkpoint: Checkpoint, folder: RunFolder | None
    ) -> Self:
        """Continue from `checkpoint`, writing in `folder`."""
        trainer, manifest = cls.__new__(cls), checkpoint.manifest
        with checkpoint.blamed():
            state = checkpoint.state()
            demonstrations = state["demonstrations"] and Batch(**state["demonstrations"])
        trainer._assemble(factory, options, (manifest.policy, demonstrations))
        trainer._run_id = manifest.run_id
        trainer._logger = RunLogger(folder) if folder else None
        with _closed_on_failure(trainer._engine):
            with checkpoint.blamed():
                trainer._history.restore(state["history"])
                trainer._learner.restore(checkpoint.weights(), state)
                trainer._engine.restore_ahead(state)
                if trainer._logger and trainer._logger.folder.checkpoints():
                    trainer._logger.continue_from(manifest, state["log_rows"])
            trainer._warn_if_inexact(trainer._engine.collector.restore(state["collector"]))
        return trainer

    def _warn_if_inexact(self, restarted: int) -> None:
        if self._layout.is_vector:
            warn(
                "a vector environment cannot replay its episodes and begins new ones, so the run "
                "goes on whole but not bit for bit."
            )
        elif restarted:
            warn(
                f"{restarted} of {self._layout.num_envs} environments could not replay the episode "
                "in progress and begin a new one, so the run goes on whole but not bit for bit. An "
                "environment with a generator of its own needs env_replay='seed' from the start."
            )
        elif self._layout.has_hidden_generator and self.options.env_replay == "rng":
            warn(
                "the environment has a random generator of its own, so later episodes may differ "
                "from those of an unbroken run. env_replay='seed' from the start avoids that."
            )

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
        return self._learner.placement.device

    def __repr__(self) -> str:
        groups, options, place = self._layout.groups, self.options, self._engine.collector.place
        obstacle = self._learner.algorithms[0].kernel_obstacle
        details = [
            f"{type(self).__name__} on {self._layout.name}"
            + " with action masks" * any(kind.masked for kind in groups),
            f"{sum(kind.slots for kind in groups)} agents" * self._layout.is_team,
            f"seed {options.seed}",
            f"device {self._learner.placement}",
            f"autograd ({obstacle})" if obstacle else "fused kernels",
            f"{options.learners} learners" * (options.learners > 1),
            f"acting on {place}" * (place != str(self.device)),
            f"{options.workers} workers" * bool(options.workers),
            "threaded" * options.threaded,
        ]
        return ", ".join(filter(None, details))

    def set(self, **options: Any) -> None:
        """Change options. They hold from the next gradient step."""
        if refused := sorted(PLACEMENT_AND_CODE & options.keys()):
            raise OptionError(
                f"{refused[0]} cannot be set on a trainer. Save it and use sd.resume."
            )
        changed = self.options.changed(options)
        self._evaluation.set_options(changed)
        self._engine.set_options(changed)

    def learn(self, steps: int | str | None = None, callback: Any = None) -> Self:
        """Train until `self.steps`, the run's total, reaches `steps`, in whole iterations.

        `callback` is an `sd.Callback`, a function of (trainer, metrics), or a list of those.
        Ctrl-C and SIGTERM take effect once the iteration is over and saved.
        """
        if steps is not None:
            self.set(steps=steps)
        if self.options.steps is None:
            raise OptionError("say how long to train, as in learn(100_000).")
        callbacks = as_callbacks(callback)
        if self.options.progress:
            callbacks.insert(0, ProgressDisplay(self.options.steps))
        with deferred_interrupts() as interrupts, self._writing(), ExitStack() as endings:
            for each in callbacks:
                each.on_start(self)
                endings.callback(each.on_end, self)
            going = True
            while going and not interrupts and self.steps < (self.options.steps or 0):
                metrics, episodes = self._iterate()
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
        return self._iterate()[0]

    def _iterate(self) -> tuple[Metrics, list[Episode]]:
        logger, before = self._logger, self.steps
        with self._first_checkpoint(logger) if logger else nullcontext():
            began = time.perf_counter()
            taken, episodes, learned = self._engine.iterate(before, self.options.steps)
        metrics = self._history.add(taken, time.perf_counter() - began, episodes) | learned
        is_due = logger and logger.is_due(before, self.steps, self.options.checkpoint_every)
        try:
            if self._evaluation.is_due(before, self.steps):
                metrics["eval_return"] = self._evaluate()
        except Exception as error:
            error.add_note("This was in a periodic evaluation, which eval_every=0 turns off.")
            is_due = True  # the training itself is sound
            raise
        finally:
            if logger:
                logger.log(metrics, self._history.rows(episodes))
                if is_due:
                    self._checkpoint(logger)
        return metrics, episodes

    def _evaluate(self) -> float:
        score = self._evaluation.run(self.agent).mean_return
        if self._logger:
            self._logger.keep_if_best(self._manifest(score), self._learner.weights())
        return score

    @contextmanager
    def _first_checkpoint(self, logger: RunLogger) -> Iterator[None]:
        """Before this trainer's first iteration, see that a kill leaves this very run to resume."""
        logger.folder.lock()
        is_new = logger.saved_steps is None
        if not logger.has_logged and logger.saved_options != self._plain_options():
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
        if folder.belongs_to_another(self._run_id):
            # Refusing outright would cost the caller everything that was trained.
            spare = self.save(folder.free_neighbour())
            raise RunError(
                f"{folder.path} already holds another run. This one was saved in {spare}."
            )
        with folder.locked():
            self._checkpoint(RunLogger(folder))
        return folder.path

    def close(self) -> None:
        """Close the environments and processes, and let another process write the run."""
        self._engine.close()
        self._evaluation.close()
        if self._logger:
            self._logger.folder.unlock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _writing(self) -> AbstractContextManager[None]:
        return self._logger.folder.locked() if self._logger else nullcontext()

    def _checkpoint(self, logger: RunLogger) -> None:
        state = self._engine.state() | {"history": self._history.state()}
        weights = self._learner.weights()
        logger.checkpoint(self._manifest(), weights, state, self.options.keep_checkpoints)

    def _names_code(self) -> bool:
        """Whether opening this run will take trust."""
        return self.options.encoder is not None or StoredEnv.of(self._factory).needs_trust

    def _plain_options(self) -> dict[str, Any]:
        return self.options.model_dump(mode="json", exclude=NOT_PLAIN)

    def _manifest(self, eval_return: float | None = None) -> Manifest:
        return Manifest(
            run_id=self._run_id,
            algorithm=self.algorithm.name,
            steps=self.steps,
            options=self._plain_options(),
            env=StoredEnv.of(self._factory),
            policy=self._learner.policy.spec,
            encoder=references.name_of(self.options.encoder),
            eval_return=eval_return,
        )


@contextmanager
def _closed_on_failure(engine: Engine) -> Iterator[None]:
    try:
        yield
    except BaseException:
        engine.close()
        raise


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


class POCA(Trainer):
    """MA-POCA, for a cooperative PettingZoo environment whose agents may leave and join."""

    algorithm = POCAAlgorithm
