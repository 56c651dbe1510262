"""`sd.record`: episodes of an agent, a script or a person, as a Minari dataset."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from samedevice.envs.episodes import Episode
from samedevice.envs.factory import EnvFactory, is_team
from samedevice.errors import EnvError, OptionError
from samedevice.evaluation.eval_env import Choose, EvalEnv, choosing_at_random, choosing_with
from samedevice.evaluation.evaluate import Evaluation, check_episodes
from samedevice.nn.agent import Agent, TeamAgent, agent_for
from samedevice.runs.demonstrations import Demonstration, write_demonstrations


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
        own = agent_for(player.policy, player.env_factory, seed)
        choose = choosing_with(own, deterministic=deterministic)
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
            yield eval_env.demonstrate(choose, each, max_steps)
            played.append(eval_env.checked.stats.episode())

    with closing(eval_env):
        if is_team(eval_env.env):
            raise EnvError(
                f"a Minari dataset holds one agent's steps, and {eval_env.name} has a team."
            )
        spaces = eval_env.env.observation_space, eval_env.env.action_space
        write_demonstrations(Path(out).expanduser(), demonstrations(), *spaces)
    return Evaluation(played)


def _choosing_by_calling(function: Any) -> Choose:
    return lambda name, slot: function(slot.observation, slot.info)
