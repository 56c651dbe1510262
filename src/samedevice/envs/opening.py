"""From a recipe to stepping environments, of whichever sort it turns out to make."""

from collections.abc import Sequence

import gymnasium as gym

from samedevice.config import Options
from samedevice.envs.base import SubEnv, VecEnv
from samedevice.envs.factory import EnvFactory
from samedevice.envs.sync import SyncVectorEnv
from samedevice.envs.team import TeamGroup
from samedevice.envs.vector import VectorGroup
from samedevice.errors import EnvError, OptionError


def open_here(factory: EnvFactory, copies: Sequence[SubEnv], options: Options) -> VecEnv:
    """Make the copies in this process. A vector environment brings its own number of them."""
    first = factory.make()
    if isinstance(first, gym.vector.VectorEnv):
        name = factory.name_for(first)
        if options.workers or options.runners:
            factory.close(first)
            raise EnvError(
                f"{name} is a vector environment, which steps its own copies. For workers or "
                "runners, pass what makes one copy."
            )
        if options.n_envs not in (None, first.num_envs):
            factory.close(first)
            raise OptionError(
                f"n_envs is {options.n_envs}, but {name} has {first.num_envs} copies. Leave it out."
            )
        return VectorGroup(factory, first, copies[0], options)
    if factory.is_instance and len(copies) > 1:
        raise OptionError(
            f"n_envs is {len(copies)}, but an instance is one environment. Pass its id, its class "
            "or a function that makes one."
        )
    envs = [first, *(factory.make() for _ in copies[1:])]
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
        raise EnvError(
            "the factory returns the same environment every time. Make a new one on each call, or "
            "set n_envs=1."
        )
    return (SyncVectorEnv if isinstance(first, gym.Env) else TeamGroup)(
        factory, envs, copies, options
    )
