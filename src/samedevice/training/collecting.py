"""Opening a run's environments, and choosing their collector."""

from dataclasses import replace
from typing import Any

from samedevice.algorithms.base import Algorithm
from samedevice.collect.base import Collector
from samedevice.collect.decisions.collector import DecisionCollector
from samedevice.collect.lockstep import LockstepCollector
from samedevice.collect.offline import OfflineCollector
from samedevice.collect.tensor import TensorCollector, stays_on_device
from samedevice.config import Options
from samedevice.config.common import MAX_ENVS
from samedevice.envs.base import EnvSpec, PolicyGroup, draw_sub_envs
from samedevice.envs.making.factory import EnvFactory
from samedevice.envs.processes.workers import open_envs
from samedevice.envs.reports import TeamReports
from samedevice.envs.stepping.generators import SeededGenerators
from samedevice.errors import OptionError, warn
from samedevice.integrations.datasets import dataset_group
from samedevice.learn.learner import Streams
from samedevice.nn.spec import AnySpec


def make_collector(
    algorithm: type[Algorithm], factory: EnvFactory, options: Options, stored: AnySpec | None
) -> Collector:
    if algorithm.is_offline:
        return _offline(options, stored)
    factory, simulator = replace(factory, is_for_new_run=stored is None), factory.simulator
    default_count = 1 if factory.is_instance or simulator else algorithm.default_n_envs
    processes = max(options.workers, 1) * max(options.runners, 1)
    count = options.n_envs or max(default_count, processes)
    if not processes <= count <= MAX_ENVS:
        raise OptionError(
            f"{processes:,} workers or runners need an environment each, but n_envs is "
            f"{options.n_envs or f'at most {MAX_ENVS:,}'}. Use fewer of them, or more environments."
        )
    rng = Streams.of(options.seed).acting
    sub_envs = draw_sub_envs(count, rng)
    if simulator:
        trained = [member.behavior or "" for member in stored.members] if stored else None
        reports = simulator.open(factory.kwargs, sub_envs, options, trained)
        return DecisionCollector(reports, rng, in_teams=algorithm.has_central_critic)
    if options.behaviors:
        raise OptionError(f"behaviors are Unity's, and {factory.name} has none.", "behaviors")
    if options.runners:
        from samedevice.distributed.runners import RemoteCollector

        return RemoteCollector(factory, sub_envs, options, rng)
    factory.import_source()  # first, since only the first run in a process would import it
    with SeededGenerators()(sub_envs[0].first_seed):
        envs = open_envs(factory, sub_envs, options)
    if envs.spec.takes_turns or (options.self_play and envs.spec.is_team):
        reports = TeamReports(envs, competing=options.self_play or bool(options.teams))
        return DecisionCollector(reports, rng, in_teams=algorithm.has_central_critic)
    tensor_env = getattr(envs, "tensor_env", None)
    if tensor_env and stays_on_device(tensor_env, algorithm, options):
        return TensorCollector(envs, tensor_env, rng)
    return LockstepCollector(envs, rng)


def _offline(options: Any, stored: AnySpec | None) -> Collector:
    """A checkpoint holds the dataset, so a resume opens none."""
    if stored is None:
        group, first = dataset_group(options.replay_from, use_masking=options.use_masking)
    else:
        (spec,), first = stored.members, None
        group = PolicyGroup(spec.observations.space, spec.actions.space, spec.masked)
    return OfflineCollector(options.replay_from, group, first)


def warn_if_inexact(spec: EnvSpec, options: Options, restarted: int, state: dict[str, Any]) -> None:
    """At a resume from `state`, at which `restarted` sub-environments began a new episode."""
    differs = "so it will differ from an uninterrupted run."
    if state["broken_off"]:
        warn(f"the run was saved in the middle of an iteration. It begins new episodes, {differs}")
    elif not spec.can_replay and options.env_replay != "off":
        kind = "the vector environment " * spec.is_vector
        warn(f"{kind}{spec.name} cannot replay its episodes. The run begins new ones, {differs}")
    elif restarted:
        warn(
            f"{restarted} of {spec.num_envs} environments could not replay the episode in "
            f"progress. The run begins new ones there, {differs} "
            + _why_not_replayed(spec, options, state["collector"]["copies"])
        )


def _why_not_replayed(spec: EnvSpec, options: Options, copies: list[dict[str, Any]]) -> str:
    if options.env_replay == "off":
        return "That is what env_replay='off' asks for."
    tapes = [entry["env"]["tape"]["actions"] for entry in copies if "tape" in entry["env"]]
    limit = options.env_replay_limit
    if any(tape is None or any(len(a) > limit for a in tape.values()) for tape in tapes):
        return f"An episode was longer than env_replay_limit, which is now {limit:,}."
    cause = "The same start and actions gave another result: the environment has changed, or "
    remedy = "has state that only its own state_dict() and load_state_dict(state) can save"
    if spec.is_vector:
        return f"{cause}{remedy}, or an episode was longer than env_replay_limit."
    if options.env_replay == "rng" and not spec.is_team:
        return f"{cause}{remedy}. For a generator, env_replay='seed' from the start will do."
    return f"{cause}{remedy}."
