"""What is played for a report: each run's final agent, and random actions."""

from statistics import fmean
from typing import NamedTuple

from samedevice.envs.making.stored import StoredEnv
from samedevice.errors import warnings_filter
from samedevice.evaluation.evaluate import FRESH_SEED, evaluate, random_episodes
from samedevice.evaluation.players import RANDOM
from samedevice.evaluation.settings import MAX_STEPS
from samedevice.report.runs import Run
from samedevice.training.loading import load

# By default an agent plays until it has had enough episodes and enough steps, or the most episodes.
ENOUGH_EPISODES, ENOUGH_STEPS, MOST_EPISODES = 10, 20_000, 5_000
# Of random play. A slow environment plays fewer episodes.
RANDOM_EPISODES, RANDOM_SECONDS = 100, 5.0
UNTRUSTED = "the environment is code, which is run only with --trust-code."


class Score(NamedTuple):
    """A final agent's mean return."""

    value: float | None
    episodes: int = 0
    remark: str = ""
    """How it falls short of a fresh evaluation."""


def final_score(run: Run, *, episodes: int | None, trust_code: bool) -> Score:
    """Never the best of the training's evaluations, which are short, so that some are lucky."""
    if episodes == 0:
        obstacle = "--episodes is 0."
    elif run.manifest.env.needs_trust and not trust_code:
        obstacle = UNTRUSTED
    else:
        try:
            return _played(run, episodes, trust_code)
        except Exception as error:  # the logs are worth seeing even where the environment is gone
            obstacle = f"{type(error).__name__}: {error!s:.300}"
    steps, returns = run.curve("eval_return")
    if not len(steps) or steps[-1] != run.manifest.steps:
        return Score(None, 0, f"has no final return, since {obstacle}")
    count = run.manifest.options.get("eval_episodes", 0)
    return Score(returns[-1], count, f"has only its last logged evaluation, since {obstacle}")


def _played(run: Run, wanted: int | None, trust_code: bool) -> Score:
    agent = load(run.path, trust_code=trust_code)
    opponent = RANDOM if run.manifest.options.get("self_play") else None
    returns, steps, more = list[float](), 0, wanted or 1 + bool(opponent)
    while more > 0:
        with warnings_filter("ignore"):
            played = evaluate(agent, None, more, FRESH_SEED + len(returns), opponent=opponent)
        lengths = [episode.length for episode in played.episodes]
        returns, steps = returns + played.returns, steps + sum(lengths)
        if MAX_STEPS in lengths:
            return Score(
                fmean(returns), len(returns), f"had an episode cut at {MAX_STEPS:,} steps."
            )
        enough = max(ENOUGH_EPISODES, ENOUGH_STEPS * len(returns) // steps)
        more = min(wanted or min(enough, MOST_EPISODES), 10 * len(returns)) - len(returns)
    return Score(fmean(returns), len(returns))


def random_return(env: StoredEnv, *, trust_code: bool) -> float | str:
    """Return what random legal actions earn, or why that is not known."""
    if env.needs_trust and not trust_code:
        return UNTRUSTED
    try:
        factory = env.factory(trust_code=trust_code)
        played = random_episodes(factory, RANDOM_EPISODES, RANDOM_SECONDS)
    except Exception as error:  # likewise
        return f"{type(error).__name__}: {error}"
    return fmean(episode.total_reward for episode in played)
