"""One checkpoint: a folder that appears whole or not at all, and a manifest that vouches for it."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, model_validator
from safetensors import safe_open
from typing_extensions import Self

from samedevice.config import Options, references
from samedevice.config.markers import StoredApart
from samedevice.envs.making.stored import StoredEnv
from samedevice.envs.spaces.nested import Arrays, entries
from samedevice.errors import RunError, SamedeviceError
from samedevice.nn.spec import AnySpec
from samedevice.runs.migration import upgrade_policy
from samedevice.storage.files import retrying, write_whole
from samedevice.trust import DamagedError, inside, read_json

FORMAT = "samedevice-checkpoint"
VERSION = 2

MANIFEST = "manifest.json"
AGENT = "agent.safetensors"
NETWORKS = "networks.safetensors"
"""An algorithm's own trained networks, such as critics, for Q-values and for `init_from`."""
STATE = "state.json"
UNFINISHED = ".unfinished"

ARRAY = "$array"
# Arrays are written in files of about this size, which bounds the memory that saving takes.
SHARD_BYTES = 16 * 2**20
# The bounds of a large image take memory that no weight accounts for.
FREE_SPACE_BYTES = 32 * 2**20
BYTES_PER_WEIGHT = 4

# A plain name, so that a manifest cannot point outside its folder.
FileName = Annotated[str, Field(pattern=r"^[a-z]+(-[0-9]+)?\.(safetensors|json)$")]


class FileRecord(BaseModel):
    size: NonNegativeInt
    sha256: str


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    run_id: str
    algorithm: str
    algorithm_class: str | None = None
    """Tells apart algorithms of one name. It is compared, never imported. Version 1 has none."""
    steps: NonNegativeInt
    options: dict[str, Any]
    env: StoredEnv
    eval_env: StoredEnv | None = None
    """Written only if the run has one."""
    policy: AnySpec
    encoder: str | None
    """The name of a custom encoder, if it has one."""
    eval_return: float | None = None
    """For the best agent, the evaluation that made it so."""
    reward_scales: list[Annotated[float, Field(gt=0, allow_inf_nan=False)]] | None = None
    """For each policy group, what its rewards are divided by. Earlier releases wrote none."""
    gammas: list[Annotated[float, Field(ge=0, le=1)]] | None = None
    """For each policy group, the discount in force, which its options may give as "auto"."""
    files: dict[FileName, FileRecord] = {}
    version: int = Field(default=VERSION, exclude=True)

    @model_validator(mode="after")
    def _every_policy_has_a_scale(self) -> Self:
        for name, each in ("reward_scales", self.reward_scales), ("gammas", self.gammas):
            if each is not None and len(each) != len(self.policy.members):
                raise ValueError(f"{name} and policies do not match")
        return self

    @property
    def plain_options(self) -> dict[str, Any]:
        """No release stores the others among them, so any that are there were planted."""
        apart = Options.marked(StoredApart)
        return {name: value for name, value in self.options.items() if name not in apart}

    def encode(self) -> bytes:
        content = self.model_dump(mode="json", exclude=None if self.eval_env else {"eval_env"})
        whole = {"format": FORMAT, "version": VERSION, "content": content}
        return json.dumps(whole | {"sha256": _digest(whole)}, indent=1).encode()

    @classmethod
    def decode(cls, whole: Any) -> Self:
        try:
            digest, version = whole.pop("sha256"), whole["version"]
            is_intact = whole["format"] == FORMAT and digest == _digest(whole)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise DamagedError("its manifest cannot be read") from None
        if not is_intact:
            raise DamagedError("its manifest does not match its checksum")
        if version not in range(1, VERSION + 1):
            raise RunError(
                f"the run has format version {version!r:.20}, and this samedevice reads up to "
                f"version {VERSION}. Upgrade samedevice."
            )
        try:
            return cls.model_validate(whole.get("content")).model_copy(update={"version": version})
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise DamagedError(f"its manifest has an invalid entry: {where!r:.80}") from None


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _digest(value: Any) -> str:
    """Of the values and not of the text, so that other line ends do no harm."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def write_checkpoint(
    folder: Path, manifest: Manifest, weights: Arrays, state: dict[str, Any] | None
) -> None:
    """`state` is JSON values and arrays, nested in any way. Without it, only the agent is kept."""
    unfinished = folder.with_name(UNFINISHED)
    files = {}
    try:
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        for name, data in _contents(weights, state):
            write_whole(unfinished / name, data)
            files[name] = FileRecord(size=len(data), sha256=hashlib.sha256(data).hexdigest())
        write_whole(unfinished / MANIFEST, manifest.model_copy(update={"files": files}).encode())
        retrying(lambda: unfinished.rename(folder))
    except OSError as error:
        shutil.rmtree(unfinished, ignore_errors=True)
        raise RunError(
            f"cannot write a checkpoint in {folder.parent}: {error.strerror}. Earlier checkpoints "
            "are untouched."
        ) from None


def _contents(weights: Arrays, state: dict[str, Any] | None) -> Iterator[tuple[str, bytes]]:
    policy, networks = split(weights)
    yield AGENT, _serialise(policy)
    if networks:
        yield NETWORKS, _serialise(networks)
    if state is None:
        return
    shards: list[Arrays] = [{}]
    size = 0

    def set_aside(value: Any) -> Any:
        nonlocal size
        if isinstance(value, np.generic):
            return value.item()
        if size >= SHARD_BYTES:
            shards.append({})
            size = 0
        size += value.nbytes
        key = str(len(shards[-1]))
        shards[-1][key] = value
        return {ARRAY: [f"state-{len(shards) - 1}.safetensors", key]}

    yield STATE, json.dumps(state, default=set_aside).encode()
    for index, shard in enumerate(shards):
        yield f"state-{index}.safetensors", _serialise(shard)


def split(weights: Arrays) -> tuple[Arrays, Arrays]:
    """Tell the policy's weights from those whose names begin with NETWORKS and a slash."""
    prefix = f"{NETWORKS}/"
    networks = {k.removeprefix(prefix): a for k, a in weights.items() if k.startswith(prefix)}
    return {k: a for k, a in weights.items() if not k.startswith(prefix)}, networks


