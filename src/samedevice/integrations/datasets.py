"""Reading a Minari dataset, or Unity's demonstrations, as one batch."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from samedevice.data.rollout import Batch
from samedevice.envs.base import PolicyGroup
from samedevice.envs.spaces.actions import CHOICES, CONTROLS, ActionCodec
from samedevice.envs.spaces.frames import padding_frame
from samedevice.envs.spaces.masks import MASK, MASK_KEYS, branches_are_open, declares_mask
from samedevice.envs.spaces.nested import Arrays, ContractError, take_row
from samedevice.envs.spaces.observations import ObservationCodec, not_finite
from samedevice.envs.spaces.packing import indexable
from samedevice.envs.stepping.outcomes import outcome_text
from samedevice.envs.stepping.slots import AgentSlot
from samedevice.errors import OptionError, SamedeviceError, require_extra
from samedevice.integrations.demonstrations import lossless
from samedevice.integrations.minari import METADATA, check_dataset
from samedevice.integrations.unity.demonstrations import demo_episodes, demo_files
from samedevice.nn.spec import PolicySpec
from samedevice.trust import DamagedError

Recorded = Mapping[str, Any]
"""An episode as Minari gives it, with one more observation and info than it has actions."""


def read_dataset(source: str, spec: PolicySpec, *, outcomes: bool = False) -> Batch:
    """Return all episodes end to end, as a rollout, [T, 1, ...], checked against the spaces.

    A rollout has T + 1 observations, and the last one here is the first again.
    """

    def read(episodes: Iterator[Recorded]) -> list[Batch]:
        return [_episode(x, source, spec, outcomes) for x in episodes if len(x["rewards"])]

    if files := demo_files(source):
        parts = read(demo_episodes(files, spec))
    else:
        with _opened(source, spec) as storage:
            recorded = storage.observation_space, storage.action_space
            if difference := spec.difference(*recorded, "the environment", ordered=False):
                raise OptionError(
                    f"the demonstrations in {source} are from another task: {difference}.", "demos"
                )
            parts = read(storage.get_episodes(range(storage.total_episodes)))
    if not parts:
        raise OptionError(f"the demonstrations in {source} are empty. Record at least one episode.")

    def states(each: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([*(array[:-1] for array in each), each[0][:1]])[:, None]

    def steps(each: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(each)[:, None]

    seen = {name: [part.observations[name] for part in parts] for name in parts[0].observations}
    cut = [part.truncated[-1] for part in parts]
    return Batch(
        {name: states(each) for name, each in seen.items()},
        states([part.starts for part in parts]),
        {name: steps([part.actions[name] for part in parts]) for name in parts[0].actions},
        steps([part.rewards for part in parts]),
        steps([part.truncated for part in parts]),
        {name: np.stack([array[-1] for array in each])[cut] for name, each in seen.items()},
        outcomes=[step for part in parts for step in part.outcomes or ()] or None,
    )


def dataset_group(source: str, *, use_masking: bool) -> tuple[PolicyGroup, Arrays | None]:
    """What an environment would tell: its spaces and masks, and a first observation."""
    if demo_files(source):
        raise OptionError(
            f"{source} is for Unity, and is learned from beside its game: give it as demos."
        )
    with _opened(source, None) as storage:
        space, first = storage.observation_space, None
        has_masks = declares_mask(space)
        for episode in storage.get_episodes(range(min(storage.total_episodes, 1))):
            has_masks |= any(key in (episode.get("infos") or {}) for key in MASK_KEYS)
            row = (codec := ObservationCodec(space)).blank()
            codec.write(take_row(episode["observations"], 0), row, 0)
            first = take_row(row, 0)
        masked = has_masks and use_masking and bool(ActionCodec(storage.action_space).branches)
        return PolicyGroup(space, storage.action_space, masked), first


@contextmanager
def _opened(source: str, spec: PolicySpec | None) -> Iterator[Any]:
    require_extra("imitation", "learning from demonstrations", "minari", "h5py", "PIL")
    from minari.dataset.minari_storage import MinariStorage

    data = _locate(source)
    try:
        check_dataset(data, spec)
        storage = MinariStorage.read(data.absolute())
        lossless(storage.observation_space, storage.action_space)
        yield storage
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


def _episode(episode: Recorded, source: str, spec: PolicySpec, outcomes: bool) -> Batch:
    """With no axis of agents. Observations are read as the environment's would be."""
    codec, length = spec.actions, len(episode["rewards"])
    given, infos = episode["observations"], episode.get("infos") or {}
    given = indexable(given, spec.observations.space)
    slot = AgentSlot(codec, f"the demonstrations in {source}", use_masking=spec.masked)
    slot.episodes = episode["id"] + 1

    def require(is_sound: np.ndarray, problem: Any) -> None:
        if not is_sound.all():
            slot.stats.length = int(is_sound.reshape(len(is_sound), -1).all(1).argmin())
            raise slot.error(problem)

    seen = _stacks(_observations(given, length + 1, spec, slot), spec)
    actions = {name: array[:length] for name, array in codec.encode(episode["actions"]).items()}
    rewards = np.asarray(episode["rewards"], np.float64).reshape(length)
    require(np.isfinite(rewards.astype(np.float32)), not_finite("the reward", rewards))
    if any(len(array) < length for array in actions.values()):
        raise slot.error("it has fewer actions than rewards.")
    if CHOICES in actions:
        is_choice = (actions[CHOICES] >= 0) & (actions[CHOICES] < codec.branches)
        require(is_choice, f"the action is outside {codec.space}.")
    if CONTROLS in actions:
        require(np.isfinite(actions[CONTROLS]), "the action is masked, or not finite.")
    if spec.masked:
        seen[MASK] = _masks(given, infos, length, slot)
        is_legal = np.take_along_axis(seen[MASK][:-1], actions[CHOICES] + codec.offsets, 1)
        require(is_legal, "the action is masked, or not finite.")

    times, is_terminal = np.arange(length + 1), bool(episode["terminations"][length - 1])
    batch = Batch(seen, times == 0, actions, rewards, (times[1:] == length) & (not is_terminal))
    if outcomes:
        finals = {length: take_row(given, length)} if is_terminal else {}
        batch.outcomes = [[outcome_text(take_row(infos, t), finals.get(t))] for t in times[1:]]
    return batch


