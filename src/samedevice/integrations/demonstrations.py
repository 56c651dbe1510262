"""Writing demonstrations as a local Minari dataset."""

import re
import shutil
import string
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from samedevice.envs.spaces.masks import MASK_KEYS
from samedevice.envs.spaces.nested import (
    children,
    is_packed,
    is_text,
    label,
    leaves,
    replace_leaves,
)
from samedevice.errors import EnvError, OptionError, RunError, require_extra
from samedevice.storage.files import retrying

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
    encoding = lossless(observation_space, action_space)
    unfinished = folder.absolute() / ".unfinished"  # Minari mishandles a relative path
    try:
        unfinished.mkdir(parents=True)
        storage = MinariStorage.new(unfinished, observation_space, action_space, **encoding)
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


def lossless(*recorded: spaces.Space) -> dict[str, Any]:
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
