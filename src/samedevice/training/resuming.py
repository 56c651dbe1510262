"""`sd.resume`: opening a run to train on."""

import os
from dataclasses import replace
from typing import Any

from samedevice.config.markers import StoredApart
from samedevice.envs.making.stored import StoredEnv
from samedevice.errors import DeviceError, RunError, warn
from samedevice.integrations.formats import configured
from samedevice.placement import resolve
from samedevice.runs.checkpoint import class_name
from samedevice.runs.folder import RunFolder
from samedevice.runs.migration import upgrade_options
from samedevice.training.built_in import Trainer  # with its subclasses
from samedevice.training.loading import stored_encoder
from samedevice.training.rebuilding import descendants, named_alike
from samedevice.training.requests import require_effect_of_change


def resume(
    path: str | os.PathLike[str],
    env: Any = None,
    *,
    trust_code: bool = False,
    trainer_type: type[Trainer] | None = None,
    **options: Any,
) -> Trainer:
    """Return a run's trainer as it was at its newest checkpoint, with `options` changed.

    It goes on writing in `path`, or in `out` if that is given. Code that the run names is
    imported only with `trust_code`, or is given again as `env`, `eval_env`, `wrappers`,
    `encoder` or a schedule. `trainer_type` is needed only where the run's algorithm cannot be told
    by its name and class.
    """
    config = configured(options, None, None)
    options = config.options
    folder = RunFolder(path)
    checkpoint = folder.newest(whole=True)
    manifest = checkpoint.manifest
    if not checkpoint.can_resume:
        raise RunError(
            f"{folder.path} holds only an agent. Resume the run's own folder, or start a new run "
            "from these weights with --init-from (init_from= in Python)."
        )
    trainer_type = trainer_type or trainer_named(manifest.algorithm, manifest.algorithm_class)
    kind = trainer_type.algorithm.options_type
    apart = kind.marked(StoredApart)

    out, encoder = options.pop("out", None), options.pop("encoder", None)
    given = {k: v for k, v in options.items() if v is not None or k not in apart}
    if out is not None and RunFolder(out).path.resolve() != folder.path.resolve():
        folder = RunFolder(out)
        folder.require_unused()
    elif folder.is_one_checkpoint:
        raise RunError("to resume from one checkpoint of a run, give a new folder with --out.")
    # No release stores `apart` among the options, so any that are there were planted.
    stored = upgrade_options(kind, {k: v for k, v in manifest.options.items() if k not in apart})
    for name in ("device", "actor_device"):
        if not _exists(stored.get(name)):
            del stored[name]
    if stored.get("gpus_per_runner") and not (given.get("ray_address") or _exists("cuda")):
        stored["gpus_per_runner"] = 0
    if options.get("runners") in (0, "0"):
        stored["gpus_per_runner"] = 0
    stored |= {"out": folder.path, "encoder": stored_encoder(manifest, encoder, trust_code)}
    before = kind.parse(stored)
    changed = before.changed(given)
    for function in changed.schedule_functions():
        function.require_trust(trust_code)

    kwargs, wrappers = (
        getattr(changed, n) if n in given else None for n in ("env_kwargs", "wrappers")
    )
    factory = manifest.env.factory(env, kwargs, wrappers, trust_code=trust_code)
    if kwargs is not None and manifest.env.kwargs is not None:
        factory = replace(factory, is_altered=StoredEnv.of(factory).kwargs != manifest.env.kwargs)
    changed = changed.changed({"env_kwargs": factory.kwargs, "wrappers": factory.wrappers})
    if (eval_env := manifest.eval_env) and changed.eval_env is None:
        # A run that does not evaluate carries the record on, and need not be trusted with it.
        opened: Any = eval_env
        if changed.eval_every != 0:
            opened = eval_env.factory(trust_code=trust_code, given_as="eval_env")
        changed = changed.changed({"eval_env": opened})
    require_effect_of_change(before, changed, config.requested, manifest.policy)
    if changed.learners > 1:
        warn("a run with several learners keeps its state, but differs from an uninterrupted one.")
    return trainer_type._resumed(factory, changed, checkpoint, folder)


def trainer_named(name: str, algorithm_class: str | None = None) -> type[Trainer]:
    """Look among the trainers that are already imported, since a run may not import any."""
    found: dict[str, type[Trainer]] = {}
    for trainer in descendants(Trainer):
        if hasattr(trainer, "algorithm") and trainer.algorithm.name == name:
            # Of a class that a notebook has defined twice, the later one.
            known = found.get(key := class_name(trainer.algorithm))
            found[key] = known if known and known.algorithm is trainer.algorithm else trainer
    if len(alike := named_alike(found, algorithm_class)) == 1:
        return found[alike[0]]
    remedy = "pass the trainer's class to sd.resume as trainer_type."
    if alike:
        raise RunError(
            f"the run's algorithm {name!r:.40} is ambiguous: it could be {' or '.join(alike)}. "
            f"Give each a `name` of its own, or {remedy}"
        )
    unknown = f"{name!r:.40}" + f" ({algorithm_class!r:.200})" * bool(algorithm_class)
    raise RunError(
        f"the run's algorithm {unknown} is unknown. Import its trainer first, or {remedy}"
    )


def _exists(device: str | None) -> bool:
    """A stored device is a preference: the run also opens where that device is absent."""
    try:
        return device is None or device == "auto" or bool(resolve(device))
    except DeviceError:
        return False
