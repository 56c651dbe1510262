"""What random legal actions earn, against which a learning curve is read."""

from contextlib import closing
from statistics import fmean
from time import monotonic

from samedevice.envs.stored import StoredEnv
from samedevice.evaluation.eval_env import EvalEnv, choosing_at_random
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
        factory = env.factory(trust_code=trust_code)
        with closing(EvalEnv(factory, "report", use_masking=True)) as eval_env:
            while not returns or (len(returns) < EPISODES and monotonic() < deadline):
                episode = eval_env.play(choose, len(returns), PERIODIC_MAX_STEPS)
                returns.append(episode.total_reward)
    except Exception as error:  # the logs are worth seeing even where the environment is gone
        return f"{type(error).__name__}: {error}"
    return fmean(returns)
