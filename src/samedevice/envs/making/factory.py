"""Making an environment from any of the ways to name one."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from samedevice.config import references
from samedevice.config.curriculum import Parameters
from samedevice.envs.making import atari
from samedevice.envs.making.constructors import adapted_constructors
from samedevice.envs.making.interface import checked_interface, is_env, without_tensors
from samedevice.envs.making.normalisers import check_normalisers
from samedevice.envs.making.registry import hint_for, register_plugin
from samedevice.envs.making.simulators import Simulator, simulator_named
from samedevice.errors import EnvError, OptionError, warn

ARGUMENTS_OF_MAKE = ("max_episode_steps", "disable_env_checker")
NO_ENV = "<dataset>"
"""The source of a run that has learned from a dataset, and has no eval_env."""


@dataclass(frozen=True)
class EnvFactory:
    """`source` is a Gymnasium id, a reference to code, a class or factory, or an instance."""

    source: Any
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Any] = ()
    registered: Sequence[EnvSpec] = ()
    """The sender's own entries in Gymnasium's registry, which a factory may use."""
    atari: bool = False
    """Whether the game gets the standard preprocessing, inside the wrappers."""
    parameters: Parameters = field(default_factory=dict)
    """Those of a curriculum's last lessons, for evaluations. Training goes by its options."""
    is_for_new_run: bool = False
    is_altered: bool = False
    """Whether a resume has given it other arguments than those of the checkpoint."""

    def __post_init__(self) -> None:
        if isinstance(self.source, str) and "\0" in self.source:
            raise EnvError(f"the environment's name {self.source!r:.200} has a NUL character.")
        if isinstance(self.source, ModuleType) and hasattr(self.source, "env"):  # PettingZoo's
            object.__setattr__(self, "source", self.source.env)

    @property
    def is_instance(self) -> bool:
        return is_env(self.source)

    @property
    def simulator(self) -> Simulator | None:
        """If the source names one, that opens the environments, and `make` cannot."""
        simulator = simulator_named(self.source)
        if simulator and (self.wrappers or self.atari):
            raise OptionError(f"{simulator.name} takes no wrappers.", "wrappers")
        return simulator

    @property
    def name(self) -> str:
        if simulator := simulator_named(self.source):
            return simulator.name
        if isinstance(self.source, str):
            return references.split(self.source)[1]
        if self.is_instance or not callable(self.source):
            core = getattr(self.source, "unwrapped", self.source)
            # EnvPool's `spec` is of a kind of its own, with no id.
            return getattr(getattr(core, "spec", None), "id", type(core).__name__)
        return getattr(getattr(self.source, "func", self.source), "__name__", "<factory>")

    def name_for(self, env: Any) -> str:
        """The name for messages: that of `env` itself, if a nameless function made it."""
        if self.name in ("env", "parallel_env", "raw_env"):  # as all of PettingZoo's are called
            return getattr(env, "metadata", {}).get("name", self.name)
        return EnvFactory(env).name if self.name.startswith("<") else self.name

    def amended(
        self,
        env: Any = None,
        kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] | None = None,
    ) -> "EnvFactory":
        """Replace the parts that are given; `kwargs` key by key."""
        if not inherits(
            env, self.name, self.kwargs and kwargs is None, self.wrappers and wrappers is None
        ):
            return EnvFactory.other(env, kwargs, wrappers, for_atari=self.atari)
        return EnvFactory(
            self.source if env is None else env,
            {**self.kwargs, **(kwargs or {})},
            self.wrappers if wrappers is None else wrappers,
            atari=self.atari,
            parameters=self.parameters,
        )

    @classmethod
    def other(
        cls,
        env: Any,
        kwargs: Mapping[str, Any] | None,
        wrappers: Sequence[Any] | None,
        *,
        for_atari: bool,
    ) -> "EnvFactory":
        """An environment that is not the training's. An Atari agent still cannot see raw frames."""
        preprocesses = for_atari and (not is_env(env) or atari.has_raw_frames(env))
        return cls(env, kwargs or {}, wrappers or (), atari=preprocesses)

    def make(self) -> Any:
        """Return a Gymnasium, vector or PettingZoo environment."""
        if self.name == NO_ENV:
            raise EnvError(
                "this agent learned from a dataset, and has no environment of its own. Name one "
                "with --env (env= in Python)."
            )
        if self.simulator:
            raise EnvError(
                f"{self.name} is a program of its own, which can be trained in and evaluated, but "
                "not filmed or recorded."
            )
        self.register()
        self.import_source()
        with adapted_constructors():
            env = self._make_unwrapped()
        if self.atari:
            env = atari.preprocessed(checked_interface(env, self.name), self.name_for(env))
        for wrapper in self.wrappers:
            env = _resolve_wrapper(wrapper)(checked_interface(env, self.name))
        env = atari.as_whole_games(checked_interface(env, self.name), self.name_for(env))
        check_normalisers(env, refuse=self.is_for_new_run)
        # Isaac Lab's and ManiSkill's vector environments are single ones by class.
        if (
            isinstance(env, gym.Env)
            and hasattr(env.unwrapped, "num_envs")
            and not isinstance(env, gym.vector.VectorEnv)
        ):
            return without_tensors(env, self.name_for(env), env.reset(seed=0))[0]
        return env

    def register(self) -> None:
        if isinstance(self.source, str):
            atari.register_games(self.source, is_game=self.atari)
            register_plugin(self.source)
        for spec in self.registered:
            gym.registry.setdefault(spec.id, spec)

    def import_source(self) -> None:
        if isinstance(self.source, str) and (module := references.split(self.source)[0]):
            references.import_source(module)

    def portable(self, *, remote: bool = False) -> "EnvFactory":
        """The factory for another process; `remote` if that is on a machine without our files."""
        if self.is_instance:
            raise EnvError(
                f"an instance of {self.name} lives in this process alone. For workers, runners or "
                "tuning, pass its id, its class or a function that makes one."
            )
        self.register()
        source = self.source
        if simulator := self.simulator:
            return replace(self, source=simulator.source)
        if isinstance(source, str) and _names_code(source):
            source = references.load(source) if remote else source
        elif isinstance(source, str):
            self.import_source()
            source = _Registered(self.name) if self.name in gym.registry else source
        wrappers = [*map(_resolve_wrapper, self.wrappers)] if remote else self.wrappers
        return replace(self, source=source, wrappers=wrappers, registered=_added_to_the_registry())

    def close(self, env: Any) -> None:
        if not self.is_instance:  # an instance is its owner's to close
            env.close()

    def _make_unwrapped(self) -> Any:
        source = self.source
        if isinstance(source, str):
            if source.endswith(".py"):
                raise EnvError(f"name the environment in that file too, as {source}:Name.")
            if not _names_code(source):
                return _make_registered(source, self.kwargs)
            source = references.load(source)
        if self.is_instance and self.kwargs:
            raise OptionError("env_kwargs cannot apply to an instance. Pass its class instead.")
        if self.is_instance or not callable(source):
            return source
        references.check_call(source, "with these env_kwargs, the environment", [], self.kwargs)
        return source(**self.kwargs)


