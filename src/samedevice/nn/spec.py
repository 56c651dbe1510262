"""Everything that decides a policy's shape, as JSON values."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal

from gymnasium import spaces
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from typing_extensions import Self

from samedevice.config.common import CLIP_OBS, MAX_ITEMS, MOST_ITEMS, StackPadding
from samedevice.config.networks import Activation
from samedevice.envs.spaces.actions import ActionCodec
from samedevice.envs.spaces.images import axes_of, image_layout, is_camera
from samedevice.envs.spaces.masks import declares_mask
from samedevice.envs.spaces.nested import Arrays, Leaf, Path, describe, rebuild
from samedevice.envs.spaces.observations import REAL, ObservationCodec
from samedevice.envs.spaces.observations import Field as Entry
from samedevice.envs.stepping.outcomes import ACHIEVED, DESIRED
from samedevice.errors import EnvError
from samedevice.nn.critic_only import check_keys, named_paths, refusal, without

HeadKind = Literal["stochastic", "squashed", "deterministic", "values"]

VECTOR = "vector"
"""The normalised observation's entry for all that is no image."""
# Of each of the default image encoder's convolutions, without grid_channels.
LEAST_MAPS = 32
SET_WIDTH, TEXT_WIDTH = 64, 32
NATURE_MIN_SIDE, LONGEST_GRID_SIDE = 36, 12
SAME_AS_TRAINING = "Use the same arguments and wrappers."


def head_kind(name: Any) -> Any:
    """Algorithms and stored runs may call a stochastic head "gaussian"."""
    return "stochastic" if name == "gaussian" else name


def image_shape(image: Leaf, frame_stack: int) -> tuple[int, int, int]:
    """Return the channels, height and width in which an encoder sees this image."""
    shape = image.shape or ()
    sizes = dict(zip(image_layout(image) or axes_of(shape), shape, strict=True))
    return frame_stack * sizes.get("F", 1) * sizes.get("C", 1), sizes["H"], sizes["W"]


def is_grid(image: Leaf) -> bool:
    """Whether it is so small that its cells are things, as on a board, and not a picture's dots."""
    return max(image_shape(image, 1)[1:]) <= LONGEST_GRID_SIDE


def cameras_in(codec: ObservationCodec) -> list[Entry]:
    """Boxes in the shape of a camera's picture that are no image, as without bounds in Isaac Lab.

    They are stored and standardised as any other numbers.
    """
    boxes = (f for f in codec.fields if f.array == REAL and isinstance(f.space, spaces.Box))
    return [f for f in boxes if is_camera(f.space.shape or ())]


