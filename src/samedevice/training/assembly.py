"""Building a run's collector and learner, here or on Ray, and saying what was built."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from gymnasium import spaces

from samedevice.algorithms.base import Algorithm
from samedevice.collect.base import Collector
from samedevice.collect.decisions.collector import require_suited_to_decisions
from samedevice.collect.decisions.self_play import require_teams
from samedevice.config import OfflineOptions, OffPolicyOptions, Options
from samedevice.config.common import Task
from samedevice.data.backends import Backend, TensorBackend
from samedevice.data.datasets import least_buffer_size
from samedevice.data.goals import GoalReward
from samedevice.data.replay import default_size
from samedevice.data.rollout import Batch
from samedevice.envs.base import EnvSpec, PolicyGroup
from samedevice.envs.making.factory import EnvFactory
from samedevice.envs.spaces.actions import ActionCodec
from samedevice.envs.spaces.nested import Arrays, describe
from samedevice.envs.spaces.observations import ObservationCodec
from samedevice.errors import EnvError, OptionError, did_you_mean, require_extra
from samedevice.integrations.datasets import read_dataset
from samedevice.learn.learner import Learner, LearnerSpec
from samedevice.learn.memory_limits import (
    require_room_for_data,
    require_room_for_networks,
    require_room_for_workers,
)
from samedevice.nn.spec import AnySpec, PolicySpec, TeamSpec, cameras_in, is_grid
from samedevice.placement import resolve
from samedevice.training.collecting import make_collector

# Win rates are noisy, so an evaluation needs many games.
SELF_PLAY_GAMES = 100
LEAST_BUFFER = 3


def assemble(
    algorithm: type[Algorithm],
    factory: EnvFactory,
    options: Options,
    stored: tuple[AnySpec, list[Batch | None]] | None = None,
) -> tuple[Collector, Learner]:
    """A resumed run passes its `stored` spec and demonstrations."""
    algorithm.head_kind()
    _check_before_starting(options)
    with ExitStack() as undo:
        collector = make_collector(algorithm, factory, options, stored and stored[0])
        undo.callback(collector.close)
        env_spec, env_device = collector.spec, collector.env_device
        options = _suited(algorithm, options, env_spec, env_device)
        backend = TensorBackend if collector.gives_tensors else Backend
        spec = _specify(algorithm, options, env_spec, collector.first_observations())
        datasets = [] if stored else _datasets(options, spec, "replay_from")
        if stored:
            _check_still_fits(stored[0], spec, env_spec)
        elif isinstance(options, OffPolicyOptions):
            options = _with_buffer_size(options, spec, backend, collector, datasets)
        spec, demonstrations = stored or (spec, _datasets(options, spec, "demos"))
        for own in options.of_each_behavior():
            require_room_for_networks(spec, own)

        slots = [group.slots for group in env_spec.groups]
        env_gpu = env_device if env_device and env_device.type == "cuda" else None
        learner_spec = LearnerSpec(
            algorithm,
            spec,
            slots,
            demonstrations,
            env_gpu,
            backend,
            collector.is_packed,
            datasets=datasets,
        )
        if isinstance(options, OffPolicyOptions) and options.her:
            codecs = [member.observations for member in spec.members]
            reward = GoalReward(factory, collector.instances, env_device, codecs)
            learner_spec = learner_spec._replace(goal_reward=reward)
        if options.learners > 1:
            from samedevice.distributed.learners import DataParallelLearner

            learner: Learner = DataParallelLearner(learner_spec, options)
        else:
            learner = Learner(learner_spec, options)
        undo.callback(learner.close)
        for own in options.of_each_behavior():
            require_room_for_data(learner, env_spec, own)
        collector.attach(learner.policy, options)
        undo.pop_all()
    return collector, learner


def _check_before_starting(options: Options) -> None:
    """Environments and processes can be slow to make."""
    require_room_for_workers(options)
    for name in (options.device, None if options.runners else options.actor_device):
        if name not in ("auto", None):
            resolve(name)
    if options.runners or options.learners > 1:
        require_extra("ray", "training with runners or learners", "ray")
    is_named = options.runners and options.actor_device not in (None, "auto")
    if is_named and (options.actor_device == "cpu") == bool(options.gpus_per_runner):
        raise OptionError(
            f"actor_device is {options.actor_device!r}, but runners act on a GPU exactly when "
            "gpus_per_runner is above 0, as in gpus_per_runner=0.25."
        )


def _suited(
    algorithm: type[Algorithm], options: Options, env_spec: EnvSpec, env_device: torch.device | None
) -> Options:
    is_tensor_env, is_on_gpu = env_device is not None, getattr(env_device, "type", "") == "cuda"
    actions = [ActionCodec(group.action_space) for group in env_spec.groups]
    for codec in actions:
        algorithm.check_actions(codec)
    seen = [
        ObservationCodec(group.observation_space, bounded_images=options.bounded_images)
        for group in env_spec.groups
    ]
    images = [image for codec in seen for image in (*codec.images, *cameras_in(codec))]
    task = Task(
        only_images=all(codec.only_images for codec in seen),
        has_images=bool(images),
        continuous=any(codec.real_width for codec in actions),
        branches=max(len(codec.branches) for codec in actions),
        num_envs=env_spec.num_envs,
        only_grids=bool(images) and all(is_grid(image.space) for image in images),
        has_sets=any(codec.sets for codec in seen),
        controls=max(codec.real_width for codec in actions),
        on_gpu=options.device.startswith("cuda") or (options.device == "auto" and is_on_gpu),
    )
    found: dict[str, Any] = {"n_envs": env_spec.num_envs}
    if options.self_play:
        require_teams(env_spec)
        found |= {"eval_episodes": SELF_PLAY_GAMES}
    if options.self_play or env_spec.takes_turns:
        require_suited_to_decisions(options)
    found |= env_spec.defaults
    found = {k: v for k, v in found.items() if k == "n_envs" or k not in options.model_fields_set}
    # Isaac Lab's names for what the agent sees, and for what only its critic does. DQN has none.
    space = env_spec.groups[0].observation_space
    has_groups = (
        is_tensor_env and isinstance(space, spaces.Dict) and {"policy", "critic"} <= {*space}
    )
    if has_groups and algorithm.head != "values" and "critic_only" not in options.model_fields_set:
        found["critic_only"] = ["critic"]
    return options.model_copy(update=found).suited_to(task)


def _specify(
    algorithm: type[Algorithm], options: Options, env_spec: EnvSpec, firsts: list[Arrays | None]
) -> AnySpec:
    def specify(group: PolicyGroup, options: Options) -> PolicySpec:
        assert options.net_arch is not None
        return PolicySpec(
            observation_space=describe(group.observation_space),
            action_space=describe(group.action_space),
            use_masking=options.use_masking,
            masked=group.masked,
            frame_stack=options.frame_stack,
            stack_padding=options.stack_padding,
            norm_obs=options.norm_obs,
            norm_obs_keys=options.norm_obs_keys,
            clip_obs=options.clip_obs,
            custom_encoder=options.encoder is not None,
            features_dim=options.features_dim,
            grid_channels=options.grid_channels,
            features_extractor=options.features_extractor,
            memory=options.memory,
            memory_size=options.memory_size,
            activation=options.activation,
            actor_widths=options.net_arch.pi,
            critic_widths=options.net_arch.vf if algorithm.has_critic(options) else None,
            head=algorithm.head_kind(),
            own_values=algorithm.has_own_values(),
            layer_norm=options.layer_norm,
            critic_only=options.critic_only,
            behavior=group.behavior,
            buffers=[*group.buffers],
            attends=True,
            max_items=options.max_items,
            convolves_cameras=True,
            bounded_images=options.bounded_images,
            use_sde=getattr(options, "use_sde", False),
            critic_memory=getattr(options, "critic_memory", False),
        )

    members = [specify(group, options.for_behavior(group.behavior)) for group in env_spec.groups]
    _check_norm_obs_keys(members)
    members = [member.near(first) for member, first in zip(members, firsts, strict=True)]
    if not env_spec.is_team:
        return members[0]
    agents = {agent: index for index, group in enumerate(env_spec.groups) for agent in group.agents}
    return TeamSpec(
        members=members, agents=agents, teams=options.teams, takes_turns=env_spec.takes_turns
    )


def _check_norm_obs_keys(members: list[PolicySpec]) -> None:
    """In a team, it is enough that one policy group has a key."""
    fields = (field for member in members for field in member.observations.fields)
    known = [*dict.fromkeys(str(field.path[0]) for field in fields if field.path)]
    for key in (key for member in members for key in member.norm_obs_keys or ()):
        if key not in known:
            raise OptionError(
                f"norm_obs_keys names {key!r}, which is no key of the observation."
                + did_you_mean(key, known),
                "norm_obs_keys",
            )


def _check_still_fits(stored: AnySpec, now: AnySpec, env_spec: EnvSpec) -> None:
    if getattr(stored, "agents", None) != getattr(now, "agents", None):
        raise EnvError(f"{env_spec.name} does not suit this run: its agents have changed.")
    for before, group in zip(stored.members, env_spec.groups, strict=True):
        before.check_spaces(env_spec.name, group.observation_space, group.action_space, learns=True)
        codecs = before.actions, ActionCodec(group.action_space)
        paths = [[field.path for field in codec.fields] for codec in codecs]
        if before.masked != group.masked or paths[0] != paths[1]:
            raise EnvError(
                f"{env_spec.name} does not suit this run: its masks or its actions' order have "
                "changed."
            )


def _datasets(options: Options, spec: AnySpec, option: str) -> list[Batch | None]:
    sources = [getattr(options.for_behavior(m.behavior), option, None) for m in spec.members]
    read = partial(
        read_dataset, outcomes=option == "replay_from" and getattr(options, "her", False)
    )
    return [s and read(s, m) for s, m in zip(sources, spec.members, strict=True)]


def _with_buffer_size(
    options: OffPolicyOptions,
    spec: AnySpec,
    backend: type[Backend],
    collector: Collector,
    datasets: list[Batch | None],
) -> Options:
    count = collector.spec.num_envs
    rows = [1 if collector.is_packed else count * group.slots for group in collector.spec.groups]
    sizes = (least_buffer_size(each, n) for each, n in zip(datasets, rows, strict=True) if each)
    least = max(sizes, default=0)
    if options.buffer_size and options.buffer_size < least:
        raise OptionError(
            f"buffer_size is {options.buffer_size:,}, and the dataset needs {least:,}.",
            "buffer_size",
        )
    if options.buffer_size:
        return options
    is_offline = isinstance(options, OfflineOptions)
    usual = LEAST_BUFFER if is_offline else default_size(spec.members, backend.stores_stacks)
    return options.model_copy(update={"buffer_size": max(least, usual)})


def describe_run(name: str, collector: Collector, learner: Learner) -> str:
    """The run's first line."""
    spec, options = collector.spec, learner.options
    names_its_agents = spec.is_team and spec.has_named_agents
    details = [
        f"{name} on {spec.name}" + " with action masks" * any(g.masked for g in spec.groups),
        f"{sum(group.slots for group in spec.groups)} agents" * names_its_agents,
        " and ".join(group.behavior for group in spec.groups if group.behavior),
        "self-play" * options.self_play,
        f"seed {options.seed}",
        f"device {learner.placement}",
        "rollouts stay there" * collector.gives_tensors,
        learner.accelerator.describe(options),
        f"{options.learners} learners" * (options.learners > 1),
        f"acting on {collector.place}" * (collector.place != str(learner.placement.device)),
        f"{options.workers} workers" * bool(options.workers),
        "threaded" * options.threaded,
    ]
    return ", ".join(filter(None, details))