def inherits(env: Any, name: str, loses_kwargs: object, loses_wrappers: object) -> bool:
    """Whether `env` takes the arguments and wrappers of the training's environment, `name`.

    An instance is complete as it is. What a nameless function made matches any name. The last two
    arguments say which the training had and the caller has not replaced.
    """
    if is_env(env):
        return False
    if env is None or name.startswith("<") or EnvFactory(env).name == name:
        return True
    if loses_wrappers and is_bare(env):
        raise OptionError(
            f"{EnvFactory(env).name} is not {name}, so the training's wrappers may not suit it, "
            "and without them the agent may see or do something else. Give them again as "
            "wrappers=, or [] for none.",
            "wrappers",
        )
    if loses_kwargs or loses_wrappers:
        warn(
            f"{EnvFactory(env).name} is not {name}, so it is made without the env_kwargs and "
            "wrappers of the training. Give them again if it needs them."
        )
    return False


def is_bare(env: Any) -> bool:
    """An id or a class has no wrappers, while a function or an instance has those it needs."""
    if isinstance(env, str) and re.fullmatch(r".+:\w+", env):
        env = references.load(env)
    return isinstance(env, str | type)


def _names_code(source: str) -> bool:
    """Tell `module:Name` from `module:Name-v0`, which is an id that the module registers."""
    module, name = references.split(source)
    if not module or re.search(r"[-/]", name):
        return False
    return hasattr(references.import_source(module), name) or name not in gym.registry


