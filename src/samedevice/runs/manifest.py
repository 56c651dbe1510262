"""The JSON file that describes a checkpoint and vouches for its other files."""

import hashlib
import json
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from samedevice.envs.stored import StoredEnv
from samedevice.errors import RunError
from samedevice.nn.spec import AnySpec

FORMAT = "samedevice-checkpoint"
VERSION = 1

# A plain name, so that a manifest cannot point outside its folder.
FileName = Annotated[str, Field(pattern=r"^[a-z]+(-[0-9]+)?\.(safetensors|json)$")]


class DamagedError(RunError):
    """A checkpoint whose files are not as they were written."""


class FileRecord(BaseModel):
    size: NonNegativeInt
    sha256: str


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    run_id: str
    algorithm: str
    steps: NonNegativeInt
    options: dict[str, Any]
    env: StoredEnv
    policy: AnySpec
    encoder: str | None
    """The name of a custom encoder, if it has one."""
    eval_return: float | None = None
    """For the best agent, the evaluation that made it so."""
    files: dict[FileName, FileRecord] = {}

    def encode(self) -> bytes:
        content = self.model_dump(mode="json")
        whole = {"format": FORMAT, "version": VERSION, "content": content}
        return json.dumps(whole | {"sha256": _digest(whole)}, indent=1).encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            whole = json.loads(data)
            digest, version = whole.pop("sha256"), whole["version"]
            is_intact = whole["format"] == FORMAT and digest == _digest(whole)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise DamagedError("its manifest cannot be read") from None
        if not is_intact:
            raise DamagedError("its manifest does not match its checksum")
        if version != VERSION:
            raise RunError(
                f"the run has format version {version!r:.20}, and this samedevice reads version "
                f"{VERSION}. Upgrade samedevice."
            )
        try:
            return cls.model_validate(whole.get("content"))
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise DamagedError(f"its manifest has an invalid entry: {where!r:.80}") from None


def _digest(value: Any) -> str:
    """Of the values and not of the text, so that other line ends do no harm."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
