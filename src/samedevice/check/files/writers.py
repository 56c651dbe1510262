"""Libraries that write files from native code, where Python's audit events do not see it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from samedevice.check.files.guard import Guard
from samedevice.check.patching import Patches


class Argument(NamedTuple):
    position: int
    """A method's `self` counts."""
    keyword: str
    default: Any = None

    def of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_positional = self.position < len(args)
        return args[self.position] if is_positional else kwargs.get(self.keyword, self.default)


class Writer(NamedTuple):
    name: str
    path: Argument
    mode: Argument | str = "w"
    """As for `open`. True stands for `r+`, and False for `r`."""


_FILE, _NAME = Argument(1, "file"), Argument(0, "filename")
_SCRIPT_FILE = Argument(1, "filename")
_WRITERS = {
    "torch": [
        Writer("_C.PyTorchFileWriter.__init__", _FILE),
        Writer("_C.ScriptModule.save", _SCRIPT_FILE),
        Writer("_C.ScriptModule._save_for_mobile", _SCRIPT_FILE),
        Writer("_C.ScriptFunction.save", _SCRIPT_FILE),
        Writer("_C._autograd._ProfilerResult.save", Argument(1, "path")),
        Writer("distributed.FileStore.__init__", Argument(1, "file_name"), "r+"),
        Writer("from_file", _NAME, Argument(1, "shared", False)),
        Writer("UntypedStorage.from_file", _NAME, Argument(1, "shared", False)),
    ],
    "safetensors": [Writer("serialize_file", Argument(1, "filename"))],
    "safetensors.torch": [Writer("serialize_file", Argument(1, "filename"))],
    "safetensors.numpy": [Writer("serialize_file", Argument(1, "filename"))],
    "tokenizers": [Writer("Tokenizer.save", Argument(1, "path"))],
    "h5py._hl.files": [Writer("make_fid", Argument(0, "name"), Argument(1, "mode"))],
    "cv2": [Writer("imwrite", _NAME), Writer("VideoWriter", _NAME)],
    "av": [Writer("open", Argument(0, "file"), Argument(1, "mode", "r"))],
    "torchvision.io.image": [Writer("write_file", _NAME)],
    "soundfile": [Writer("SoundFile.__init__", _FILE, Argument(2, "mode", "r"))],
    "faiss": [Writer("write_index", Argument(1, "fname"))],
    "xgboost.core": [Writer("Booster.save_model", Argument(1, "fname"))],
    "pyarrow": [Writer("output_stream", Argument(0, "source"))],
    "pyarrow.csv": [Writer("write_csv", Argument(1, "output_file"))],
    "pyarrow.feather": [Writer("write_feather", Argument(1, "dest"))],
    "pyarrow.ipc": [
        Writer("RecordBatchFileWriter.__init__", Argument(1, "sink")),
        Writer("RecordBatchStreamWriter.__init__", Argument(1, "sink")),
    ],
    "pyarrow.parquet.core": [Writer("ParquetWriter.__init__", Argument(1, "where"))],
    "polars": [
        Writer(f"DataFrame.write_{kind}", _FILE)
        for kind in ("csv", "parquet", "ipc", "json", "ndjson")
    ],
}


def _write(guard: Guard, writer: Writer, write: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    path = writer.path.of(args, kw)
    mode = writer.mode if isinstance(writer.mode, str) else writer.mode.of(args, kw)
    mode = mode if isinstance(mode, str) else "r+" if mode else "r"
    if isinstance(path, str | bytes | os.PathLike) and "://" not in os.fsdecode(path):
        if "x" in mode or "-" in mode:
            guard.before_create(path)
        elif mode.rstrip("b") != "r":
            guard.before_write(path, truncates="w" in mode)
    return write(*args, **kw)


def _wrap(patches: Patches, guard: Guard, writers: list[Writer], module: ModuleType) -> None:
    for writer in writers:
        # Another version may lack it, or the module may be the program's own of that name.
        with suppress(AttributeError):
            patches.wrap_path(module, writer.name, functools.partial(_write, guard, writer))


def install(patches: Patches, guard: Guard) -> None:
    for module, writers in _WRITERS.items():
        patches.when_imported(module, functools.partial(_wrap, patches, guard, writers))
