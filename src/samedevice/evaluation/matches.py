"""Playing a game against an opponent: random play, another agent, or a function."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from samedevice.envs.base import Episode
from samedevice.envs.reports import outcomes
from samedevice.errors import OptionError, did_you_mean
from samedevice.nn.agent import Agent, TeamAgent

RANDOM = "random"


class Manner(NamedTuple):
    """How an evaluation is played: `evaluate`'s arguments of these names."""

    episodes: int
    seed: int
    max_steps: int
    deterministic: bool = True
    opponent: Any = None
    team: str | None = None


def check_opponent(how: Manner) -> None:
    if (opponent := how.opponent) is None:
        if how.team is not None:
            raise OptionError("team says which one the agent plays against an opponent. Name one.")
    elif not (isinstance(opponent, Agent | TeamAgent) or callable(opponent) or opponent == RANDOM):
        is_path = isinstance(opponent, str | os.PathLike)
        raise OptionError(
            f"opponent cannot be {opponent!r:.80}: expected 'random', an agent, or a function of "
            "(observation, info)." + " Open a run's agent with sd.load." * is_path
        )


def sides(name: str, teams: Sequence[str], chosen: str | None) -> list[str]:
    """The teams that the agent plays in turn."""
    known = [*dict.fromkeys(teams)]
    if len(known) < 2:
        raise OptionError(f"an opponent needs a game of two teams or more, which {name} is not.")
    if chosen is not None and str(chosen) not in known:
        hint = did_you_mean(str(chosen), known)
        raise OptionError(f"{name} has no team {chosen!r}, only {', '.join(known)}.{hint}")
    return known if chosen is None else [str(chosen)]


def as_played_by(team: str, episode: Episode) -> Episode:
    """A whole game's episode, as one team's."""
    own = replace(
        episode, total_reward=episode.returns[team], returns={team: episode.returns[team]}
    )
    return with_outcome(own, outcomes(episode.returns)[team])


def with_outcome(episode: Episode, outcome: float) -> Episode:
    shares = {"win": outcome == 1, "draw": outcome == 0.5, "loss": outcome == 0}
    return replace(episode, info=episode.info | {name: float(x) for name, x in shares.items()})