def _serialise(arrays: Arrays) -> bytes:
    # safetensors writes an array's memory as it lies, whatever its strides.
    return safetensors.numpy.save({k: np.asarray(a, order="C") for k, a in arrays.items()})


class StoredArray:
    """A large array that is read only when it is needed, so that restoring holds one at a time."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self.key = path, key

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with safe_open(self.path, "numpy") as file:
            return np.asarray(file.get_tensor(self.key), dtype)


class Checkpoint:
    """Opening one verifies its manifest and agent, and with `whole` all its other files too."""

    def __init__(self, folder: Path, root: Path, *, whole: bool) -> None:
        self.folder = folder
        self._root = root.resolve()
        self.manifest = Manifest.decode(read_json(self._root, folder / MANIFEST))
        names = self.manifest.files.keys()
        for name in {AGENT, *(names if whole else names & {NETWORKS})}:
            self._verify(name)
        with self.blamed():
            self._check_policy_size()

    def _check_policy_size(self) -> None:
        """Refuse a policy that the weights' file could not hold, before its spaces are built."""
        policy, size = self.manifest.policy, self.manifest.files[AGENT].size
        self._require_weights(sum(entries(each.action_space) for each in policy.members), size)
        seen = [each.observation_space for each in policy.members]
        if sum(entries(each, in_bytes=True) for each in seen) > FREE_SPACE_BYTES + 16 * size:
            raise RunError(
                f"{self.folder} describes observations of {sum(map(entries, seen)):,} entries, but "
                f"its weights are {size:,} bytes."
            )
        self._require_weights(policy.least_parameters(), size)

    def require_networks(self, parameters: int) -> None:
        """Refuse options that describe more parameters than all the files could hold."""
        self._require_weights(parameters, sum(file.size for file in self.manifest.files.values()))

    def _require_weights(self, parameters: int, size: int) -> None:
        # A user's algorithm may have built smaller networks than its options describe.
        is_own = not (self.manifest.algorithm_class or "samedevice.").startswith("samedevice.")
        if parameters * BYTES_PER_WEIGHT > size + FREE_SPACE_BYTES * is_own:
            raise RunError(
                f"{self.folder} describes at least {parameters:,} parameters, but its weights are "
                f"{size:,} bytes."
            )

    @property
    def can_resume(self) -> bool:
        return STATE in self.manifest.files

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Around code that reads the contents: checksums prove them unchanged, not sensible."""
        try:
            yield
        except SamedeviceError:
            raise
        except Exception as error:
            if isinstance(error, OSError) or references.passed_through_users_code(error):
                raise
            detail = " ".join(str(error).split())
            raise RunError(
                f"{self.folder} does not fit what it describes: {detail:.300}"
            ) from error

    def weights(self) -> Arrays:
        return upgrade_policy(safetensors.numpy.load_file(self._path(AGENT)), self.manifest.version)

    def networks(self) -> Arrays:
        is_stored = NETWORKS in self.manifest.files
        return safetensors.numpy.load_file(self._path(NETWORKS)) if is_stored else {}

    def state(self) -> dict[str, Any]:
        """Arrays in a list called "chunks" are given as `StoredArray`."""
        # Each file is opened once: that reads its header, which may list an array for each of
        # thousands of sub-environments.
        path_of, files = cache(self._path), ExitStack()
        opened = cache(lambda path: files.enter_context(safe_open(path, "numpy")))

        def read(value: Any) -> Any:
            if isinstance(value, list):
                return [read(item) for item in value]
            is_array = isinstance(value, StoredArray)
            return opened(value.path).get_tensor(value.key) if is_array else value

        def restore(node: dict[str, Any]) -> Any:
            if ARRAY not in node:
                return {key: each if key == "chunks" else read(each) for key, each in node.items()}
            name, key = node[ARRAY]
            if name not in self.manifest.files:
                raise DamagedError(f"{self.folder / STATE} names a file that the manifest does not")
            return StoredArray(path_of(name), key)

        with files:
            return read_json(self._root, self.folder / STATE, restore)

    def state_entry(self, name: str) -> Any:
        """One that holds no array, without reading any. None if there is no such entry."""
        if not self.can_resume:
            return None
        self._verify(STATE)
        return read_json(self._root, self.folder / STATE).get(name)

    def _path(self, name: str) -> Path:
        if not (path := inside(self._root, self.folder / name)).is_file():
            raise DamagedError(f"{name} is missing")
        return path

    def _verify(self, name: str) -> None:
        record, path = self.manifest.files.get(name), self._path(name)
        if record is None or path.stat().st_size != record.size:
            raise DamagedError(f"{name} does not have the size that was written")
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
        if digest.hexdigest() != record.sha256:
            raise DamagedError(f"{name} does not match its checksum")