def _observations(given: Any, count: int, spec: PolicySpec, slot: AgentSlot) -> Arrays:
    codec = spec.observations.unshifted
    arrays = {name: row.repeat(count, 0) for name, row in codec.blank().items()}
    try:
        codec.write(given, arrays, slice(None))
        for slot.stats.length in () if codec.fits(arrays) else range(count):
            codec.check(arrays, slot.stats.length)
    except ContractError as error:
        raise slot.error(error) from None
    return arrays


def _stacks(frames: Arrays, spec: PolicySpec) -> Arrays:
    if (depth := spec.frame_stack) > 1:
        padding = padding_frame(frames, spec.stack_padding)
        for name, array in frames.items():
            padded = np.concatenate([padding.get(name, array[:1]).repeat(depth - 1, 0), array])
            frames[name] = padded[np.arange(len(array))[:, None] + np.arange(depth)]
    return spec.observations.for_policy(frames)


def _masks(given: Any, infos: Mapping[str, Any], length: int, slot: AgentSlot) -> np.ndarray:
    """Where none was recorded, or a final one leaves no choice, everything counts as legal."""
    codec, in_infos = slot.actions, {key: infos[key] for key in MASK_KEYS if key in infos}
    masks = np.ones((length + 1, codec.mask_width), bool)
    for t in range(length + 1):
        slot.observation, slot.info = take_row(given, t), take_row(in_infos, t)
        slot.stats.length = t
        masks[t] = True if (mask := slot.mask(final=t == length)) is None else mask
    masks[-1:] |= np.repeat(~branches_are_open(masks[-1:], codec), codec.branches, axis=1)
    return masks