def _added_to_the_registry() -> list[EnvSpec]:
    specs = []
    for spec in gym.registry.values():
        entry: Any = spec.entry_point
        if not str(getattr(entry, "__module__", entry)).startswith("gymnasium."):
            with suppress(Exception):  # an entry that cannot be sent may well be unused
                if isinstance(entry, str) and entry.startswith("__main__:"):
                    spec = replace(spec, entry_point=references.load(entry))
                cloudpickle.dumps(spec)
                specs.append(spec)
    return specs


class _Registered:
    """A Gymnasium id together with its entry in the registry."""

    def __init__(self, name: str) -> None:
        self.__name__, self._spec = name, gym.registry[name]
        if isinstance(entry := self._spec.entry_point, str):
            with _explained(name):
                creator: Any = gym.envs.registration.load_env_creator(entry)
            self._spec = replace(self._spec, entry_point=creator)

    def __call__(self, **kwargs: Any) -> gym.Env:
        gym.registry.setdefault(self.__name__, self._spec)
        return _make_registered(self.__name__, kwargs)


def _make_registered(source: str, kwargs: Mapping[str, Any]) -> Any:
    module, name = references.split(source)
    if module:
        references.import_source(module)
    if name in gym.registry and isinstance(entry := gym.registry[name].entry_point, str):
        own = {key: value for key, value in kwargs.items() if key not in ARGUMENTS_OF_MAKE}
        with _explained(name):
            creator = gym.envs.registration.load_env_creator(entry)
        all_kwargs = gym.registry[name].kwargs | own
        references.check_call(creator, "with these env_kwargs, the environment", [], all_kwargs)
    with _explained(name):
        if name in gym.registry and gym.registry[name].entry_point is None:
            return gym.make_vec(name, **kwargs)  # it is registered only as a vector environment
        # Our own checks cover every step, and name the cause where Gymnasium's only assert. And we
        # always reset first, so no step need pass through a wrapper that sees to that.
        spec = replace(gym.registry[name], order_enforce=False) if name in gym.registry else name
        return gym.make(spec, **{"disable_env_checker": True, **kwargs})


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        raise EnvError(f"{name} cannot be made: {error}") from None
    except ModuleNotFoundError as error:
        entry = str(getattr(gym.registry.get(name), "entry_point", ""))
        if not entry.startswith("gymnasium.envs."):
            raise
        family = entry.split(".")[2]
        extra = "jax" if family in ("phys2d", "tabular") else family.replace("_", "-")
        raise EnvError(
            f'{name} cannot be made: {error}. Run: pip install "gymnasium[{extra}]"'
        ) from None
    except gym.error.Error as error:
        if name in gym.registry:
            raise
        if isinstance(error, gym.error.DeprecatedEnv):
            raise EnvError(str(error)) from None
        raise EnvError(
            f"unknown environment {name!r}.{hint_for(name)} Name your "
            "own as file.py:Name, or one that a package registers as package:Name-v0."
        ) from None


def split_wrapper(wrapper: Any) -> tuple[Any, Mapping[str, Any]]:
    """Return a wrapper's code, or its name, and its arguments."""
    if isinstance(wrapper, Mapping) and len(wrapper) == 1:
        ((code, kwargs),) = wrapper.items()
        if isinstance(kwargs or {}, Mapping):
            return code, kwargs or {}
    if isinstance(wrapper, partial) and not wrapper.args:
        return wrapper.func, wrapper.keywords
    if isinstance(wrapper, str) or callable(wrapper):
        return wrapper, {}
    raise OptionError(
        f"{wrapper!r} is no wrapper. Give a callable, a name, or {{name: arguments}}."
    )


def _resolve_wrapper(wrapper: Any) -> Callable[[gym.Env], gym.Env]:
    code, kwargs = split_wrapper(wrapper)
    if isinstance(code, str):
        if ":" not in code:
            module, _, name = code.rpartition(".")
            code = f"{module or 'gymnasium.wrappers'}:{name}"
        code = references.load(code)
    references.check_call(code, "the wrapper", ["env"], kwargs)
    return partial(code, **kwargs)
