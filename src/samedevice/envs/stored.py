"""An environment as a run records it, and how it is made again without a stranger's code."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import gymnasium as gym
from pydantic import BaseModel, ConfigDict

from samedevice.envs.recipe import EnvRecipe, is_the_same, split_wrapper
from samedevice.errors import RunError
from samedevice.options import references


class StoredEnv(BaseModel):
    """A part is None if it had no name to be found by, such as a lambda or an array."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    source: str | None
    kwargs: dict[str, Any] | None
    wrappers: list[Any] | None

    @classmethod
    def of(cls, recipe: EnvRecipe) -> Self:
        source, kwargs = recipe.source, dict(recipe.kwargs)
        if isinstance(source, partial) and not source.args:
            kwargs, source = source.keywords | kwargs, source.func
        spec = source.spec if recipe.is_instance else None
        if spec and spec.id in gym.registry and not spec.additional_wrappers:
            limit = {"max_episode_steps": spec.max_episode_steps} if spec.max_episode_steps else {}
            source, kwargs = spec.id, {**spec.kwargs, **limit}
        wrappers = [_describe_wrapper(wrapper) for wrapper in recipe.wrappers]
        return cls(
            name=recipe.name,
            source=references.name_of(source),
            kwargs=_as_json(kwargs),
            wrappers=None if None in wrappers else _as_json(wrappers),
        )

    @property
    def needs_trust(self) -> bool:
        return ":" in (self.source or "") or bool(self.wrappers) or _names_a_file(self.kwargs)

    def recipe(
        self,
        env: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] | None = None,
        *,
        trust_code: bool,
    ) -> EnvRecipe:
        """As `EnvRecipe.amended`, but a stored part that is code needs trust."""
        if not is_the_same(env, self.name):
            return EnvRecipe(env, kwargs or {}, wrappers or ())

        def stored(option: str, value: Any, is_code: bool) -> Any:
            flag = f"--{option.replace('_', '-')} ({option}= in Python)"
            if value is None:
                raise RunError(
                    f"the run could not store the {option} of {self.name}, which had no name or "
                    f"JSON form. Give it again with {flag}."
                )
            if is_code and not trust_code:
                raise RunError(
                    f"the run names code or files to open: {option} is {value!r:.200}. If you "
                    f"trust it, pass --trust-code (trust_code=True), or give it again with {flag}."
                )
            return value

        if env is None:
            env = stored("env", self.source, ":" in (self.source or ""))
        if kwargs is None:
            kwargs = stored("env_kwargs", self.kwargs, _names_a_file(self.kwargs))
        if wrappers is None:
            wrappers = stored("wrappers", self.wrappers, bool(self.wrappers))
        return EnvRecipe(env, kwargs, wrappers)


def _describe_wrapper(wrapper: Any) -> Any:
    code, kwargs = split_wrapper(wrapper)
    name = references.name_of(code)
    return {name: dict(kwargs)} if name and kwargs else name


def _as_json(value: Any) -> Any:
    try:
        copy = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return None
    return copy if _same(copy, value) else None


def _same(copy: Any, value: Any) -> bool:
    """JSON turns numeric keys into text, which would make another environment."""
    if isinstance(value, dict):
        return copy.keys() == value.keys() and all(_same(copy[k], value[k]) for k in value)
    if isinstance(value, list | tuple):
        return all(map(_same, copy, value))
    return True


def _names_a_file(value: Any) -> bool:
    """An argument such as MuJoCo's `xml_file` would have the environment read outside the run."""
    if isinstance(value, str):
        return bool(re.search(r"[/\\]|\.[A-Za-z]\w*$", value))
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(map(_names_a_file, parts))
