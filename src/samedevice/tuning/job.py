"""What every trial of a search has in common, and how it becomes a trainer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from samedevice.envs.recipe import EnvRecipe
from samedevice.options import Fixed, references
from samedevice.options.common import NOT_PLAIN
from samedevice.options.search import options_in
from samedevice.storage.folder import RunFolder
from samedevice.trainers.trainer import Trainer


class Job(NamedTuple):
    trainer_type: type[Trainer]
    recipe: EnvRecipe
    options: dict[str, Any]
    encoder: Any
    steps_per_round: float

    def portable(self, *, abroad: bool) -> "Job":
        encoder = references.resolved(self.encoder) if abroad else self.encoder
        return self._replace(recipe=self.recipe.portable(abroad=abroad), encoder=encoder)

    def searched(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return options_in(config, self.trainer_type.algorithm.options_type)

    def trainer(self, config: Mapping[str, Any], run: Path | None, **placed: Any) -> Trainer:
        """Begin, or go on from a `run`. The config wins, except over what a run cannot change."""
        recipe, kind = self.recipe, self.trainer_type.algorithm.options_type
        code = {"env_kwargs": recipe.kwargs, "wrappers": recipe.wrappers, "encoder": self.encoder}
        options = self.options | code | self.searched(config) | placed
        recipe.register()
        if run is None:
            return self.trainer_type(recipe.source, **options)
        checkpoint = RunFolder(run).newest(whole=True)
        stored = {k: v for k, v in checkpoint.manifest.options.items() if k not in NOT_PLAIN}
        fixed = {k: v for k, v in stored.items() if Fixed in kind.model_fields[k].metadata}
        parsed = kind.parse(stored | options | fixed)
        recipe = EnvRecipe(recipe.source, parsed.env_kwargs, parsed.wrappers)
        return self.trainer_type._resumed(recipe, parsed, checkpoint, None)
