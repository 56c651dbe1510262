"""Which environment an evaluation plays in: the training's, made again, or `eval_env`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from samedevice.envs.factory import EnvFactory
from samedevice.envs.stored import StoredEnv
from samedevice.errors import RunError, warn


@dataclass(frozen=True)
class EnvSource:
    """An agent's `env_factory`, together with the option that stepping its environment needs."""

    factory: Callable[..., EnvFactory]
    autoreset: str | None

    def __call__(self, *given: Any) -> EnvFactory:
        return self.factory(*given)


def eval_factory(training: EnvFactory, eval_env: Any) -> EnvFactory:
    """`eval_env` gets the training's arguments and wrappers only if it has the training's name."""
    if isinstance(eval_env, EnvFactory):
        return eval_env
    kwargs: dict[str, Any] = {}
    if isinstance(eval_env, partial) and not eval_env.args:  # so that its own arguments win
        eval_env, kwargs = eval_env.func, eval_env.keywords
    own = EnvFactory(eval_env)
    if own.name == training.name and not own.is_instance:
        return training.amended(eval_env, kwargs)
    if training.wrappers and not own.is_instance:
        warn(
            f"eval_env is {own.name} and not {training.name}, so it is made without the wrappers "
            "of the training. If it needs them, give a function that applies them."
        )
    return replace(training.amended(eval_env, {}, ()), kwargs=kwargs)


def reopened(stored: StoredEnv, *, trust_code: bool) -> EnvFactory:
    """A run's stored `eval_env`, behind the same gate as its `env`."""
    again = "give it again with --eval-env (eval_env= in Python)"
    if stored.source is None or stored.kwargs is None or stored.wrappers is None:
        raise RunError(
            f"the run could not store its eval_env, {stored.name!r:.80}, which had no name or JSON "
            f"form: {again}."
        )
    if stored.needs_trust and not trust_code:
        raise RunError(
            f"the run names code or files to open: eval_env is {stored.source!r:.200}, with "
            f"arguments {stored.kwargs!r:.200} and wrappers {stored.wrappers!r:.200}. If you trust "
            f"it, pass --trust-code (trust_code=True), or {again}."
        )
    return stored.factory(trust_code=trust_code)
