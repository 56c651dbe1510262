"""Turning a model that Stable-Baselines3 saved into an agent."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from samedevice.agents.agent import Agent
from samedevice.config import Options
from samedevice.config.files import Config, read_document
from samedevice.envs.making.factory import EnvFactory
from samedevice.envs.spaces.masks import declares_mask
from samedevice.envs.spaces.nested import Arrays
from samedevice.envs.spaces.observations import ObservationCodec
from samedevice.errors import EnvError, RunError, SamedeviceError, warn
from samedevice.integrations.sb3.archive import Model, zoo_files
from samedevice.integrations.sb3.networks import Networks
from samedevice.integrations.sb3.statistics import (
    NO_STATISTICS,
    LastObservations,
    Statistics,
    read_statistics,
    statistics_of,
)
from samedevice.nn.spec import cameras_in
from samedevice.placement import download
from samedevice.runs.folder import RunFolder
from samedevice.training.agent_extras import StoredExtras
from samedevice.training.built_in import BUILT_IN
from samedevice.training.rebuilding import build_algorithms, restore_algorithms

# A trainer is built only for its networks.
UNUSED_BUFFER = 2000
# Enough to show roughly where episodes begin.
FIRST_OBSERVATIONS = 16
ZOO_KEYS = ("env_wrapper", "vec_env_wrapper", "frame_stack")


def import_sb3(
    path: str | os.PathLike[str],
    env: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    vecnormalize: str | os.PathLike[str] | bool | None = None,
    trust_code: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    atari: bool = False,
    frame_stack: int | None = None,
) -> Agent:
    """Return an agent that acts as a saved model of Stable-Baselines3 does, and write it in `out`.

    The model is of PPO, MaskablePPO, A2C, DQN, SAC, TD3 or TQC, with built-in networks. `env` is
    one copy of what it was trained on; `frame_stack` stands for a `VecFrameStack`, and `atari` for
    `make_atari_env`. `vecnormalize` names the statistics of a `VecNormalize`, which are by default
    looked for beside the model, and need `trust_code`.
    """
    path = Path(path).expanduser()
    if not path.is_file() and path.with_name(f"{path.name}.zip").is_file():  # as its `load` does
        path = path.with_name(f"{path.name}.zip")
    if folder := None if out is None else RunFolder(out):
        folder.require_unused()
    given: dict[str, Any] = {"env_kwargs": env_kwargs, "wrappers": wrappers, "atari": atari}
    given |= {} if frame_stack is None else {"frame_stack": frame_stack}
    model, parsed = Model(path), Options.parse(given)
    with _blamed(path):
        networks = Networks(model)
    factory = EnvFactory(env, parsed.env_kwargs, parsed.wrappers, atari=parsed.atari)
    with _one_copy(factory) as copy, _blamed(path):
        space = copy.observation_space
        statistics = _statistics(model, networks, copy, vecnormalize, trust_code)
    reads_mask, codec = declares_mask(space), ObservationCodec(space)
    has_images = bool(codec.images or cameras_in(codec))
    with _blamed(path):
        options = given | networks.options(needs_extractor=reads_mask or has_images)
        options |= {"gamma": model.data["gamma"], "use_masking": networks.is_maskable or reads_mask}
        options |= statistics.options(codec, parsed.frame_stack)
        steps = max(int(model.data.get("num_timesteps", 0)), 0)
    buffer = {} if networks.algorithm == "ppo" else {"buffer_size": UNUSED_BUFFER}
    implied = Config(options | buffer, {})
    with BUILT_IN[networks.algorithm](
        env, n_envs=1, seed=0, device="cpu", config=implied
    ) as trainer:
        policy, manifest, source = trainer.agent.policy, trainer._run.manifest(), trainer.agent
    if networks.is_maskable:  # if the environment gives no masks, `act` has to be given them
        policy.spec = policy.spec.model_copy(update={"masked": True})
    elif policy.spec.masked:
        warn("the model only read the action mask in its observation. The agent also obeys it.")
    with _blamed(path):
        ours = download(policy.state_dict())
        normaliser = statistics.normaliser(policy.spec.observations) if statistics.moments else {}
        weights, own = networks.converted(policy.spec, ours["normaliser.image_scale"], parsed.atari)
        _require_fit(weights := weights | normaliser, ours, own)
    shape = {name: value for name, value in manifest.options.items() if name in options}
    manifest = manifest.model_copy(
        update={"steps": steps, "options": shape, "policy": policy.spec}
        | {"reward_scales": [statistics.reward_scale or 1.0]}
    )
    critics = {f"0.{name}": array for name, array in _single(own).items()}
    extras = StoredExtras(policy, manifest, critics, None)
    algorithms = build_algorithms(trainer.algorithm, policy, manifest)
    restore_algorithms(extras, algorithms, ours | _single(weights))
    if folder:
        with folder.locked():
            folder.add(manifest, extras.weights(), None, keep=1)
    agent = Agent(policy, source.env_factory, None, extras)
    agent.exploration_rate = source.exploration_rate
    return agent


@contextmanager
def _blamed(path: Path) -> Iterator[None]:
    try:
        yield
    except EnvError as error:
        raise EnvError(f"{error}{_as_the_zoo_made_it(path)}") from error.__cause__
    except SamedeviceError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise RunError(
            f"{path} does not hold the networks of a built-in policy for this environment: "
            f"{error!r:.200}"
        ) from error


def _as_the_zoo_made_it(model: Path) -> str:
    """A sentence on the environment, if RL Zoo has saved the model's settings beside it."""
    with suppress(SamedeviceError):
        for file in filter(Path.is_file, zoo_files(model, "config.yml")):
            values = read_document(file).values
            if found := [f"{key}: {values[key]!s:.200}" for key in ZOO_KEYS if values.get(key)]:
                return f" {file} has {' and '.join(found)}."
    return ""


def _statistics(
    model: Model, networks: Networks, env: gym.Env, given: Any, trust_code: bool
) -> Statistics:
    if given is not None and given is not True:
        return read_statistics(Path(given).expanduser(), trust_code) if given else NO_STATISTICS

    @cache
    def first_observations() -> list[Any]:
        return [deepcopy(env.reset(seed=seed)[0]) for seed in range(FIRST_OBSERVATIONS)]

    last = LastObservations(model, env.observation_space, is_on_policy=networks.algorithm == "ppo")
    return statistics_of(model.path, last, first_observations, trust_code)


@contextmanager
def _one_copy(factory: EnvFactory) -> Iterator[gym.Env]:
    env = factory.make()
    try:
        if not isinstance(env, gym.Env):
            raise EnvError(f"{factory.name} is no single Gymnasium environment. Name one copy.")
        yield env
    finally:
        factory.close(env)


def _require_fit(weights: Arrays, ours: Arrays, own: Arrays) -> None:
    if not all(np.isfinite(array).all() for array in (weights | own).values()):
        raise ValueError("a weight is not finite")
    for name, array in weights.items():
        if (had := array.shape) != (has := ours[name].shape):
            times = had[1] // has[1] if name.endswith("convolutions.0.weight") else 0
            raise EnvError(
                f"the model's {name} has shape {had}, and for this environment it needs {has}. "
                + f"If it had a VecFrameStack, pass --frame-stack {times}. " * (times > 1)
                + "Use the arguments and wrappers that it was trained with."
            )


def _single(arrays: Arrays) -> Arrays:
    return {name: np.array(array, np.float32, order="C") for name, array in arrays.items()}
