"""Demonstrations as local Minari datasets, and any as one batch."""

import re
import shutil
import string
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from samedevice.data.rollout import Batch
from samedevice.envs.base import PolicyGroup
from samedevice.envs.spaces.actions import CHOICES, CONTROLS
from samedevice.envs.spaces.masks import MASK, MASK_KEYS
from samedevice.envs.spaces.nested import (
    Arrays,
    children,
    is_packed,
    is_text,
    label,
    leaves,
    replace_leaves,
    take_row,
)
from samedevice.envs.stepping.buffer import ObservationBuffer
from samedevice.envs.stepping.slots import AgentSlot
from samedevice.errors import EnvError, OptionError, RunError, SamedeviceError, require_extra
from samedevice.integrations.minari import METADATA, check_dataset
from samedevice.integrations.unity.demonstrations import demo_episodes, demo_files
from samedevice.nn.spec import PolicySpec
from samedevice.storage.files import retrying
from samedevice.trust import DamagedError

LONGEST_SENTENCE = 999


@dataclass
class Demonstration:
    """One episode. It has one more observation and mask than it has actions."""

    seed: int
    observations: list[Any] = field(default_factory=list)
    masks: list[np.ndarray] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False


def write_demonstrations(
    folder: Path,
    episodes: Iterable[Demonstration],
    observation_space: spaces.Space,
    action_space: spaces.Space,
) -> None:
    """The dataset appears whole or not at all. Nothing is played before `folder` proves usable."""
    require_extra("imitation", "recording demonstrations", "minari", "h5py")
    import minari
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise RunError(f"{folder} is not empty. Choose another folder for the demonstrations.")
    observation_space = _as_minari_stores(observation_space)
    lossless = _lossless(observation_space, action_space)
    unfinished = folder.absolute() / ".unfinished"  # Minari mishandles a relative path
    try:
        unfinished.mkdir(parents=True)
        storage = MinariStorage.new(unfinished, observation_space, action_space, **lossless)
        for episode in episodes:
            is_last = np.arange(len(episode.actions)) == len(episode.actions) - 1
            buffer = EpisodeBuffer(
                seed=episode.seed,
                observations=_stacked(episode.observations, observation_space),
                actions=_stacked(episode.actions, action_space),
                rewards=episode.rewards,
                terminations=(is_last & episode.terminated).tolist(),
                truncations=(is_last & (not episode.terminated)).tolist(),
                infos={MASK_KEYS[0]: np.array(episode.masks)} if episode.masks else {},
            )
            storage.update_episodes([buffer])
        name = re.sub(r"[^\w-]", "-", folder.name, flags=re.ASCII)
        identity = name if re.search(r"-v\d+$", name) else f"{name}-v0"
        storage.update_metadata({"dataset_id": identity, "minari_version": minari.__version__})
        retrying(lambda: unfinished.rename(folder / "data"))
    except OSError as error:
        raise RunError(f"cannot write in {folder}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _as_minari_stores(space: spaces.Space) -> spaces.Space:
    stored = dict(leaves(space, "observation"))
    for path, leaf in stored.items():
        if is_text(leaf) and not isinstance(leaf, spaces.Text):
            stored[path] = spaces.Text(LONGEST_SENTENCE, min_length=0, charset=string.printable)
        elif is_packed(leaf) and not is_text(leaf):
            kind = type(leaf).__name__
            raise EnvError(f"{label('observation', path)} is a {kind}, which Minari cannot store.")
    return replace_leaves(space, stored.get)


def _lossless(*recorded: spaces.Space) -> dict[str, Any]:
    """Minari's arguments. Its last release for Python 3.10 takes any bytes for a JPEG image."""
    from minari.dataset.minari_storage import MinariStorage

    if hasattr(MinariStorage, "jpeg_encoding"):
        return {"jpeg_encoding": False}
    if any(leaf.dtype == np.uint8 for each in recorded for _, leaf in leaves(each, "observation")):
        raise OptionError(
            "demonstrations with uint8 arrays, such as images, need Minari 0.5.4, and so Python "
            "3.11. Earlier releases compress them with loss."
        )
    return {}


def _stacked(values: list[Any], space: spaces.Space) -> Any:
    if is_text(space):
        return values
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return np.array([np.reshape(value, space.shape or ()) for value in values], space.dtype)
    parts = {key: _stacked([v[key] for v in values], child) for key, child in children(space)}
    return parts if isinstance(space, spaces.Dict) else tuple(parts.values())


def read_demonstrations(source: str, spec: PolicySpec) -> Batch:
    """Return all episodes end to end, as a rollout, [T, 1, ...], checked against the spaces."""
    if files := demo_files(source):
        episodes = demo_episodes(files, spec)
        steps = [step for episode in episodes for step in _transitions(episode, source, spec)]
    else:
        steps = _minari_transitions(source, spec)
    if not steps:
        raise OptionError(f"the demonstrations in {source} are empty. Record at least one episode.")

    def column(name: str, rows: list[Arrays]) -> np.ndarray:
        return np.array([row[name] for row in rows])[:, None]

    actions = {name: column(name, steps) for name in (CHOICES, CONTROLS) if name in steps[0]}
    seen = [name for name in steps[0] if name not in (*actions, "first", "truncated")]
    # A rollout has T + 1 observations. The last one here is the first again.
    observations = {name: column(name, [*steps, steps[0]]) for name in seen}
    starts, truncated = column("first", [*steps, steps[0]]), column("truncated", steps)
    return Batch(observations, starts, actions, np.zeros(truncated.shape), truncated)


def _minari_transitions(source: str, spec: PolicySpec) -> list[Arrays]:
    require_extra("imitation", "learning from demonstrations", "minari", "h5py", "PIL")
    from minari.dataset.minari_storage import MinariStorage

    data = _locate(source)
    try:
        check_dataset(data, spec)
        storage = MinariStorage.read(data.absolute())
        recorded = storage.observation_space, storage.action_space
        if difference := spec.difference(*recorded, "the environment", ordered=False):
            raise OptionError(
                f"the demonstrations in {source} are from another task: {difference}.", "demos"
            )
        _lossless(*recorded)
        episodes = storage.get_episodes(range(storage.total_episodes))
        return [step for episode in episodes for step in _transitions(episode, source, spec)]
    except DamagedError as error:
        raise OptionError(
            f"the demonstrations in {source} are damaged: {error}.", "demos"
        ) from None
    except SamedeviceError:
        raise
    except Exception as error:  # Minari and HDF5 raise all sorts
        problem = f"{type(error).__name__}: {error}"
        raise OptionError(f"the demonstrations in {source} are damaged ({problem:.200}).") from None


def _locate(source: str) -> Path:
    from minari.storage import get_dataset_path

    path = Path(source).expanduser()
    places = [path / "data", path, path.parent] if path.is_file() else [path / "data", path]
    if not path.exists() and re.search(r"-v\d+$", source):
        places.append(get_dataset_path(source) / "data")
    for place in places:
        if (place / METADATA).is_file():
            return place
    problem = (
        f"holds no Minari dataset (data/{METADATA}) and no .demo file"
        if path.exists()
        else "does not exist"
    )
    raise OptionError(f"{source} {problem}. `samedevice record` writes demonstrations.", "demos")


def _transitions(episode: Mapping[str, Any], source: str, spec: PolicySpec) -> Iterator[Arrays]:
    """Read each observation as the environment's would be read, with its mask and frames."""
    if not (length := len(episode["rewards"])):
        return
    codec, infos = spec.actions, episode.get("infos") or {}
    slot = AgentSlot(codec, f"the demonstrations in {source}", use_masking=spec.masked)
    slot.episodes = episode["id"] + 1
    masks = {key: infos[key] for key in MASK_KEYS if key in infos}
    if spec.masked:  # where no mask was recorded, everything counts as legal
        slot.mask_method = lambda: np.ones(codec.mask_width, bool)
    group = PolicyGroup(spec.observations.space, codec.space, spec.masked)
    buffer = ObservationBuffer(group, 1, lambda row: slot, spec)
    actions = codec.encode(episode["actions"])
    for t in range(length):
        slot.observation, slot.info = take_row(episode["observations"], t), take_row(masks, t)
        slot.stats.length = t
        buffer.observe(0, slot, first=t == 0)
        buffer.check()
        seen, taken = buffer.view.observations, {k: a[t : t + 1] for k, a in actions.items()}
        choices = taken.get(CHOICES, np.zeros(0))
        if ((choices < 0) | (choices >= codec.branches)).any():
            raise slot.error(f"the action is outside {codec.space}.")
        if not codec.allows(taken, seen.get(MASK)):
            raise slot.error("the action is masked, or not finite.")
        truncated = t == length - 1 and not episode["terminations"][t]
        flags = {"first": np.array(t == 0), "truncated": np.array(truncated)}
        seen = spec.observations.for_policy(seen)
        yield {name: array[0].copy() for name, array in (seen | taken).items()} | flags
