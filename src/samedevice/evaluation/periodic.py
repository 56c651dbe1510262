"""Evaluating during training, always on the same episodes, in an environment of its own."""

import copy
from dataclasses import replace

from samedevice.agents.agent import Agent, TeamAgent, agent_for
from samedevice.config import Options
from samedevice.config.curriculum import Parameters, last_parameters
from samedevice.envs.base import EnvSpec
from samedevice.envs.making.factory import NO_ENV, EnvFactory
from samedevice.envs.making.stored import StoredEnv
from samedevice.envs.vector import pools
from samedevice.errors import OptionError, RunError, warn
from samedevice.evaluation.eval_env import EnvInUse, EvalEnv
from samedevice.evaluation.evaluate import Evaluation, play
from samedevice.evaluation.in_use import TrainingEnvs
from samedevice.evaluation.players import RANDOM
from samedevice.evaluation.settings import MAX_STEPS, EvalSettings
from samedevice.evaluation.simulators import play_in_simulator
from samedevice.evaluation.source import eval_factory
from samedevice.nn.policy import AnyPolicy
from samedevice.placement import load_weights, move, seeded_torch
from samedevice.runs.folder import RunFolder

EVALUATIONS_IN_A_RUN = 10
LEAST_DEFAULT_INTERVAL = 5_000
# An evaluation steps every sub-environment for a whole episode, and should not outlast training.
LEAST_DEFAULT_INTERVAL_PER_COPY = 500
LONGEST_IN_MEANS = 10
REMEDY = "Pass eval_env= (--eval-env) to name one"


class PeriodicEvaluation:
    def __init__(
        self,
        training: EnvFactory,
        spec: EnvSpec,
        in_use: TrainingEnvs,
        policy: AnyPolicy,
        options: Options,
    ) -> None:
        """The first three arguments describe the training's environments."""
        self._eval_env: EvalEnv | None = None
        self._is_vector, self._is_named = spec.is_vector, options.eval_env is not None
        self._factory, self._in_use = training, in_use
        self.stored: StoredEnv | None = None
        """`eval_env`, as the run records it."""
        self.mean_length = 0.0
        """Of the training's episodes, which tells a long episode from one that never ends."""
        self._obstacle: str | None = None
        """Why there is nothing to evaluate in."""
        if isinstance(options.eval_env, StoredEnv):
            self.stored = options.eval_env
            self._obstacle = "the run was resumed with eval_every=0, so its eval_env stayed closed"
        elif self._is_named:
            self._factory = eval_factory(training, options.eval_env)
            self.stored = StoredEnv.of(self._factory, training)
        elif training.name == NO_ENV:
            self._obstacle = "the run has only a dataset"
        elif training.is_instance:
            self._obstacle = f"{training.name} was given as an instance, not as what makes one"
        elif spec.is_singleton:
            self._obstacle = f"{spec.name} cannot be made twice in a process"
        self._follow(last_parameters(options.curriculum))
        self._copies = spec.num_envs if spec.is_vector else 1
        if self._is_named and not self._obstacle and options.eval_every != 0:
            with seeded_torch(options.seed or 0, policy.device):  # now, to find a mistake early
                if own := self._opened(policy):
                    self._copies = own.env.num_envs if own.is_vector else 1
        self.set_options(options)
        if self._obstacle and self._is_vector and options.out and options.eval_every is None:
            self._give_up(self._obstacle)

    def set_options(self, options: Options) -> None:
        if options.eval_every and self._obstacle:
            raise OptionError(
                f"eval_every needs a further copy of the environment, but {self._obstacle}. "
                f"{REMEDY}."
            )
        self._follow(last_parameters(options.curriculum))
        self._options, self.interval = options, options.eval_every
        """Steps between evaluations, if there are any."""
        if self.interval is None and (options.out or self._is_named) and not self._obstacle:
            least = max(LEAST_DEFAULT_INTERVAL, LEAST_DEFAULT_INTERVAL_PER_COPY * self._copies)
            self.interval = max((options.steps or 0) // EVALUATIONS_IN_A_RUN, least)

    def _follow(self, parameters: Parameters) -> None:
        """Play the curriculum's last lessons, in whichever environment."""
        if parameters != self._factory.parameters:
            self._factory = replace(self._factory, parameters=parameters)
            self.stored = self.stored and self.stored.with_parameters(parameters)
            self.close()

    def run(self, agent: Agent | TeamAgent) -> Evaluation | None:
        """Return None if nobody asked for evaluations, and there turns out to be no environment."""
        options = self._options
        with seeded_torch(options.seed or 0, agent.device):
            try:
                self._opened(agent.policy)
            except Exception as error:
                # A simulator may well be able to run only once, and the training itself is sound.
                runs_once = self._is_vector or isinstance(error, EnvInUse)
                if self._is_named or options.eval_every or not runs_once:
                    raise
                self._give_up(f"a further {self._factory.name} cannot be made ({error!s:.300})")
                return None
            return self.score(agent, options.eval_episodes, options.seed or 0)

    def score(self, agent: Agent | TeamAgent, episodes: int, seed: int) -> Evaluation:
        """Play as `evaluate` does: greedily, and after self-play against random play."""
        opponent = RANDOM if self._options.self_play else None
        return self._play(agent, EvalSettings(episodes, seed, opponent=opponent))

    def beats(self, agent: Agent | TeamAgent, best: RunFolder) -> bool:
        """Whether `agent` wins as often as the one kept in `best`, if any, in a match with it.

        Both draw their moves, or every game would be the same.
        """
        try:
            weights = best.newest().weights()
        except RunError:
            return True
        policy, options = copy.deepcopy(agent.policy), self._options
        load_weights(move(policy, agent.device), weights, agent.device)
        holder, seed = agent_for(policy, agent.env_factory), options.seed or 0
        holder.exploration_rate, holder.fused = agent.exploration_rate, agent.fused
        match = EvalSettings(options.eval_episodes, seed, deterministic=False, opponent=holder)
        with seeded_torch(seed, agent.device):
            shares = self._play(agent, match).info
        return shares["win"] >= shares["loss"]

    def _play(self, agent: Agent | TeamAgent, settings: EvalSettings) -> Evaluation:
        own, options = self._opened(agent.policy), self._options
        most = max(own.max_steps if own else MAX_STEPS, int(LONGEST_IN_MEANS * self.mean_length))
        settings = replace(settings, max_steps=most, ends_at_cut=True)
        if own is None:
            played = play_in_simulator(agent, self._factory, options, settings)
        else:
            played = play(agent, own, options, settings)
        if own and pools.is_envpool(own.env):  # which takes no seed: a new one repeats its episodes
            self.close()
        if any(episode.length == most for episode in played):
            warn(
                f"an episode in {self._factory.name} had not ended after {most:,} steps, so that "
                "evaluation ended there. Give the environment a time limit, as with the wrapper "
                "TimeLimit."
            )
        return Evaluation(played)

    def _opened(self, policy: AnyPolicy) -> EvalEnv | None:
        """None for a simulator, which is started anew for each evaluation."""
        if self._eval_env is None and not self._factory.simulator:
            self._eval_env = EvalEnv.for_policy(
                policy, self._factory, "evaluation", training=self._in_use
            )
        return self._eval_env

    def _give_up(self, obstacle: str) -> None:
        self._obstacle, self.interval = obstacle, None
        warn(
            f"there is no environment to evaluate in, so the run keeps no best agent: {obstacle}. "
            f"{REMEDY}, or eval_every=0 to silence this."
        )

    def close(self) -> None:
        if self._eval_env is not None:
            self._eval_env.close()
        self._eval_env = None