class PolicySpec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    use_masking: bool
    masked: bool
    """Whether masks were found in training, and so are required."""
    frame_stack: int = Field(ge=1, le=1024)
    stack_padding: StackPadding = "reset"
    norm_obs: bool
    norm_obs_keys: list[str] | None = None
    clip_obs: PositiveFloat | None = CLIP_OBS
    custom_encoder: bool
    features_dim: PositiveInt
    grid_channels: PositiveInt | None = None
    features_extractor: Literal["nature", "flatten"] | None = None
    """As in Stable-Baselines3, these flatten any other image, and read an observation's mask."""
    memory: Literal["lstm", "gru"] | None
    memory_size: PositiveInt
    activation: Activation
    actor_widths: list[PositiveInt]
    critic_widths: list[PositiveInt] | None
    """The hidden layers of the state-value function, or None for a policy without one."""
    head: Annotated[HeadKind, BeforeValidator(head_kind)]
    """How to read the outputs: see `ActionHead`."""
    critic_only: list[str] = []
    """Keys that the actor never sees. In a team, some may be in other members' spaces alone."""
    behavior: str | None = None
    """The Unity behaviour that it plays."""
    buffers: list[str] = []
    """Keys of the observation that are sets of rows, padded with zeros."""
    attends: bool = False
    """Whether a set's rows are weighed by attention. Agents stored without this average them."""
    max_items: int = Field(default=MAX_ITEMS, ge=1, le=MOST_ITEMS)
    convolves_cameras: bool = False
    """Whether the default encoder does: see `cameras_in`. Agents stored without this do not."""
    use_sde: bool = False
    """Whether continuous actions get their deviation from gSDE: see `SDEActor`."""
    critic_memory: bool = False
    """Whether the critic has its own memory even of features that it shares with the actor."""
    layer_norm: bool = False
    bounded_images: bool = True
    """Whether a bounded Box can be an image whatever its bounds, as in agents stored without it."""
    origin: list[FiniteFloat] = []
    """Subtracted from each of the reals before it is rounded to float32, unless this is empty."""
    own_layers: dict[str, str] | None = None
    """Where the policy differs from the one that the rest describes: see `Policy.own_layers`.
    None until the algorithm has built its own, and in runs that were stored without this."""
    own_values: bool = False
    """Whether the algorithm, and not the policy's critic, answers for values."""

    @cached_property
    def observations(self) -> ObservationCodec:
        return self._codec(rebuild(self.observation_space))

    def _codec(self, space: spaces.Space, skipped: Sequence[Path] = ()) -> ObservationCodec:
        return ObservationCodec(
            space,
            skipped,
            max_items=self.max_items,
            origin=self.origin,
            bounded_images=self.bounded_images,
        )

    def near(self, first: Arrays | None) -> "PolicySpec":
        """With the origin that suits a run's `first` observation. Raw numbers keep theirs."""
        is_padded = self.frame_stack > 1 and self.stack_padding != "reset"
        if first is None or is_padded or not self.norm_obs:
            return self
        if not (origin := self.observations.origin_near(first, [*zip(self.raw_keys)])):
            return self
        columns = {f.path: f.columns for f in self.observations.fields if f.array == REAL}
        achieved, desired = (columns.get((key,), slice(0)) for key in (ACHIEVED, DESIRED))
        if len(origin[achieved]) == len(origin[desired]):  # HER puts one in the other's place
            origin[desired] = origin[achieved]
        return PolicySpec.model_validate(self.model_dump() | {"origin": origin})

    @property
    def raw_keys(self) -> list[str]:
        """Those of a Dict observation that `norm_obs_keys` leaves out."""
        if self.norm_obs_keys is None:
            return []
        keys = (field.path[0] for field in self.observations.fields if field.path)
        return [key for key in keys if str(key) not in self.norm_obs_keys]

    def clip_of(self, field: Entry) -> float:
        """The largest size of its standardised entries."""
        return math.inf if field.path[:1] in zip(self.raw_keys) else self.clip_obs or math.inf

    @cached_property
    def critic_paths(self) -> list[Path]:
        paths = named_paths(self.observations.space)
        return [paths[key] for key in self.critic_only if key in paths]

    @cached_property
    def actor_observations(self) -> ObservationCodec:
        """The arrays of `observations`, with only the fields that the actor sees."""
        if not self.critic_paths:
            return self.observations
        return self._codec(self.observations.space, self.critic_paths)

    @cached_property
    def actor_space(self) -> spaces.Space:
        return without(self.observations.space, self.critic_paths)

    @property
    def is_asymmetric(self) -> bool:
        """Whether the trunk has a stream for the critic's keys. A central critic has its own."""
        has_central_critic = self.head == "stochastic" and self.critic_widths is None
        hides_some = len(self.actor_observations.fields) < len(self.observations.fields)
        return hides_some and not has_central_critic

    @cached_property
    def actions(self) -> ActionCodec:
        return ActionCodec(rebuild(self.action_space))

    @cached_property
    def cameras(self) -> list[Entry]:
        """Those that are convolved."""
        is_default = not (self.custom_encoder or self.features_extractor or self.behavior)
        return cameras_in(self.observations) if self.convolves_cameras and is_default else []

    def convolves(self, image: Entry) -> bool:
        if self.features_extractor != "nature":
            return self.features_extractor is None
        return (
            image.space.dtype == "uint8" and min(image_shape(image.space, 1)[1:]) >= NATURE_MIN_SIDE
        )

    def features_of(self, image: Entry) -> int:
        """Of an image, or of a Sequence or a Text."""
        if image.packer:
            return self.frame_stack * (TEXT_WIDTH if image.space.dtype == "int64" else SET_WIDTH)
        flat = math.prod(image_shape(image.space, self.frame_stack))
        return self.features_dim if self.convolves(image) else flat

    @cached_property
    def reads_mask(self) -> bool:
        is_observed = self.masked and declares_mask(self.observations.space)
        return bool(self.features_extractor) and is_observed

    @property
    def members(self) -> list["PolicySpec"]:
        return [self]

    def check_spaces(
        self, name: str, observations: spaces.Space, actions: spaces.Space, *, learns: bool = False
    ) -> None:
        """Refuse an environment that this policy cannot act in or, if it `learns`, train in."""
        # A flat mask follows the order of a Dict's keys.
        if difference := self.difference(
            observations, actions, "training", ordered=self.masked, actor_only=not learns
        ):
            raise EnvError(f"{name} does not suit this agent: {difference}. {SAME_AS_TRAINING}")

    def difference(
        self,
        observations: spaces.Space,
        actions: spaces.Space,
        here: str,
        *,
        ordered: bool,
        actor_only: bool = False,
    ) -> str | None:
        """Say how other spaces differ from the policy's. Dict keys are matched by name."""
        skipped = self.critic_paths if actor_only else ()
        both = self.observations.space, observations
        ours, theirs = (_inputs(ObservationCodec(space, skipped)) for space in both)
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                found, wanted = theirs.get(key, "missing"), ours.get(key, "missing")
                return f"{key} is {found}, but was {wanted} in {here}"
        mine, other = _outputs(self.actions), _outputs(ActionCodec(actions))
        if mine != other or (ordered and list(mine) != list(other)):
            return f"the action space is {actions}, but was {self.actions.space} in {here}"
        return None

    def least_parameters(self) -> int:
        """A lower bound on the policy's size, to hold a stored spec against its stored weights."""
        trunk = self._least_trunk(self.actor_observations)
        actor = [*trunk, *self.actor_widths, self.actions.mask_width + self.actions.real_width]
        trunk = self._least_trunk(self.observations) if self.is_asymmetric else trunk[-1:]
        critic = [*trunk, *(self.critic_widths or ())]
        images = [] if self.custom_encoder else [*filter(self.convolves, self.observations.images)]
        images += self.cameras
        channels = sum(image_shape(image.space, self.frame_stack)[0] for image in images)
        layers = sum(a * b for widths in (actor, critic) for a, b in pairwise(widths))
        maps = min(self.grid_channels or LEAST_MAPS, LEAST_MAPS)
        first = channels * (self.grid_channels or LEAST_MAPS) * 3 * 3
        return layers + first + maps * (len(images) * self.features_dim)

    def least_features(self) -> int:
        """A lower bound on the width of what a critic reads."""
        return min(self._least_trunk(self.observations))

    def _least_trunk(self, codec: ObservationCodec) -> list[int]:
        cameras = {camera.path for camera in self.cameras} & {f.path for f in codec.fields}
        paths = (field.path for field in codec.fields if field.path not in cameras)
        columns = [codec.vector_columns.get(path, range(0)) for path in paths]
        inputs = sum(each.stop - each.start for each in columns) * self.frame_stack
        inputs += sum(map(self.features_of, codec.images + codec.sets))
        inputs += len(cameras) * self.features_dim
        return [1 if self.custom_encoder else inputs] + [self.memory_size] * 2 * bool(self.memory)


