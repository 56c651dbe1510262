"""Measuring an agent on whole episodes."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any

from samedevice.envs.checked import CheckedEnv
from samedevice.envs.episodes import Episode, mean_info
from samedevice.envs.recipe import EnvRecipe
from samedevice.errors import EnvError, OptionError, warn
from samedevice.options import Options
from samedevice.placement import threads_for
from samedevice.policy.agent import Agent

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
    agent: Agent,
    env: Any = None,
    episodes: int = 20,
    seed: int = 0,
    *,
    deterministic: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    max_steps: int = 100_000,
) -> Evaluation:
    """Play episodes reset with `seed`, `seed + 1`, ..., cutting each at `max_steps`.

    `env` is by default the environment that the agent was trained on. That one also gets the
    `env_kwargs` and `wrappers` of the training, unless others are given.
    """
    if not isinstance(agent, Agent):
        raise OptionError("evaluate takes an agent: trainer.agent, or what sd.load returns.")
    for name, value, least in (
        ("episodes", episodes, 1),
        ("seed", seed, 0),
        ("max_steps", max_steps, 1),
    ):
        if not hasattr(value, "__index__") or value < least:
            raise OptionError(f"{name} cannot be {value!r}: expected a whole number from {least}.")
    with closing(Player(agent, agent.env_recipe(env, env_kwargs, wrappers))) as player:
        result = player.play(episodes, int(seed), max_steps, deterministic=deterministic)
    if cut := sum(episode.length == max_steps for episode in result.episodes):
        warn(f"{cut} of {episodes} episodes were cut at max_steps, {max_steps:,} steps.")
    return result


class PeriodicEvaluation:
    """Evaluates during training, always on the same episodes, in an environment of its own."""

    def __init__(self, recipe: EnvRecipe, options: Options) -> None:
        self._recipe = recipe
        self._player: Player | None = None
        self.set_options(options)

    def set_options(self, options: Options) -> None:
        if options.eval_every and self._recipe.is_instance:
            raise OptionError(
                "eval_every needs a second copy of the environment, and an instance is only one. "
                "Pass its class, or call sd.evaluate on another instance from a callback."
            )
        self._options = options

    def is_due(self, before: int, steps: int) -> bool:
        every, total = self._options.eval_every, self._options.steps or 0
        if every is None and self._options.out and not self._recipe.is_instance:
            every = max(total // EVALUATIONS_IN_A_RUN, LEAST_DEFAULT_INTERVAL)
        if not every:
            return False
        return steps // every > before // every or before < total <= steps

    def run(self, agent: Agent) -> Evaluation:
        if self._player is None:
            self._player = Player(agent, self._recipe)
        options = self._options
        return self._player.play(options.eval_episodes, options.seed or 0, PERIODIC_MAX_STEPS)

    def close(self) -> None:
        if self._player is not None:
            self._player.close()


class Player:
    """An agent's policy and an environment for it to play in."""

    def __init__(self, agent: Agent, recipe: EnvRecipe) -> None:
        self._policy = agent.policy
        self._recipe = recipe
        env, spec = recipe.make(), agent.policy.spec
        name = recipe.name_for(env)
        spec.check_spaces(name, env.observation_space, env.action_space)
        self._env = CheckedEnv(env, f"{name} (evaluation)", use_masking=spec.use_masking)

    def play(
        self, episodes: int, seed: int, max_steps: int, *, deterministic: bool = True
    ) -> Evaluation:
        # A second agent on the same policy, so that the caller's keeps its memory.
        agent = Agent(self._policy, self._recipe.amended, seed)
        with threads_for(self._policy):
            seeds = range(seed, seed + episodes)
            return Evaluation([self._episode(agent, s, max_steps, deterministic) for s in seeds])

    def _episode(self, agent: Agent, seed: int, max_steps: int, deterministic: bool) -> Episode:
        env, ended = self._env, False
        env.reset(seed)
        agent.reset()
        while not ended and env.tally.length < max_steps:
            mask = env.mask()
            try:
                action = agent.act(env.observation, mask=mask, deterministic=deterministic)
            except EnvError as error:
                raise env.fault(error) from None
            ended = any(env.step(action)[1:])
        return env.tally.episode()

    def close(self) -> None:
        self._recipe.close(self._env.env)
