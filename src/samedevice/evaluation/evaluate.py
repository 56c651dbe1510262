"""Playing whole episodes: to measure an agent, or to record them as a Minari dataset."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from statistics import fmean, pstdev
from time import monotonic
from typing import Any

from samedevice.accelerate import torch_settings
from samedevice.agents.agent import Agent, TeamAgent
from samedevice.collect.episodes import Watch
from samedevice.config import Options
from samedevice.envs.base import Episode, mean_info
from samedevice.envs.making.factory import EnvFactory
from samedevice.envs.making.interface import is_team
from samedevice.errors import EnvError, OptionError, warn
from samedevice.evaluation.eval_env import EvalEnv
from samedevice.evaluation.matches import as_played_by, sides
from samedevice.evaluation.players import choosing, choosing_at_random, is_player
from samedevice.evaluation.screen import showing, watching
from samedevice.evaluation.settings import MAX_STEPS, EvalSettings
from samedevice.evaluation.simulators import play_in_simulator
from samedevice.evaluation.vector import play_at_random, play_in_vector_env
from samedevice.evaluation.video import Video, rendering
from samedevice.integrations.demonstrations import Demonstration, write_demonstrations
from samedevice.placement import is_small
from samedevice.storage.paths import given_path

GRACE_SECONDS = 60
FRESH_SEED = 10_000
"""The first seed of episodes on which no agent was chosen."""


@dataclass(frozen=True)
class Evaluation:
    """The episodes that `evaluate` or `record` has played."""

    episodes: list[Episode]

    @property
    def returns(self) -> list[float]:
        """Each episode's, in the environment's own units."""
        return [episode.total_reward for episode in self.episodes]

    @property
    def mean_return(self) -> float:
        """Their mean."""
        return fmean(self.returns)

    @property
    def std_return(self) -> float:
        """Their standard deviation."""
        return pstdev(self.returns)

    @property
    def mean_length(self) -> float:
        """The mean number of steps in an episode."""
        return fmean(episode.length for episode in self.episodes)

    @property
    def info(self) -> dict[str, float]:
        """The mean over episodes of the last value of each number in `info`."""
        return mean_info([episode.info for episode in self.episodes])

    @property
    def team_returns(self) -> dict[str, float]:
        """The mean return of each team or player, if the environment has such."""
        return mean_info([episode.returns for episode in self.episodes])

    def __repr__(self) -> str:
        text = (
            f"return {self.mean_return:.6g} +/- {self.std_return:.3g} over {len(self.episodes)} "
            f"episodes of {self.mean_length:.4g} steps"
        )
        if len({*self.team_returns.values()}) < 2:
            return text
        return f"{text} ({', '.join(f'{k} {v:.4g}' for k, v in self.team_returns.items())})"


def evaluate(
    agent: Agent | TeamAgent,
    env: Any = None,
    episodes: int = 20,
    seed: int = 0,
    *,
    deterministic: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    max_steps: int | None = None,
    video: str | os.PathLike[str] | None = None,
    autoreset: str | None = None,
    render: bool = False,
    opponent: Any = None,
    team: str | None = None,
) -> Evaluation:
    """Play episodes reset with `seed`, `seed + 1`, ..., cutting each at `max_steps`.

    By default that is 100,000 steps, or the environment's own time limit if that is longer.
    A vector environment is reset once, with `seed`, and its N sub-environments play the episodes in
    turn. A team's return is each step's mean reward over the agents present, summed.

    `env` is by default the environment that the agent was trained on. That one also gets the
    `env_kwargs` and `wrappers` of the training, unless others are given. `video` names an .mp4,
    .webm or .gif file for the episodes. `autoreset` is as in training, and by default the same.
    `render` shows the episodes as they are played.

    An `opponent` plays the other teams of a game: "random", an agent, or a function of
    (observation, info). The agent takes each team in turn, or always `team`. Returns are then its
    own, and `info` has the shares of "win", "draw" and "loss".
    """
    if not isinstance(agent, Agent | TeamAgent):
        raise OptionError("evaluate takes an agent: trainer.agent, or what sd.load returns.")
    most = MAX_STEPS if max_steps is None else max_steps
    settings = EvalSettings(episodes, seed, most, deterministic, opponent, team)
    autoreset = autoreset or getattr(agent.env_factory, "autoreset", None)
    options = Options.parse({"autoreset": autoreset})
    factory = agent.env_factory(env, env_kwargs, wrappers)
    if render and video:
        raise OptionError("an environment draws on the screen or for a video. Ask for one.")
    factory = showing(factory) if render else rendering(factory) if video else factory
    if factory.simulator:
        result = Evaluation(play_in_simulator(agent, factory, options, settings))
    else:
        with ExitStack() as closer:
            camera = video and closer.enter_context(Video(given_path(video)))
            own = closer.enter_context(
                closing(EvalEnv.for_policy(agent.policy, factory, "evaluation"))
            )
            settings = replace(settings, max_steps=max_steps or own.max_steps)
            watch: Any = (lambda step: camera.film(own.env, own.name)) if camera else None
            watch = closer.enter_context(watching(own.env, own.name)) if render else watch
            result = Evaluation(play(agent, own, options, settings, watch))
    if cut := sum(episode.length == settings.max_steps for episode in result.episodes):
        warn(f"{cut} of {episodes} episodes were cut at max_steps, {settings.max_steps:,} steps.")
    return result


def play(
    agent: Agent | TeamAgent,
    env: EvalEnv,
    options: Options,
    settings: EvalSettings,
    watch: Watch | None = None,
) -> list[Episode]:
    seed, opponent = settings.seed, settings.opponent
    order = [] if opponent is None else sides(env.name, [*env.teams.values()], settings.team)
    with torch_settings(small=is_small(agent.policy)):
        if env.is_vector:
            assert isinstance(agent, Agent)
            with env.seeded(seed):
                envs = env.batch(seed, agent.policy.spec, options.autoreset)
                return play_in_vector_env(agent, envs, settings, watch)
        collect = partial(env.collector.collect, max_steps=settings.max_steps, watch=watch)
        ours = choosing(agent, seed, deterministic=settings.deterministic)
        if opponent is None:
            return _until_cut((collect(ours, each) for each in settings.seeds), settings)
        if is_agent := isinstance(opponent, Agent | TeamAgent):
            env.check_suits(opponent.policy)
        theirs = choosing(opponent, seed + is_agent, deterministic=settings.deterministic)

        def choose(side: str, name: Any, slot: Any) -> Any:
            return (ours if env.teams[str(name)] == side else theirs)(name, slot)

        games = zip(settings.seeds, cycle(order))
        played = (as_played_by(side, collect(partial(choose, side), each)) for each, side in games)
        return _until_cut(played, settings)


def _until_cut(episodes: Iterator[Episode], settings: EvalSettings) -> list[Episode]:
    played = []
    for episode in episodes:
        played.append(episode)
        if settings.ends_at_cut and episode.length == settings.max_steps:
            break
    return played


def random_episodes(factory: EnvFactory, episodes: int, seconds: float) -> list[Episode]:
    """With uniformly random legal actions. A slow environment plays fewer, or raises an error."""
    played, deadline, choose = list[Episode](), monotonic() + seconds, choosing_at_random(0)

    def watch(step: object) -> None:
        if monotonic() > deadline + GRACE_SECONDS:
            raise EnvError(f"an episode took more than {GRACE_SECONDS} s.")

    with closing(EvalEnv(factory, "random play", use_masking=True)) as env:
        if env.is_vector:
            envs = env.batch(0)
            count = min(envs.spec.num_envs, episodes)  # at most one each, to bound the time
            return play_at_random(envs, EvalSettings(count, 0, env.max_steps), watch)
        while not played or (len(played) < episodes and monotonic() < deadline):
            played.append(env.collector.collect(choose, len(played), env.max_steps, watch))
    return played


def record(
    player: Any,
    out: str | os.PathLike[str],
    env: Any = None,
    episodes: int = 20,
    seed: int = 0,
    *,
    deterministic: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    max_steps: int | None = None,
) -> Evaluation:
    """Play episodes as `evaluate` does, and write them, masks included, in the folder `out`.

    `player` is an agent, a function of (observation, info) that returns an action, or "random"
    for uniformly random legal actions.
    """
    settings = EvalSettings(episodes, seed, MAX_STEPS if max_steps is None else max_steps)
    if isinstance(player, Agent | TeamAgent):
        factory = player.env_factory(env, env_kwargs, wrappers)
        eval_env = EvalEnv.for_policy(player.policy, factory, "recording")
    elif env is not None and is_player(player):
        factory = EnvFactory(env, env_kwargs or {}, wrappers or ())
        eval_env = EvalEnv(factory, "recording", use_masking=True)
    else:
        raise OptionError(
            "record takes an agent; or an env, with 'random' or a function of (observation, info)."
        )
    played, choose = list[Episode](), choosing(player, seed, deterministic=deterministic)

    def demonstrations() -> Iterator[Demonstration]:
        for each in settings.seeds:
            most = max_steps or eval_env.max_steps
            episode, demonstration = eval_env.collector.demonstrate(choose, each, most)
            played.append(episode)
            yield demonstration

    with closing(eval_env):
        if eval_env.is_vector:
            raise EnvError(
                f"{eval_env.name} is a vector environment, and episodes are recorded one at a "
                "time. Name one copy with --env (env= in Python)."
            )
        if is_team(eval_env.env):
            raise EnvError(
                f"a Minari dataset holds one agent's steps, and {eval_env.name} has a team."
            )
        spaces = eval_env.env.observation_space, eval_env.env.action_space
        write_demonstrations(given_path(out), demonstrations(), *spaces)
    return Evaluation(played)
