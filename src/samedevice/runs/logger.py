"""Keeping a run in its folder as it goes: logs, checkpoints and the best agent."""

from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

from samedevice.config.plain_yaml import write_yaml
from samedevice.envs.spaces import Arrays
from samedevice.envs.stored import with_tuples
from samedevice.errors import RunError
from samedevice.runs.files import replace_text
from samedevice.runs.folder import OPTIONS, RunFolder
from samedevice.runs.logs import Logs, Row
from samedevice.runs.manifest import Manifest

SECONDS_BETWEEN_CHECKPOINTS = 120.0
# A checkpoint that is slow to write stretches the interval, to keep its share of the time below 2%.
LEAST_INTERVAL_IN_SAVES = 50
DEVICES = ("device", "actor_device")


class RunLogger:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.saved_steps: int | None = None
        self.saved_options: dict[str, Any] | None = None
        self._log_rows: Mapping[str, int] = {}
        self._logs: Logs | None = None
        self._best = RunFolder(folder.path / "best")
        self._next_save = monotonic() + SECONDS_BETWEEN_CHECKPOINTS

    @property
    def has_logged(self) -> bool:
        return self._logs is not None

    def continue_from(self, manifest: Manifest, log_rows: Mapping[str, int]) -> None:
        self.saved_steps, self.saved_options = manifest.steps, manifest.options
        self._log_rows = log_rows

    def discard(self) -> None:
        """Take back the only checkpoint, of a run that got nowhere."""
        self.folder.clear()
        self.saved_steps = self.saved_options = None

    def log(self, metrics: Row, episodes: Sequence[Row]) -> None:
        if self._logs is None:
            self._logs = Logs(self.folder.path, self.saved_steps or 0, self._log_rows)
        self._logs.append(metrics, episodes)

    def is_due(self, before: int, steps: int, every: int | None) -> bool:
        return steps // every > before // every if every else monotonic() >= self._next_save

    def checkpoint(
        self, manifest: Manifest, weights: Arrays, state: dict[str, Any], keep: int
    ) -> None:
        began = monotonic()
        if self._logs:
            self._logs.flush()
        rows = self._logs.rows if self._logs else self._log_rows
        self.folder.add(manifest, weights, state | {"log_rows": rows}, keep)
        self.continue_from(manifest, rows)
        try:
            replace_text(self.folder.path / OPTIONS, _reusable_options(manifest))
        except OSError as error:
            raise RunError(f"cannot write in {self.folder.path}: {error.strerror}.") from None
        took = monotonic() - began
        self._next_save = began + max(SECONDS_BETWEEN_CHECKPOINTS, LEAST_INTERVAL_IN_SAVES * took)

    def keep_if_best(self, manifest: Manifest, weights: Arrays) -> None:
        """The record to beat is read from disk, where it may be newer than the last checkpoint."""
        assert manifest.eval_return is not None
        try:
            holder = self._best.newest().manifest
            record = holder.eval_return if holder.env == manifest.env else None
        except RunError:
            record = None
        if record is None or manifest.eval_return >= record:
            self._best.add(manifest, weights, None, keep=1)


def _reusable_options(manifest: Manifest) -> str:
    """The options that make the same run elsewhere: all but the devices."""
    env = manifest.env
    options = manifest.options | with_tuples({"env_kwargs": env.kwargs, "wrappers": env.wrappers})
    options["encoder"] = manifest.encoder
    return write_yaml({k: v for k, v in options.items() if k not in DEVICES})
