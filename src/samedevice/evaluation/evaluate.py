"""Playing whole episodes: to measure an agent, or to record them as a Minari dataset."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from samedevice.accelerate import ActorAccelerator, torch_settings
from samedevice.config import Options
from samedevice.envs.base import Episode, mean_info
from samedevice.envs.factory import EnvFactory
from samedevice.envs.interface import is_team
from samedevice.envs.spaces import Arrays
from samedevice.errors import EnvError, OptionError, warn
from samedevice.evaluation.batch_play import BatchAgent, play_batch
from samedevice.evaluation.eval_env import Choose, EvalEnv, choosing_at_random, choosing_with
from samedevice.evaluation.screen import showing, watching
from samedevice.evaluation.video import Video, rendering
from samedevice.nn.agent import Agent, TeamAgent
from samedevice.placement import is_small
from samedevice.runs.demonstrations import Demonstration, write_demonstrations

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
    autoreset: str | None = None,
    render: bool = False,
) -> Evaluation:
    """Play episodes reset with `seed`, `seed + 1`, ..., cutting each at `max_steps`.

    A vector environment is reset once, with `seed`, and its N sub-environments play the episodes in
    turn. A team's return is each step's mean reward over the agents present, summed.

    `env` is by default the environment that the agent was trained on. That one also gets the
    `env_kwargs` and `wrappers` of the training, unless others are given. `video` names an .mp4,
    .webm or .gif file for the episodes. `autoreset` is as in training, and by default the same.
    `render` shows the episodes as they are played.
    """
    if not isinstance(agent, Agent | TeamAgent):
        raise OptionError("evaluate takes an agent: trainer.agent, or what sd.load returns.")
    check_episodes(episodes, seed, max_steps)
    autoreset = autoreset or getattr(agent.env_factory, "autoreset", None)
    options = Options.parse({"fused": False, "autoreset": autoreset})
    factory = agent.env_factory(env, env_kwargs, wrappers)
    if render and video:
        raise OptionError("an environment draws on the screen or for a video. Ask for one.")
    factory = showing(factory) if render else factory
    with ExitStack() as closer:
        camera = video and closer.enter_context(Video(Path(video).expanduser()))
        stage = EvalEnv.for_policy(
            agent.policy, rendering(factory) if video else factory, "evaluation"
        )
        closer.callback(stage.close)
        watch: Any = partial(camera.film, stage.env, stage.name) if camera else None
        watch = closer.enter_context(watching(stage.env, stage.name)) if render else watch
        result = play(
            agent, stage, options, episodes, seed, max_steps, watch, deterministic=deterministic
        )
    if cut := sum(episode.length == max_steps for episode in result.episodes):
        warn(f"{cut} of {episodes} episodes were cut at max_steps, {max_steps:,} steps.")
    return result


def play(
    agent: Agent | TeamAgent,
    stage: EvalEnv,
    options: Options,
    episodes: int,
    seed: int,
    max_steps: int,
    watch: Callable[[], object] | None = None,
    *,
    deterministic: bool = True,
) -> Evaluation:
    if stage.is_vector:
        assert isinstance(agent, Agent)
        with stage.seeded(seed), torch_settings(small=is_small(agent.policy)):
            envs = stage.batch(seed, agent.policy.spec.frame_stack, options.autoreset)
            player = BatchAgent(agent.policy, envs, seed, deterministic=deterministic)
            player.epsilon = agent.exploration_rate
            return Evaluation(play_batch(envs, player, episodes, max_steps, watch))
    choose = choosing_with(_twin(agent, seed, options), deterministic=deterministic)
    with torch_settings(small=is_small(agent.policy)):
        seeds = range(seed, seed + episodes)
        return Evaluation([stage.play(choose, each, max_steps, watch) for each in seeds])


def check_episodes(episodes: int, seed: int, max_steps: int) -> None:
    for name, value, least in (
        ("episodes", episodes, 1),
        ("seed", seed, 0),
        ("max_steps", max_steps, 1),
    ):
        if not hasattr(value, "__index__") or value < least:
            raise OptionError(f"{name} cannot be {value!r}: expected a whole number from {least}.")


def _twin(agent: Agent | TeamAgent, seed: int, options: Options | None = None) -> Agent | TeamAgent:
    """A second agent on the same policy, so that the caller's keeps its memory.

    It uses kernels only with the `options` of a trainer, which has paid for loading them.
    """
    twin = agent._sibling(agent.policy, seed)
    if isinstance(twin, Agent) and twin.device.type == "cpu":
        accelerator = ActorAccelerator(twin.policy)
        accelerator.refresh(options or Options(fused=False))
        noise = twin.policy.head.draw_noise(np.random.default_rng(0), 1)
        greedy = {name: np.zeros_like(array) for name, array in noise.items()}

        def choose(arrays: Arrays) -> Arrays:
            actor = accelerator.actor({name: a.copy() for name, a in (greedy | arrays).items()})
            for name, array in arrays.items():
                actor.inputs[name][...] = array
            return actor.run()

        twin._choose = choose
    return twin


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
    max_steps: int = 100_000,
) -> Evaluation:
    """Play episodes as `evaluate` does, and write them, masks included, in the folder `out`.

    `player` is an agent, a function of (observation, info) that returns an action, or "random"
    for uniformly random legal actions.
    """
    check_episodes(episodes, seed, max_steps)
    choose: Choose
    if isinstance(player, Agent | TeamAgent):
        factory = player.env_factory(env, env_kwargs, wrappers)
        eval_env = EvalEnv.for_policy(player.policy, factory, "recording")
        choose = choosing_with(_twin(player, seed), deterministic=deterministic)
    elif env is not None and (callable(player) or player == "random"):
        factory = EnvFactory(env, env_kwargs or {}, wrappers or ())
        eval_env = EvalEnv(factory, "recording", use_masking=True)
        choose = _choosing_by_calling(player) if callable(player) else choosing_at_random(seed)
    else:
        raise OptionError(
            "record takes an agent; or an env, with 'random' or a function of (observation, info)."
        )
    played: list[Episode] = []

    def demonstrations() -> Iterator[Demonstration]:
        for each in range(seed, seed + episodes):
            with eval_env.seeded(each):
                demonstration = eval_env.demonstrate(choose, each, max_steps)
            yield demonstration
            played.append(eval_env.checked.stats.episode())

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
        write_demonstrations(Path(out).expanduser(), demonstrations(), *spaces)
    return Evaluation(played)


def _choosing_by_calling(function: Any) -> Choose:
    return lambda name, slot: function(slot.observation, slot.info)
