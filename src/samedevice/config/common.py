"""The options that every algorithm has."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import (
    BeforeValidator,
    Field,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo
from typing_extensions import Self

from samedevice.config.curriculum import Lesson, Parameters, parameters_at, parse_curriculum
from samedevice.config.functions import ScheduleFunction
from samedevice.config.markers import (
    Code,
    EnvTraits,
    Fixed,
    Incidental,
    Needs,
    NeedsEnv,
    Setup,
    Shape,
    Size,
    StoredApart,
    Verbatim,
    WholeRun,
)
from samedevice.config.networks import Activation, Architecture, weights_in
from samedevice.config.validated import Validated
from samedevice.config.values import (
    AnyCase,
    Count,
    DeviceName,
    Folder,
    Fraction,
    NonNegative,
    Number,
    OrEmpty,
    Positive,
    Scheduled,
    Text,
    Whole,
    Widths,
    listed,
    parse_number,
)
from samedevice.errors import OptionError
from samedevice.storage.secrets import with_secrets

MAX_ENVS = 65_536
MAX_WORKERS = 4096
ATARI_FRAME_SKIP = 4
CLIP_OBS = 10.0
MAX_ITEMS, MOST_ITEMS = 32, 4096
IN_MEMORY = "<agent>"
"""What a run stores as its `init_from`, if that was an agent itself."""

Autoreset = Literal["same_step", "next_step", "disabled"]
Extractor = Literal["nature", "flatten"]
_OffIsAWord = BeforeValidator(lambda value: "off" if value is False else value)  # YAML's false


def _parse_padding(value: Any) -> Any:
    given = listed(value)
    if len(given) != 1 or not str(given[0]).isalpha():
        return [float(parse_number(number)) for number in given]
    if (word := str(given[0]).lower()) not in ("reset", "zero"):
        raise ValueError("expected reset, zero, or an observation's numbers")
    return word


StackPadding = Annotated[Literal["reset", "zero"] | list[float], BeforeValidator(_parse_padding)]

MEMORY = Needs("memory='lstm' or 'gru'", lambda options: options.memory)
STACK = Needs("frame_stack above 1", lambda options: options.frame_stack > 1)
NORM_OBS = Needs("norm_obs=True", lambda options: options.norm_obs)
SELF_PLAY = Needs("self_play=True", lambda options: options.self_play)
ADAPTIVE = Needs("another optimizer than sgd", lambda options: options.optimizer != "sgd")
CURIOSITY = Needs("curiosity='rnd' or 'icm'", lambda options: options.curiosity)
RUNNERS = Needs("runners", lambda options: options.runners)
RAY = Needs("runners, or several learners", lambda options: options.runners or options.learners > 1)
PROCESSES = NeedsEnv(
    "workers, runners, several learners or a Unity game",
    lambda options, env: options.workers or RAY.is_met(options) or env.has_behaviors,
)
FOLDER = Needs("out, in a run that is no trial of a search", lambda options: options.out)
ENV_REPLAY = Needs("env_replay='rng' or 'seed'", lambda options: options.env_replay != "off")
PETTINGZOO = NeedsEnv("a PettingZoo environment", lambda _, env: env.is_pettingzoo)
CONVOLUTIONS = NeedsEnv(
    "images that the default encoder convolves",
    lambda o, env: env.has_images and o.features_extractor != "flatten" and o.has_default_encoder,
)
HIDDEN_LAYERS = NeedsEnv(
    "hidden layers in net_arch, or images",
    lambda o, env: o.net_arch is None or o.net_arch.pi or o.net_arch.vf or env.has_images,
)
SETS = NeedsEnv("a Sequence or a text in the observation", lambda _, env: env.has_sets)
IMAGES_OR_MASKS = NeedsEnv("images or masks", lambda _, env: env.has_images or env.has_masks)


class Task(NamedTuple):
    """What defaults may depend on."""

    only_images: bool
    continuous: bool
    branches: int
    num_envs: int
    has_images: bool = False
    only_grids: bool = False
    """Whether it has images, and all of them are small."""
    has_sets: bool = False
    """Whether it has a Sequence or a text."""
    controls: int = 0
    on_gpu: bool = False


class Options(Validated):
    """An algorithm's options extend these."""

    # Stable-Baselines3's CnnPolicy, which divides frames by 255 and leaves rewards as they are.
    atari_defaults: ClassVar[dict[str, Any]] = {
        "frame_stack": 4,
        "features_dim": 512,
        "activation": "relu",
        "norm_obs": False,
        "norm_reward": False,
    }

    needs_vf: ClassVar[bool] = True
    """Whether a network with net_arch's `vf` layers is always built."""

    steps: Annotated[Count | None, WholeRun] = None
    """Environment steps in the whole run, over which schedules run their course."""
    seed: Annotated[Annotated[Whole, Field(lt=2**63)] | None, Fixed, WholeRun, Incidental] = None
    """Seed of every random stream. By default one is drawn, and stored with the run."""
    init_from: Annotated[Folder | None, Fixed, WholeRun] = None
    """Start from the weights, and in the shape, of a run, its best folder or a saved agent."""
    device: Annotated[DeviceName, Setup] = "auto"
    """Where to learn: auto, cpu, cuda, cuda:N or mps."""
    actor_device: Annotated[DeviceName | None, Setup] = None
    """Where to choose actions while sampling. By default, on the learning device."""
    fused: Annotated[bool, WholeRun] = True
    """Capture acting and updates once, and replay them. False runs them in eager PyTorch."""
    deterministic: Annotated[bool, WholeRun] = True
    """On a GPU, repeat a seed's run bit for bit. False allows TF32 and faster kernels."""

    threaded: Annotated[bool, Setup] = False
    """Collect the next rollout in a thread while learning from this one."""
    workers: Annotated[Whole, Field(le=MAX_WORKERS), Setup] = 0
    """Processes that step the environments; 0 steps them in this one."""
    worker_timeout: Annotated[Positive, WholeRun, PROCESSES] = 120.0
    """Seconds without an answer after which a worker counts as hung."""
    runners: Annotated[Whole, Setup] = 0
    """Ray actors that step the environments and choose the actions; 0 for none."""
    cpus_per_runner: Annotated[NonNegative, Setup, RUNNERS] = 1.0
    """CPUs that Ray reserves for a runner. A fraction lets runners share one."""
    gpus_per_runner: Annotated[Fraction, Setup, RUNNERS] = 0.0
    """The share of a GPU on which a runner chooses actions; 0 for the CPU."""
    learners: Annotated[Whole, Setup] = 1
    """Processes that share each minibatch, this one included. The others are Ray actors."""
    ray_address: Annotated[Text | None, StoredApart, RAY] = None
    """A Ray cluster to join, as HOST:PORT or auto. By default a local Ray is started."""
    max_restarts: Annotated[Whole, WholeRun, PROCESSES] = 3
    """How many lost workers, runners or learners are replaced before the run stops."""

    n_envs: Annotated[Annotated[Count, Field(le=MAX_ENVS)] | None, Fixed, WholeRun] = None
    """Sub-environments. By default 8 for PPO and POCA, else 1; at least one a process."""
    env_kwargs: Annotated[dict[str, Any], OrEmpty, Code] = {}
    """Arguments for the environment's constructor."""
    wrappers: Annotated[list[Any], BeforeValidator(listed), Code] = []
    """Wrappers, innermost first: callables, names, or {name: arguments}."""
    atari: Annotated[bool, Fixed, WholeRun] = False
    """Preprocess an Atari game in the standard way, and take the published defaults for it."""
    autoreset: Annotated[Autoreset | None, AnyCase, Setup] = None
    """When a vector environment that does not declare it resets a finished sub-environment."""
    capture_env: bool = False
    """Replay the step of an environment on the GPU as a CUDA graph, together with acting."""
    curriculum: Annotated[dict[str, list[Lesson]], BeforeValidator(parse_curriculum), WholeRun] = {}
    """For each parameter of the environment: a number, a sampler or a list of lessons."""
    lesson: Annotated[dict[str, Whole], OrEmpty, WholeRun, Incidental] = {}
    """The lesson that each parameter is at, from 0. It advances as the run goes on."""
    behaviors: Annotated[dict[str, Annotated[dict[str, Any], OrEmpty]], OrEmpty, WholeRun] = {}
    """Unity behaviours by name, each with options of its own. "*" stands for all others."""
    teams: Annotated[dict[str, list[str]], OrEmpty, Fixed, WholeRun, PETTINGZOO] = {}
    """The agents of each PettingZoo team. By default, their names tell."""
    critic_only: Annotated[list[str], BeforeValidator(listed), Shape] = []
    """Keys of a Dict observation that the critic sees, and the agent never needs."""
    frame_stack: Annotated[Count, Field(le=1024), Shape, WholeRun] = 1
    """How many of the latest observations the agent sees at once."""
    stack_padding: Annotated[StackPadding, Shape, WholeRun, STACK] = "reset"
    """What fills the stack at first: reset (the first observation), zero, or a vector's numbers."""
    max_items: Annotated[Count, Field(le=MOST_ITEMS), Fixed, WholeRun, SETS] = MAX_ITEMS
    """The most items of a Sequence observation, or words of a mission, during training."""
    use_masking: Annotated[bool, Fixed, WholeRun] = True
    """Look for action masks and obey them."""
    norm_obs: Annotated[bool, Shape] = True
    """Standardise observations with running statistics, kept inside the agent."""
    norm_obs_keys: Annotated[list[str] | None, Shape, NORM_OBS] = None
    """Keys of a Dict observation whose numbers are standardised and clipped. By default, all."""
    clip_obs: Annotated[Positive | None, Shape, NORM_OBS] = CLIP_OBS
    """The largest size of a standardised observation's entries; none for no limit."""
    bounded_images: Annotated[bool, Shape] = False
    """Take a bounded Box of three axes for an image, also if its bounds are no picture's."""
    norm_reward: bool = True
    """Divide rewards by the running deviation of the discounted return."""

    net_arch: Annotated[Architecture | None, Fixed] = None
    """Widths of the hidden layers, or {pi: widths, vf: widths}. By default, chosen to suit."""
    activation: Annotated[Activation, Shape] = "relu"
    """Activation of the hidden layers: tanh, relu, elu, gelu, silu or leakyrelu."""
    layer_norm: Annotated[bool, Shape, HIDDEN_LAYERS] = False
    """Normalise each hidden layer, and each image's features, before the activation."""
    features_dim: Annotated[Count, Shape, CONVOLUTIONS] = 256
    """Features that the default encoder draws from each image."""
    grid_channels: Annotated[Count | None, Shape, CONVOLUTIONS] = None
    """Encode each image with one convolution of so many channels. By default for small grids."""
    features_extractor: Annotated[Extractor | None, AnyCase, Shape, IMAGES_OR_MASKS] = None
    """Stable-Baselines3's in place of the default encoder: nature (its CNN) or flatten."""
    encoder: Annotated[Any, Fixed, Code, Verbatim] = None
    """Your own encoder: an nn.Module class or factory, or its name as file.py:Name."""
    memory: Annotated[Literal["lstm", "gru"] | None, AnyCase, Shape] = None
    """A recurrent layer after the encoder: lstm or gru."""
    memory_size: Annotated[Count, Shape, MEMORY] = 64
    """Width of the recurrent layer."""
    sequence_length: Annotated[Count, Size, MEMORY] = 16
    """Most steps that a gradient travels back through memory."""

    gamma: Fraction = 0.99
    """Discount factor."""
    learning_rate: Scheduled = 1e-3
    """The step size: a number, lin_X to fall from X to 0, or a function of remaining progress."""
    optimizer: Annotated[Literal["adam", "adamw", "rmsprop", "sgd"], AnyCase, Fixed] = "adam"
    """adam, adamw, rmsprop or sgd, each as in torch.optim."""
    optimizer_eps: Annotated[Positive | None, Fixed, ADAPTIVE] = None
    """Added to the optimizer's denominator. By default 1e-5 for PPO and POCA, else 1e-8."""
    weight_decay: NonNegative = 0.0
    """With adamw, weights shrink by this times the learning rate. Otherwise an L2 penalty."""
    max_grad_norm: Positive | None = None
    """Gradients are scaled down to this norm."""

    self_play: Annotated[bool, Fixed, WholeRun] = False
    """Train teams against each other, and against snapshots of their earlier selves."""
    self_play_save_steps: Annotated[Count | None, WholeRun, SELF_PLAY] = None
    """Steps between snapshots. By default a fiftieth of the run."""
    self_play_window: Annotated[Count, Field(le=10_000), WholeRun, SELF_PLAY] = 10
    """How many of the latest snapshots are kept as opponents."""
    self_play_swap_steps: Annotated[Count, WholeRun, SELF_PLAY] = 2000
    """Moves of the opponents after which another snapshot is drawn."""
    self_play_latest_ratio: Annotated[Fraction, WholeRun, SELF_PLAY] = 0.5
    """The share of games against the latest policy, in which every team learns."""
    initial_elo: Annotated[Number, Fixed, WholeRun, SELF_PLAY] = 1200.0
    """The Elo rating of the untrained policy."""

    curiosity: Annotated[Literal["rnd", "icm", "rnd+icm"] | None, AnyCase, Fixed] = None
    """Add a reward for surprise: rnd, icm or rnd+icm."""
    curiosity_coef: Annotated[Scheduled, CURIOSITY] = 0.1
    """Weight of that reward, which has a deviation of about 1. Takes a schedule."""
    curiosity_arch: Annotated[Widths, Fixed, CURIOSITY] = [64]
    """Widths of the hidden layers of its networks."""
    curiosity_learning_rate: Annotated[Scheduled, CURIOSITY] = 3e-3
    """Their step size. Takes a schedule."""

    out: Annotated[Folder | None, StoredApart] = None
    """Folder for checkpoints, logs and the best agent."""
    progress: Annotated[bool, Incidental] = True
    """Show progress on standard error."""
    rerun: Annotated[bool | None, Incidental] = None
    """If out holds a run, move that to OUT-old-N and start anew. By default only in a notebook."""
    track: Annotated[Literal["wandb", "mlflow"] | None, AnyCase, WholeRun, Incidental] = None
    """Also log to Weights & Biases (wandb) or to MLflow (mlflow)."""
    stop_at_return: Annotated[Number | None, WholeRun] = None
    """Stop once an evaluation, or the mean of the last 100 episodes, reaches this return."""
    stop_patience: Annotated[Count | None, WholeRun] = None
    """Stop after this many evaluations in a row without a new best."""
    eval_every: Annotated[Whole | None, WholeRun, Incidental] = None
    """Steps between evaluations; 0 for none. By default a tenth of a run that has a folder."""
    eval_env: Annotated[Any, Code, Verbatim] = None
    """The environment to evaluate in. By default, a further one made as the training's is."""
    eval_episodes: Annotated[Count, WholeRun] = 5
    """Episodes in each evaluation."""
    checkpoint_every: Annotated[Count | None, WholeRun, Incidental, FOLDER] = None
    """Steps between checkpoints. By default, one every two minutes."""
    keep_checkpoints: Annotated[Count, WholeRun, Incidental] = 3
    """How many of the latest checkpoints are kept."""
    env_replay: Annotated[Literal["rng", "seed", "off"], AnyCase, _OffIsAWord] = "rng"
    """How a resumed run rebuilds episodes in progress: from np_random, from a seed, or not."""
    env_replay_limit: Annotated[Whole, ENV_REPLAY] = 10_000
    """Longest episode, in steps, that a resumed run rebuilds."""

    @classmethod
    def offered(cls) -> dict[str, FieldInfo]:
        """The options that help and the manual show."""
        return cls.model_fields

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Atari's defaults are filled in here, since they need no look at the environment."""
        options = super().parse(values)
        return super().parse({**cls.atari_defaults, **values}) if options.atari else options

    @model_validator(mode="after")
    def _frames_are_skipped_once(self) -> Self:
        skip = self.env_kwargs.get("frameskip")
        if self.atari and isinstance(skip, int) and skip not in (1, ATARI_FRAME_SKIP):
            raise ValueError(
                f"atari=True skips {ATARI_FRAME_SKIP} frames, but env_kwargs has frameskip={skip}. "
                "For another skip, leave atari out and use the AtariPreprocessing wrapper."
            )
        return self

    @model_validator(mode="after")
    def _lessons_exist(self) -> Self:
        for name, at in self.lesson.items():
            if at >= (count := len(self.curriculum.get(name, ()))):
                raise ValueError(f"{name} has no lesson {at}: the curriculum gives it {count}.")
        return self

    @model_validator(mode="after")
    def _behaviors_are_valid(self) -> Self:
        for name, own in self.behaviors.items():
            if shared := sorted(own.keys() & self.marked(WholeRun)):
                raise ValueError(f"{shared[0]} is set for the whole run, not for behaviour {name}.")
            try:
                parsed = self.for_behavior(name)
            except OptionError as error:
                raise ValueError(f"for the behaviour {name}, {error}") from None
            # Kept as parsed, so that a function stays loaded.
            own |= {k: v for k, v in parsed if k in own and isinstance(v, ScheduleFunction)}
        return self

    @field_serializer("behaviors")
    def _code_by_name(self, behaviors: dict[str, Any]) -> dict[str, Any]:
        """A behaviour's values stay as they were given, and may be a function or a class."""
        stored = {}
        for name, own in behaviors.items():
            code = {option for option, value in own.items() if callable(value)}
            stored[name] = own | self.for_behavior(name).model_dump(include=code)
        return stored

    def for_behavior(self, name: str | None) -> Self:
        """The options of one policy group."""
        if name is None or not (own := self.behaviors.get(name, self.behaviors.get("*"))):
            return self
        given = {option: getattr(self, option) for option in self.model_fields_set}
        return self.parse(given | own | {"behaviors": {}})

    def of_each_behavior(self) -> list[Self]:
        return [*map(self.for_behavior, self.behaviors)] or [self]

    @property
    def parameters(self) -> Parameters:
        """The environment's, in the current lessons."""
        return parameters_at(self.curriculum, self.lesson)

    @property
    def has_default_encoder(self) -> bool:
        """Whether any network has one. The user's encoder replaces only the policy's."""
        return self.encoder is None or bool(self.curiosity or self.critic_only)

    def without_code(self) -> Self:
        """These options for another process, which is sent the code that it needs apart."""
        fields = type(self).model_fields
        return self.model_copy(update={name: fields[name].default for name in self.marked(Code)})

    @field_validator("env_kwargs", "wrappers")
    @classmethod
    def _with_secrets(cls, value: Any, field: ValidationInfo) -> Any:
        return with_secrets(value, field.field_name or "")

    def stored(self, *, only_given: bool = False) -> dict[str, Any]:
        """The options as plain values, for a checkpoint."""
        apart = {*self.marked(StoredApart)}
        return self.model_dump(mode="json", exclude=apart, exclude_unset=only_given)

    def schedule_functions(self) -> list[ScheduleFunction]:
        """The schedules that are functions, the behaviours' own included."""
        values = (value for own in (self, *self.of_each_behavior()) for _, value in own)
        return [value for value in values if isinstance(value, ScheduleFunction)]

    def load_functions(self) -> None:
        """Import those that are given by name. A stored run's must have been trusted first."""
        for function in self.schedule_functions():
            function.load()

    def require_effect(
        self, requested: Collection[str], env: EnvTraits | None = None, others: Sequence[Self] = ()
    ) -> None:
        """Refuse a `requested` option that is not at its default, and whose `Needs` are not met.

        It is enough that they are met for one behaviour, or by one of the `others` of a search.
        """
        every = [own for options in (self, *others) for own in options.of_each_behavior()]
        for name in requested:
            field, users = type(self).model_fields[name], every
            for need in (part for part in field.metadata if isinstance(part, Needs)):
                users = [options for options in users if need.holds(options, env)]
                if not users and getattr(self, name) != field.default:
                    problem = f"{name} has no effect in this run: it needs {need.what}."
                    raise OptionError(problem, name)
        for behavior, own in self.behaviors.items() if "behaviors" in requested else ():
            self.for_behavior(behavior).require_effect(own, env, others)

    def least_parameters(self) -> dict[str, int]:
        """A lower bound on the parameters that each option asks for, whatever the task."""
        arch = self.net_arch
        layers = weights_in(arch.pi) + weights_in(arch.vf) * self.needs_vf if arch else 0
        counts = {"net_arch": layers, "memory_size": self.memory_size**2 * bool(self.memory)}
        return counts | {"curiosity_arch": weights_in(self.curiosity_arch) * bool(self.curiosity)}

    def defaults_for(self, task: Task) -> dict[str, Any]:
        """The defaults that depend on the environment's spaces."""
        # An image's encoder ends in a hidden layer already.
        defaults: dict[str, Any] = {"net_arch": [] if task.only_images else [64, 64]}
        if task.only_grids and self.has_default_encoder and not self.features_extractor:
            defaults |= {"grid_channels": 16, "features_dim": 128, "layer_norm": True}
        return defaults

    def suited_to(self, task: Task) -> Self:
        """Return these options with those defaults wherever nothing was given."""
        self.load_functions()
        given = self.model_fields_set - ({"net_arch"} if self.net_arch is None else set())
        return self.parse(self.defaults_for(task) | {name: getattr(self, name) for name in given})

    def changed(self, values: Mapping[str, Any]) -> Self:
        """Return these options with `values`, refusing what a run that has begun cannot change."""
        # What is given holds for every behaviour, and a new curriculum begins at its start.
        kept = {b: {k: own[k] for k in own.keys() - values} for b, own in self.behaviors.items()}
        new = self.parse({**dict(self), "behaviors": kept, "lesson": {}, **values})
        if new.curriculum == self.curriculum and "lesson" not in values:
            new = new.model_copy(update={"lesson": self.lesson})
        for behavior in (None, *(self.behaviors.keys() & new.behaviors)):
            self.for_behavior(behavior)._require_same_shape(new.for_behavior(behavior))
        kept_functions = {*map(id, self.schedule_functions())}
        for function in new.schedule_functions():
            if id(function) not in kept_functions:  # a stored run's are left to be trusted
                function.load()
        return new

    def _require_same_shape(self, new: Self) -> None:
        for name in sorted(self.marked(Fixed)):
            if (before := getattr(self, name)) != (after := getattr(new, name)):
                raise OptionError(
                    f"{name} cannot change from {before} to {after} in a run that has begun: the "
                    "network or the stored data depends on it. Start a new run for that.",
                    name,
                )
