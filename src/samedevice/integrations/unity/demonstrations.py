"""Demonstrations from Unity's `.demo` files, for a Unity behaviour or any task of their shapes."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from samedevice.envs.spaces.actions import CHOICES, CONTROLS
from samedevice.envs.spaces.masks import MASK_KEYS
from samedevice.envs.spaces.nested import ContractError, assemble, leaves
from samedevice.errors import OptionError, require_extra
from samedevice.nn.spec import PolicySpec
from samedevice.placement import HOST, require_room

if TYPE_CHECKING:
    from samedevice.integrations.unity.recordings import Recording

SUFFIX = ".demo"
# Parsed, and then as arrays twice over.
BYTES_PER_BYTE = 4


def demo_files(source: str) -> list[Path]:
    """The file that `source` names, or those in that folder. None for a Minari dataset."""
    path = Path(source).expanduser()
    if path.is_dir():
        # macOS leaves a `._NAME` beside each file that it copies to another system.
        files = (each for each in path.iterdir() if not each.name.startswith("._"))
        return sorted(each for each in files if each.suffix.lower() == SUFFIX and each.is_file())
    return [path] if path.suffix.lower() == SUFFIX else []


def demo_episodes(files: list[Path], spec: PolicySpec) -> Iterator[dict[str, Any]]:
    """Yield episodes as Minari does. Of several behaviours' files, the policy's are taken."""
    require_extra("unity", "reading .demo files", "google.protobuf", "PIL")
    from samedevice.integrations.unity.recordings import read_recording

    try:
        size = sum((file := each).stat().st_size for each in files)
        require_room("reading the demonstrations", BYTES_PER_BYTE * size, HOST, "demos")
        recordings = {(file := each): read_recording(each) for each in files}
        own = {path: each for path, each in recordings.items() if each.behavior == spec.behavior}
        for file, recording in (own or recordings).items():  # noqa: B007 (the handlers read it)
            yield from _episodes(recording, spec)
    except OSError as error:
        raise OptionError(f"cannot read {file}: {error.strerror}.", "demos") from None
    except ContractError as error:
        raise OptionError(f"{file} cannot be used: {error}", "demos") from None


def _episodes(recording: "Recording", spec: PolicySpec) -> Iterator[dict[str, Any]]:
    codec, actuators = spec.actions, recording.actuators
    if actuators != (codec.real_width, (*codec.branches,)):
        raise ContractError(f"its actions are {actuators.space}, and the task's {codec.space}.")
    size = sum(np.prod(sensor.shape) for sensor in recording.sensors) * len(recording.infos)
    require_room("decoding the demonstrations", BYTES_PER_BYTE * int(size), HOST, "demos")
    for number, (records, terminated) in enumerate(recording.episodes()):
        infos, acted = recording.infos[records.start : records.stop + 1], recording.acted(records)
        if ((acted[CHOICES] < 0) | (acted[CHOICES] >= codec.branches)).any():
            raise ContractError(f"an action is outside {codec.space}.")
        acted[CONTROLS] = acted[CONTROLS].clip(-1, 1)
        masks = {}
        if spec.masked:  # a person at the keyboard is not held to the mask
            masks[MASK_KEYS[0]] = legal = actuators.masks(infos)
            np.put_along_axis(legal[: len(records)], acted[CHOICES] + codec.offsets, True, axis=1)
        yield {
            "id": number,
            "observations": _observations([s.read(infos) for s in recording.sensors], spec),
            "actions": codec.decode_batch(acted),
            "rewards": [info.reward for info in infos[1:]],
            "terminations": [False] * (len(records) - 1) + [terminated],
            "infos": masks,
        }


def _observations(arrays: list[np.ndarray], spec: PolicySpec) -> Any:
    """Sensors are matched to the space's entries in order, or joined into its one vector."""
    space, count = spec.observations.space, len(arrays[0])
    entries = [*leaves(space, "observation")]
    wanted = [(path, leaf) for path, leaf in entries if not {*path} & {*MASK_KEYS}]
    if spec.behavior:  # a Dict puts obs_10 before obs_2
        wanted.sort(key=lambda entry: len(str(entry[0])))
    found = [array.shape[1:] for array in arrays]
    if len(wanted) == 1 < len(arrays) and all(array.ndim == 2 for array in arrays):
        arrays = [np.concatenate(arrays, axis=1)]
    values: dict[Any, Any] = {path: np.ones((count, *(leaf.shape or ()))) for path, leaf in entries}
    for (path, leaf), array in zip(wanted, arrays, strict=False):
        if array.shape[1:] != leaf.shape and array.ndim == 4:
            array = np.moveaxis(array, 1, -1)
        is_scaled = array.dtype == np.uint8 and leaf.dtype != np.uint8
        values[path] = array / np.float32(255) if is_scaled else array
    if len(wanted) != len(arrays) or any(values[p].shape[1:] != leaf.shape for p, leaf in wanted):
        shapes = [leaf.shape for _, leaf in wanted]
        raise ContractError(f"its observations have the shapes {found}, and the task's {shapes}.")
    return assemble(space, values)
