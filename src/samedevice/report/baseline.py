"""What random legal actions earn, against which a learning curve is read."""

from contextlib import closing
from statistics import fmean
from time import monotonic

from samedevice.envs.stored import StoredEnv
from samedevice.evaluation.eval_env import Stage, choosing_at_random
from samedevice.evaluation.evaluate import PERIODIC_MAX_STEPS

EPISODES = 100
# A slow environment plays fewer episodes.
SECONDS = 5.0


def random_return(env: StoredEnv, *, trust_code: bool) -> float | str:
    """Return the mean return, or why there is none."""
    if env.needs_trust and not trust_code:
        return "the environment is code, which is run only with --trust-code."
    returns: list[float] = []
    deadline, choose = monotonic() + SECONDS, choosing_at_random(0)
    try:
        with closing(Stage(env.recipe(trust_code=trust_code), "report", use_masking=True)) as stage:
            while not returns or (len(returns) < EPISODES and monotonic() < deadline):
                returns.append(stage.play(choose, len(returns), PERIODIC_MAX_STEPS).total_reward)
    except Exception as error:  # the logs are worth seeing even where the environment is gone
        return f"{type(error).__name__}: {error}"
    return fmean(returns)
