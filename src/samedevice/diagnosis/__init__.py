"""`sd.diagnose`: why a run fails, from what it has logged."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from samedevice.diagnosis import causes, outcomes
from samedevice.diagnosis.evidence import Diagnosis, Evidence
from samedevice.diagnosis.log import Log
from samedevice.errors import OptionError, RunError
from samedevice.runs.folder import TABLES, RunFolder
from samedevice.runs.tables import read_columns
from samedevice.trust import inside

STORED = "diagnosis"
"""The log's name in a checkpoint's state."""


def diagnose(run: Any) -> list[Diagnosis]:
    """Say why a run fails, given its folder or its trainer. Causes come before their effects.

    Each entry has a `kind`, a `message` with the evidence, and `help`. A sound run has none.
    """
    if isinstance(run, str | os.PathLike):
        folder = RunFolder(run)
        with (checkpoint := folder.newest()).blamed():
            return diagnoses(_stored_evidence(folder, checkpoint))
    if not hasattr(run, "_run"):
        raise OptionError("diagnose takes a run's folder, or a trainer.")
    return diagnoses(run._run.evidence())


def diagnoses(run: Evidence) -> list[Diagnosis]:
    if not run.steps:
        raise RunError("the run has logged no step, so there is nothing to diagnose.")
    first = [*outcomes.no_reward(run), *outcomes.no_episode_ends(run)]
    if run.is_unrewarded:  # from which all else follows, but for what has kept it from a reward
        return [*first, *_causes(run, causes.AGAINST_EXPLORING)]
    return [*first, *_causes(run, causes.RULES), *(x for rule in outcomes.RULES for x in rule(run))]


def _causes(run: Evidence, rules: Sequence[Any]) -> Iterator[Diagnosis]:
    members = run.spec.members
    for index, spec in enumerate(members):
        prefix = f"kind{index}/" * (len(members) > 1)
        own = {k.removeprefix(prefix): v for k, v in run.series.items() if k.startswith(prefix)}
        whose = f"for the policy {spec.behavior or prefix[:-1]}, " * bool(prefix)
        found = [each for rule in rules for each in rule(run, spec, own)]
        yield from (replace(each, message=whose + each.message) for each in found)


def _stored_evidence(folder: RunFolder, checkpoint: Any) -> Evidence:
    """The logs of a run that is going on, or has died, are ahead of its checkpoint."""
    manifest = checkpoint.manifest
    options = manifest.options | {"eval_env": manifest.eval_env}
    log = Log(options.get("n_envs") or 1)
    log.restore(checkpoint.state_entry(STORED))
    progress, episodes = (read_columns(inside(folder.path, folder.path / each)) for each in TABLES)
    returns = defaultdict[float, list[float]](list)
    for steps, total in zip(episodes.get("steps", ()), episodes.get("return", ()), strict=False):
        returns[steps] += [float(total)] * math.isfinite(total)
    for row, steps in enumerate(progress.get("steps", ())):
        if steps > log.steps:
            logged = ((name, float(column[row])) for name, column in progress.items())
            log.add({name: value for name, value in logged if math.isfinite(value)}, returns[steps])
    if not log.steps:
        raise RunError(f"{folder.path} has no logs. Give the folder of a run that has trained.")
    return Evidence(log, manifest.policy, options, log.steps >= (options.get("steps") or 0))
