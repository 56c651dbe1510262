"""What every trial of a search has in common, and how it becomes a trainer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from samedevice.config import Fixed, references
from samedevice.config.common import NOT_PLAIN
from samedevice.config.search import options_in
from samedevice.envs.factory import EnvFactory
from samedevice.runs.folder import RunFolder
from samedevice.trainer import Trainer


class Job(NamedTuple):
    trainer_type: type[Trainer]
    factory: EnvFactory
    options: dict[str, Any]
    encoder: Any
    steps_per_round: float

    def portable(self, *, abroad: bool) -> "Job":
        encoder = references.resolved(self.encoder) if abroad else self.encoder
        return self._replace(factory=self.factory.portable(abroad=abroad), encoder=encoder)

    def searched(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return options_in(config, self.trainer_type.algorithm.options_type)

    def trainer(self, config: Mapping[str, Any], run: Path | None, **placed: Any) -> Trainer:
        """Begin, or go on from a `run`. The config wins, except over what a run cannot change."""
        factory, kind = self.factory, self.trainer_type.algorithm.options_type
        code = {"env_kwargs": factory.kwargs, "wrappers": factory.wrappers, "encoder": self.encoder}
        options = self.options | code | self.searched(config) | placed
        factory.register()
        if run is None:
            return self.trainer_type(factory.source, **options)
        checkpoint = RunFolder(run).newest(whole=True)
        stored = {k: v for k, v in checkpoint.manifest.options.items() if k not in NOT_PLAIN}
        fixed = {k: v for k, v in stored.items() if Fixed in kind.model_fields[k].metadata}
        parsed = kind.parse(stored | options | fixed)
        factory = EnvFactory(factory.source, parsed.env_kwargs, parsed.wrappers)
        return self.trainer_type._resumed(factory, parsed, checkpoint, None)
