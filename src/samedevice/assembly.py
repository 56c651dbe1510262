"""Putting together what learns: a collector and a learner, here or on Ray."""

from contextlib import ExitStack
from itertools import pairwise

from samedevice.algorithms.base import Algorithm
from samedevice.algorithms.learnable import Clock
from samedevice.config import Options
from samedevice.config.common import MAX_ENVS, Task
from samedevice.data.rollout import Batch
from samedevice.envs.actions import ActionCodec
from samedevice.envs.base import EnvSpec, PolicyGroup, draw_sub_envs
from samedevice.envs.factory import EnvFactory
from samedevice.envs.observations import ObservationCodec
from samedevice.envs.spaces import describe
from samedevice.envs.workers import open_envs
from samedevice.errors import EnvError, OptionError, require_extra
from samedevice.nn.spec import AnySpec, PolicySpec, TeamSpec
from samedevice.placement import HOST, require_room, resolve
from samedevice.runs.demonstrations import read_demonstrations
from samedevice.training.collector import Collector, LocalCollector
from samedevice.training.engine import Engine
from samedevice.training.learner import Blueprint, Learner, Streams

# The weight, its gradient and Adam's two moments.
BYTES_PER_PARAMETER = 16


def assemble(
    algorithm: type[Algorithm],
    factory: EnvFactory,
    options: Options,
    stored: tuple[AnySpec, Batch | None] | None = None,
) -> Engine:
    """A resumed run passes its `stored` spec and demonstrations."""
    _check_before_starting(options)
    with ExitStack() as undo:
        collector = _collector(factory, options, algorithm.default_n_envs)
        undo.callback(collector.close)
        layout = collector.spec
        options = _suited(algorithm, options, layout)
        spec = _specify(algorithm, options, layout)
        if stored:
            _check_still_fits(stored[0], spec, layout)
        spec, demonstrations = stored or (spec, _demonstrations(options, spec))
        _require_room_for_networks(spec, options)

        blueprint = Blueprint(algorithm, spec, [k.slots for k in layout.groups], demonstrations)
        if options.learners > 1:
            from samedevice.distributed.learners import SharedLearner

            learner: Learner = SharedLearner(blueprint, options)
        else:
            learner = Learner(blueprint, options)
        undo.callback(learner.close)
        _require_room_for_a_batch(learner, layout)
        collector.act_for(learner.policy, options)
        undo.pop_all()
    return Engine(collector, learner)


def _check_before_starting(options: Options) -> None:
    """Environments and processes can be slow to make."""
    for name in (options.device, None if options.runners else options.actor_device):
        if name not in ("auto", None):
            resolve(name)
    if options.runners or options.learners > 1:
        require_extra("ray", "training with runners or learners", "ray")
    if options.runners and options.actor_device not in (None, "auto"):
        if (options.actor_device == "cpu") == bool(options.gpus_per_runner):
            raise OptionError(
                f"actor_device is {options.actor_device!r}, but runners act on a GPU exactly when "
                "gpus_per_runner is above 0, as in gpus_per_runner=0.25."
            )
    elif options.gpus_per_runner and not options.runners:
        raise OptionError("gpus_per_runner needs runners. Without them, use actor_device='cuda'.")


def _collector(factory: EnvFactory, options: Options, default_count: int) -> Collector:
    processes = max(options.workers, 1) * max(options.runners, 1)
    count = options.n_envs or max(1 if factory.is_instance else default_count, processes)
    if not processes <= count <= MAX_ENVS:
        raise OptionError(
            f"{processes:,} workers or runners need an environment each, but n_envs is "
            f"{options.n_envs or f'at most {MAX_ENVS:,}'}. Use fewer of them, or more environments."
        )
    rng = Streams.of(options.seed).acting
    copies = draw_sub_envs(count, rng)
    if options.runners:
        from samedevice.distributed.runners import RemoteCollector

        return RemoteCollector(factory, copies, options, rng)
    return LocalCollector(open_envs(factory, copies, options), rng)


def _suited(algorithm: type[Algorithm], options: Options, layout: EnvSpec) -> Options:
    actions = [ActionCodec(kind.action_space) for kind in layout.groups]
    for codec in actions:
        algorithm.check_actions(codec)
    task = Task(
        only_images=all(ObservationCodec(k.observation_space).only_images for k in layout.groups),
        continuous=any(codec.real_width for codec in actions),
        branches=max(len(codec.branches) for codec in actions),
    )
    return options.model_copy(update={"n_envs": layout.num_envs}).suited_to(task)


def _specify(algorithm: type[Algorithm], options: Options, layout: EnvSpec) -> AnySpec:
    def specify(kind: PolicyGroup) -> PolicySpec:
        assert options.net_arch is not None
        return PolicySpec(
            observation_space=describe(kind.observation_space),
            action_space=describe(kind.action_space),
            use_masking=options.use_masking,
            masked=kind.masked,
            frame_stack=options.frame_stack,
            norm_obs=options.norm_obs,
            custom_encoder=options.encoder is not None,
            features_dim=options.features_dim,
            memory=options.memory,
            memory_size=options.memory_size,
            activation=options.activation,
            actor_widths=options.net_arch.pi,
            critic_widths=options.net_arch.vf if algorithm.has_critic(options) else None,
            head=algorithm.head,
        )

    if not layout.is_team:
        return specify(layout.groups[0])
    agents = {agent: index for index, kind in enumerate(layout.groups) for agent in kind.agents}
    return TeamSpec(members=[*map(specify, layout.groups)], agents=agents)


def _check_still_fits(stored: AnySpec, now: AnySpec, layout: EnvSpec) -> None:
    if getattr(stored, "agents", None) != getattr(now, "agents", None):
        raise EnvError(f"{layout.name} does not suit this run: its agents have changed.")
    for before, kind in zip(stored.members, layout.groups, strict=True):
        before.check_spaces(layout.name, kind.observation_space, kind.action_space)
        codecs = before.actions, ActionCodec(kind.action_space)
        paths = [[field.path for field in codec.fields] for codec in codecs]
        if before.masked != kind.masked or paths[0] != paths[1]:
            raise EnvError(
                f"{layout.name} does not suit this run: its masks or its actions' order have "
                "changed."
            )


def _demonstrations(options: Options, spec: AnySpec) -> Batch | None:
    if (source := getattr(options, "demos", None)) is None:
        return None
    if isinstance(spec, TeamSpec):
        raise OptionError("demonstrations are of one agent, and cannot teach a team.", "demos")
    return read_demonstrations(source, spec)


def _require_room_for_networks(spec: AnySpec, options: Options) -> None:
    assert options.net_arch is not None
    count = max(spec.least_parameters(), sum(a * b for a, b in pairwise([1, *options.net_arch.vf])))
    require_room(
        f"a network of {count:,} parameters", count * BYTES_PER_PARAMETER, HOST, "net_arch"
    )


def _require_room_for_a_batch(learner: Learner, layout: EnvSpec) -> None:
    steps = learner.sampling(Clock(0, None)).steps
    size = sum(
        array.nbytes * member.frame_stack * kind.slots
        for member, kind in zip(learner.policy.spec.members, layout.groups, strict=True)
        for array in member.observations.allocate(1).values()
    )
    what = f"a batch of {steps:,} steps of each environment"
    require_room(what, steps * layout.num_envs * size, HOST, "n_steps")