class TeamSpec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    members: list[PolicySpec] = Field(min_length=1)
    """A policy for each group of agents."""
    agents: dict[str, NonNegativeInt]
    """The member that plays each agent."""
    teams: dict[str, list[str]] = {}
    """The agents of each team, if their names do not tell."""
    takes_turns: bool = False

    @model_validator(mode="after")
    def _every_agent_has_a_policy(self) -> Self:
        if set(self.agents.values()) != set(range(len(self.members))):
            raise ValueError("agents and members do not match")
        return self

    @property
    def custom_encoder(self) -> bool:
        return self.members[0].custom_encoder

    def member_for(self, agent: Any) -> int:
        """A name that training never saw is played by the only policy, if there is only one."""
        if str(agent) not in self.agents and len(self.members) > 1:
            raise EnvError(
                f"the agent {agent!r} is unknown. Training had {', '.join(self.agents)}."
            )
        return self.agents.get(str(agent), 0)

    def least_parameters(self) -> int:
        return sum(member.least_parameters() for member in self.members)


AnySpec = PolicySpec | TeamSpec


def check_critic_only(spec: AnySpec) -> None:
    if not (keys := [key for member in spec.members for key in member.critic_only]):
        return
    if spec.members[0].head == "values":
        raise refusal(
            "needs a critic apart from the actor, but DQN and PQN act by their Q network, so the "
            "agent would need those keys too. Use PPO, or SAC, which also takes discrete actions."
        )
    check_keys(keys, [member.observations.space for member in spec.members])


def _inputs(codec: ObservationCodec) -> dict[str, str]:
    """A Box's bounds are left out: an agent may well be tried on a wider range."""
    return {field.name: _kind(field) for field in codec.fields}


def _kind(field: Entry) -> str:
    if field.packer:
        return field.packer.kind
    if isinstance(field.space, spaces.Box):
        return f"{'an image' if field.array != REAL else 'a Box'} of shape {field.space.shape}"
    return str(rebuild(_values_in(field.space)))


def _outputs(codec: ActionCodec) -> dict[Any, Any]:
    return {field.path: _values_in(field.space) for field in codec.fields}


def _values_in(space: Leaf) -> dict[str, Any]:
    """A Discrete of another dtype is the same task."""
    left_out = "dtype" if isinstance(space, spaces.Discrete) else None
    return {key: value for key, value in describe(space).items() if key != left_out}
