"""A run's parts and their state: put together, written to checkpoints, and restored from them."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from samedevice.agents.agent import EXPLORATION_RATE, agent_for
from samedevice.algorithms.base import Algorithm
from samedevice.config import Options, references
from samedevice.config.curriculum import last_parameters
from samedevice.data.history import History
from samedevice.data.rollout import Rollout
from samedevice.diagnosis import STORED
from samedevice.diagnosis.evidence import Evidence
from samedevice.diagnosis.log import Log
from samedevice.envs.making.factory import EnvFactory
from samedevice.envs.making.stored import StoredEnv
from samedevice.envs.spaces.nested import Arrays
from samedevice.errors import EnvError, OptionError, RunError, warn
from samedevice.evaluation.in_use import TrainingEnvs
from samedevice.evaluation.periodic import PeriodicEvaluation
from samedevice.evaluation.source import EnvSource
from samedevice.learn.learner import stored_demonstrations
from samedevice.learn.memory_limits import require_room_for_data
from samedevice.nn.spec import AnySpec
from samedevice.runs.checkpoint import Checkpoint, Manifest, class_name
from samedevice.runs.folder import RunFolder
from samedevice.runs.logger import RunLogger
from samedevice.runs.migration import upgrade_state
from samedevice.runs.rerun import move_aside, replaces_a_run
from samedevice.training.agent_extras import LearnerExtras, learned_entries
from samedevice.training.assembly import assemble
from samedevice.training.collecting import warn_if_inexact
from samedevice.training.curriculum import Progression

Seeding = Callable[[], AbstractContextManager[None]]
"""Scopes the global generators, for environments that draw from them."""


class Run:
    def __init__(
        self,
        algorithm: type[Algorithm],
        factory: EnvFactory,
        options: Options,
        folder: RunFolder | None,
        stored: tuple[AnySpec, list[Any]] | None = None,
    ) -> None:
        if options.seed is None:
            options = options.model_copy(update={"seed": secrets.randbelow(2**31)})
        parameters = last_parameters(options.curriculum)
        self.factory = replace(factory, atari=options.atari, parameters=parameters)
        self._stored_env = StoredEnv.of(self.factory)  # before playing changes an instance
        self.algorithm, self.id = algorithm, secrets.token_hex(8)
        self.history, self.progression = History(), Progression()
        self.logger = RunLogger(folder) if folder else None
        self.ahead: Rollout | None = None
        """What the thread collected during the last update."""
        self.is_broken_off = False
        """Whether an exception ended an iteration, so that new episodes have to begin."""

        self.collector, self.learner = assemble(algorithm, self.factory, options, stored)
        self.log = Log(self.collector.spec.num_envs)
        self.closing = ExitStack()
        self.closing.callback(self.learner.close)
        self.closing.callback(self.collector.close)
        self._envs = TrainingEnvs(self.collector.instances, self.collector.state)
        self.closing.callback(self._envs.close)
        with self.closed_on_failure():
            if options.capture_env and not self.collector.gives_tensors:
                warn("capture_env has no effect, since it needs steps that stay on a GPU.")
            self.evaluation = self._new_evaluation(options)
        self.closing.callback(self.evaluation.close)
        self.agent = self._new_agent()

    @classmethod
    def shaped_for(
        cls,
        checkpoint: Checkpoint,
        state: dict[str, Any],
        algorithm: type[Algorithm],
        factory: EnvFactory,
        options: Options,
        folder: RunFolder | None,
    ) -> "Run":
        """One that can `restore` the checkpoint. Its sizes are checked before anything is built."""
        spec = checkpoint.manifest.policy
        with checkpoint.blamed():
            demonstrations = stored_demonstrations(state, len(spec.members))
            if options.n_envs != len(state["collector"]["copies"]):
                raise ValueError("n_envs is not the number of stored environments")
            for own in (options.for_behavior(each.behavior) for each in spec.members):
                checkpoint.require_networks(sum(own.least_parameters().values()))
        run = cls(algorithm, factory, options, folder, (spec, demonstrations))
        run.id = checkpoint.manifest.run_id
        return run

    @contextmanager
    def closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.closing.close()
            raise

    def close(self) -> None:
        self.closing.close()
        if self.logger:
            self.logger.folder.unlock()

    def _new_evaluation(self, options: Options) -> PeriodicEvaluation:
        spec = self.collector.spec
        if options.autoreset and not spec.is_vector and not options.eval_env:
            raise OptionError(
                f"autoreset is for a vector environment, which {spec.name} is not. Leave it out.",
                "autoreset",
            )
        return PeriodicEvaluation(self.factory, spec, self._envs, self.learner.policy, options)

    def _new_agent(self) -> Any:
        options = self.learner.options
        source = EnvSource(self._amended_factory, options.autoreset)
        self._extras = LearnerExtras(self.learner, self.manifest)
        agent = agent_for(self.learner.policy, source, options.seed, self._extras)
        agent.exploration_rate = getattr(options, "exploration_final_eps", EXPLORATION_RATE)
        agent.fused = options.fused
        return agent

    def _amended_factory(self, *given: Any) -> EnvFactory:
        factory = self.factory.amended(*given)
        is_made_here = not (factory.is_instance or factory.simulator)
        if (
            factory.source is self.factory.source
            and is_made_here
            and self.collector.spec.is_singleton
        ):
            raise EnvError(
                f"{self.collector.spec.name} cannot be made twice in a process. Name another "
                "environment, or save the run and use `samedevice eval`."
            )
        return factory

    def recover_episodes(self) -> None:
        """Before an iteration, if an evaluation or an exception has disturbed the environments."""
        collector = self.collector
        if state := self._envs.lent_state:
            self._envs.lent_state = None
            if collector.restore(state):
                warn(
                    f"an evaluation has played in the very {collector.spec.name} that is training, "
                    "whose episode cannot be replayed. The training begins a new one."
                )
        if self.is_broken_off:
            self.ahead = None
            collector.restart()

    def set_options(self, options: Options, *, is_resized: bool) -> None:
        if is_resized:
            require_room_for_data(self.learner, self.collector.spec, options)
        self.evaluation.set_options(options)
        self.learner.set_options(options)
        self.collector.set_options(options)
        self.agent.fused = options.fused
        self.factory = replace(self.factory, parameters=last_parameters(options.curriculum))

    def manifest(self, eval_return: float | None = None) -> Manifest:
        options = self.learner.options
        return Manifest(
            run_id=self.id,
            algorithm=self.algorithm.name,
            algorithm_class=class_name(self.algorithm),
            steps=self.history.steps,
            options=options.stored(),
            env=self._stored_env.with_parameters(self.factory.parameters),
            eval_env=self.evaluation.stored,
            encoder=references.name_of(options.encoder),
            eval_return=eval_return,
            **learned_entries(self.learner),
        )

    def evidence(self) -> Evidence:
        options = self.learner.options
        is_over = self.history.steps >= (options.steps or 0)
        return Evidence(self.log, self.learner.policy.spec, vars(options), is_over)

    def needs_trust(self) -> bool:
        """Whether its checkpoints name code."""
        envs = self._stored_env, self.evaluation.stored
        has_encoder = self.learner.options.encoder is not None
        return has_encoder or any(env and env.needs_trust for env in envs)

    def _weights(self) -> Arrays:
        return self.learner.weights() | self._extras.network_weights()

    def checkpoint(self, logger: RunLogger) -> None:
        state = self.learner.state() | {
            "collector": self._envs.lent_state or self.collector.state(),
            "broken_off": self.is_broken_off,
            "ahead": self.ahead and self.ahead.state(),
            "history": self.history.state(),
            "curriculum": self.progression.state(),
            STORED: self.log.state(),
        }
        keep = self.learner.options.keep_checkpoints
        logger.checkpoint(self.manifest(), self._weights(), state, keep)

    def restore(self, checkpoint: Checkpoint, state: dict[str, Any], seeding: Seeding) -> None:
        with checkpoint.blamed():
            upgrade_state(state, checkpoint.manifest.version, self.learner.trainables)
            self.history.restore(state["history"])
            self.progression.restore(state["curriculum"])
            self.log.restore(state.get(STORED))
            self.learner.restore(checkpoint.weights(), state)
            self.ahead = state["ahead"] and Rollout.from_state(state["ahead"])
            if self.logger and self.logger.folder.checkpoints():
                self.logger.continue_from(checkpoint.manifest, state["log_rows"])
            with seeding():
                restarted = self.collector.restore(state["collector"])
            self.is_broken_off = bool(state["broken_off"])
        warn_if_inexact(self.collector.spec, self.learner.options, restarted, state)

    def roll_back(self, folder: RunFolder, seeding: Seeding) -> None:
        """Resume from the last checkpoint in place, with the options now in force."""
        learner: Any = self.learner  # only a data-parallel one can be lost
        learner.reset()
        self.collector.attach(learner.policy, learner.options)
        vars(self.agent).update(vars(self._new_agent()))  # the caller may have a reference to it
        self.history, self.logger = History(), RunLogger(folder)
        checkpoint = folder.newest(whole=True)
        self.restore(checkpoint, checkpoint.state(), seeding)

    @contextmanager
    def first_checkpoint(self, logger: RunLogger) -> Iterator[None]:
        """Before a trainer's first iteration, see that a kill leaves this very run to resume."""
        logger.folder.lock()
        is_new = logger.saved_steps is None
        if not logger.has_logged and not logger.has_saved(self.manifest()):
            self.checkpoint(logger)
        try:
            yield
        except Exception:
            if is_new:  # so that the same command works once the fault is mended
                logger.discard()
            raise

    def keep_if_best(self, score: float) -> None:
        """After an evaluation. In self-play, the best is whoever beats the best so far."""
        if self.logger and self.learner.options.self_play:
            if self.evaluation.beats(self.agent, self.logger.best):
                self.logger.best.add(self.manifest(score), self._weights(), None, keep=1)
        elif self.logger:
            self.logger.keep_if_best(self.manifest(score), self._weights())

    def writing(self) -> AbstractContextManager[None]:
        return self.logger.folder.locked() if self.logger else nullcontext()

    def save(self, path: str | os.PathLike[str] | None) -> Path:
        own = self.logger
        if own and (path is None or RunFolder(path).path.resolve() == own.folder.path.resolve()):
            with self.writing():
                self.checkpoint(own)
            return own.folder.path
        if path is None:
            raise OptionError("this run has no folder. Give one, as in save('runs/first').")
        folder = RunFolder(path)
        if replaces_a_run(folder, self.learner.options.rerun) and folder.belongs_to_another(
            self.id
        ):
            move_aside(folder.path)
            folder = RunFolder(path)
        if folder.belongs_to_another(self.id):
            # Refusing outright would cost the caller everything that was trained.
            spare = self.save(folder.free_neighbour())
            raise RunError(
                f"{folder.path} already holds another run. This one was saved in {spare}."
            )
        with folder.locked():
            logger = RunLogger(folder)
            logger.catch_up(own.folder if own else None, self.history.steps)
            self.checkpoint(logger)
        return folder.path
