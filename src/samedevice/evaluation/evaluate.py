"""Measuring an agent on whole episodes."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from samedevice.config import Options
from samedevice.envs.episodes import Episode, mean_info
from samedevice.envs.factory import EnvFactory
from samedevice.errors import OptionError, warn
from samedevice.evaluation.eval_env import EvalEnv, choosing_with
from samedevice.evaluation.video import Video, rendering
from samedevice.nn.agent import Agent, TeamAgent, agent_for
from samedevice.placement import is_small, threads_for

EVALUATIONS_IN_A_RUN = 10
LEAST_DEFAULT_INTERVAL = 5_000
# A greedy agent can walk in circles for ever where there is no time limit.
PERIODIC_MAX_STEPS = 10_000


@dataclass(frozen=True)
class Evaluation:
    episodes: list[Episode]

    @property
    def returns(self) -> list[float]:
        return [episode.total_reward for episode in self.episodes]

    @property
    def mean_return(self) -> float:
        return fmean(self.returns)

    @property
    def std_return(self) -> float:
        return pstdev(self.returns)

    @property
    def mean_length(self) -> float:
        return fmean(episode.length for episode in self.episodes)

    @property
    def info(self) -> dict[str, float]:
        """The mean over episodes of the last value of each number in `info`."""
        return mean_info([episode.info for episode in self.episodes])

    def __repr__(self) -> str:
        return (
            f"return {self.mean_return:.6g} +/- {self.std_return:.3g} over {len(self.episodes)} "
            f"episodes of {self.mean_length:.4g} steps"
        )


def evaluate(
    agent: Agent | TeamAgent,
    env: Any = None,
    episodes: int = 20,
    seed: int = 0,
    *,
    deterministic: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    max_steps: int = 100_000,
    video: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Play episodes reset with `seed`, `seed + 1`, ..., cutting each at `max_steps`.

    A team's return is each step's mean reward over the agents present, summed.

    `env` is by default the environment that the agent was trained on. That one also gets the
    `env_kwargs` and `wrappers` of the training, unless others are given. `video` names an .mp4,
    .webm or .gif file for the episodes.
    """
    if not isinstance(agent, Agent | TeamAgent):
        raise OptionError("evaluate takes an agent: trainer.agent, or what sd.load returns.")
    check_episodes(episodes, seed, max_steps)
    factory = agent.env_factory(env, env_kwargs, wrappers)
    with ExitStack() as closer:
        camera = video and closer.enter_context(Video(Path(video).expanduser()))
        stage = EvalEnv.for_policy(
            agent.policy, rendering(factory) if video else factory, "evaluation"
        )
        closer.callback(stage.close)
        choose = choosing_with(_twin(agent, seed), deterministic=deterministic)
        watch = partial(camera.film, stage.env, stage.name) if camera else None
        with threads_for(small=is_small(agent.policy)):
            seeds = range(seed, seed + episodes)
            result = Evaluation([stage.play(choose, each, max_steps, watch) for each in seeds])
    if cut := sum(episode.length == max_steps for episode in result.episodes):
        warn(f"{cut} of {episodes} episodes were cut at max_steps, {max_steps:,} steps.")
    return result


def check_episodes(episodes: int, seed: int, max_steps: int) -> None:
    for name, value, least in (
        ("episodes", episodes, 1),
        ("seed", seed, 0),
        ("max_steps", max_steps, 1),
    ):
        if not hasattr(value, "__index__") or value < least:
            raise OptionError(f"{name} cannot be {value!r}: expected a whole number from {least}.")


def _twin(agent: Agent | TeamAgent, seed: int) -> Agent | TeamAgent:
    """A second agent on the same policy, so that the caller's keeps its memory."""
    return agent_for(agent.policy, agent.env_factory, seed)


class PeriodicEvaluation:
    """Evaluates during training, always on the same episodes, in an environment of its own."""

    def __init__(self, factory: EnvFactory, options: Options, *, is_vector: bool) -> None:
        self._factory = factory
        self._is_possible = not (factory.is_instance or is_vector)
        self._stage: EvalEnv | None = None
        self.set_options(options)

    def set_options(self, options: Options) -> None:
        if options.eval_every and not self._is_possible:
            raise OptionError(
                "eval_every needs a further copy of the environment, which an instance or a vector "
                "environment cannot give. Pass its class, or call sd.evaluate from a callback."
            )
        self._options = options

    def is_due(self, before: int, steps: int) -> bool:
        every, total = self._options.eval_every, self._options.steps or 0
        if every is None and self._options.out and self._is_possible:
            every = max(total // EVALUATIONS_IN_A_RUN, LEAST_DEFAULT_INTERVAL)
        if not every:
            return False
        return steps // every > before // every or before < total <= steps

    def run(self, agent: Agent | TeamAgent) -> Evaluation:
        if self._stage is None:
            self._stage = EvalEnv.for_policy(agent.policy, self._factory, "evaluation")
        first = self._options.seed or 0
        seeds = range(first, first + self._options.eval_episodes)
        twin = _twin(agent, first)
        if self._options.fused and isinstance(twin, Agent):
            twin._use_kernels()
        choose = choosing_with(twin, deterministic=True)
        with threads_for(small=is_small(agent.policy)):
            return Evaluation([self._stage.play(choose, s, PERIODIC_MAX_STEPS) for s in seeds])

    def close(self) -> None:
        if self._stage is not None:
            self._stage.close()
