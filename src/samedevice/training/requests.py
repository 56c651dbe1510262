"""Refusing an option that the user has asked for, and that can have no effect in this run."""

import os
from collections.abc import Iterable
from typing import Any

from samedevice.config import Options
from samedevice.config.markers import EnvTraits
from samedevice.errors import OptionError
from samedevice.nn.spec import AnySpec, TeamSpec, cameras_in


def traits_of(spec: AnySpec) -> EnvTraits:
    """A trait holds if any of the run's policies has it."""
    members = spec.members
    has_behaviors = any(each.behavior for each in members)
    return EnvTraits(
        has_images=any(m.observations.images or cameras_in(m.observations) for m in members),
        has_masks=any(m.masked for m in members),
        has_box_actions=any(m.actions.real_width for m in members),
        has_only_box_actions=any(not m.actions.branches for m in members),
        is_pettingzoo=isinstance(spec, TeamSpec) and not has_behaviors,
        has_behaviors=has_behaviors,
        has_sets=any(m.observations.sets for m in members),
    )


def require_effect_of_change(
    old: Options, new: Options, requested: Iterable[str], spec: AnySpec
) -> None:
    """In a run that has begun. The value that an option has already is no request."""
    changed = [name for name in requested if getattr(old, name) != getattr(new, name)]
    new.require_effect(changed, traits_of(spec))


def with_dataset(trainer: type, dataset: Any, options: dict[str, Any]) -> dict[str, Any]:
    """An offline trainer's options, with what it was given in an environment's place."""
    if not isinstance(dataset, str | os.PathLike) or options.get("replay_from", dataset) != dataset:
        raise OptionError(
            f"{trainer.__name__} takes one dataset's folder or id in place of an environment. One "
            "to evaluate in is eval_env."
        )
    return options | {"replay_from": dataset}
