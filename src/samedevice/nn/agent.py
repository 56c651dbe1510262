"""A trained policy, ready to play one episode at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from samedevice.envs.factory import EnvFactory
from samedevice.envs.frames import FrameStack
from samedevice.envs.masks import MASK, check_open, combine_masks, find_masks
from samedevice.envs.spaces import Arrays
from samedevice.errors import EnvError
from samedevice.nn.memory import STATE
from samedevice.nn.policy import AnyPolicy, Policy, TeamPolicy
from samedevice.placement import download, upload


def act(policy: Policy, inputs: Arrays, estimates: bool = False) -> Arrays:
    """Call the policy eagerly, with one upload and one download."""
    # Not inference mode: a tensor that a user's encoder keeps could then never train.
    with torch.no_grad():
        return download(policy(upload(inputs, policy.device), estimates))


class Agent:
    """Takes observations as the environment gives them, and returns actions that it accepts.

    The agent owns its normaliser, its memory and its stacked frames. Call `reset` before each
    episode.
    """

    def __init__(
        self, policy: Policy, env_factory: Callable[..., EnvFactory], seed: int | None = None
    ) -> None:
        self.policy = policy
        # Takes an environment, its arguments and its wrappers; for None, those of the training.
        self.env_factory = env_factory
        self._choose: Callable[[Arrays], Arrays] = partial(act, policy)
        self._rng = np.random.default_rng(seed)
        self._latest = policy.spec.actor_observations.blank()
        self._frames = FrameStack(self._latest, policy.spec.frame_stack)
        self.reset()

    @property
    def device(self) -> torch.device:
        return self.policy.device

    @property
    def observation_space(self) -> spaces.Space:
        """What the agent needs: the environment's space, less any critic-only keys."""
        return self.policy.spec.actor_space

    @property
    def action_space(self) -> spaces.Space:
        return self.policy.spec.actions.space

    def reset(self) -> None:
        """Forget the episode so far."""
        shape = self.policy.trunk.agent_state_shape
        self._memory = {STATE: np.zeros((1, *shape), np.float32)} if shape else {}
        self._is_first = True

    def act(
        self, obs: Any, info: Any = None, *, mask: Any = None, deterministic: bool = True
    ) -> Any:
        """Return the best legal action, or with `deterministic=False` one drawn from the policy.

        The mask is `mask`, or else the `action_mask` in `obs` or in `info`.
        """
        policy, codec = self.policy, self.policy.spec.actor_observations
        try:
            arrays = self._legal(obs, info, mask)
            codec.write(obs, self._latest, 0)
        except EnvError:
            _refuse_whole_results(obs, self.observation_space)
            raise
        if not codec.fits(self._latest):
            codec.check(self._latest, 0)
        self._frames.push(0, first=self._is_first)
        self._is_first = False
        arrays |= self._frames.arrays | self._memory
        if not deterministic:
            arrays |= policy.head.draw_noise(self._rng, 1)
        results = self._choose(arrays)
        self._memory = {name: results[name] for name in self._memory}
        return policy.spec.actions.decode(results, arrays.get(MASK))[0]

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of the weights and the normaliser's statistics, on the agent's device."""
        return {name: tensor.clone() for name, tensor in self.policy.state_dict().items()}

    def _legal(self, obs: Any, info: Any, mask: Any) -> dict[str, np.ndarray]:
        spec = self.policy.spec
        if info is not None and not isinstance(info, Mapping):
            raise EnvError("the second argument of act is the info dict. Pass a mask as mask=.")
        masks = [] if mask is None else [mask]
        if not masks and spec.use_masking and spec.actions.branches:
            masks = find_masks(obs, info)
        if not masks and spec.masked:
            raise EnvError(
                "this agent was trained with action masks, and finds none in obs or info. Pass "
                "info too, or the mask itself, as in act(obs, mask=env.action_masks())."
            )
        if not masks:
            return {}
        legal = combine_masks(masks, spec.actions)
        check_open(legal, spec.actions)
        return {MASK: legal[None].copy()}


class TeamAgent:
    """Plays every agent of a PettingZoo environment, each from its own observations alone."""

    def __init__(
        self, policy: TeamPolicy, env_factory: Callable[..., EnvFactory], seed: int | None = None
    ) -> None:
        self.policy, self.env_factory = policy, env_factory
        self._rng = np.random.default_rng(seed)
        self._members: dict[Any, Agent] = {}

    @property
    def device(self) -> torch.device:
        return self.policy.device

    def member(self, name: Any) -> Agent:
        """Return the agent that plays `name`, with a memory of its own."""
        if name not in self._members:
            policy = self.policy.members[self.policy.spec.member_for(name)]
            self._members[name] = Agent(policy, self.env_factory, int(self._rng.integers(2**63)))
        return self._members[name]

    def reset(self) -> None:
        """Forget the episode so far."""
        for member in self._members.values():
            member.reset()

    def act(
        self, obs: Any, info: Any = None, *, mask: Any = None, deterministic: bool = True
    ) -> dict[Any, Any]:
        """Take dicts by agent, and return an action for each agent in `obs`.

        An agent that is missing from `obs` has left, and starts afresh if it comes back.
        """
        if not isinstance(obs, Mapping):
            _refuse_whole_results(obs, None)
            raise EnvError(
                "a team takes a dict of observations by agent. For one agent, use member(name).act."
            )
        for name in self._members.keys() - obs.keys():
            self._members[name].reset()
        infos, masks = info or {}, mask or {}
        return {
            name: self.member(name).act(
                seen, infos.get(name), mask=masks.get(name), deterministic=deterministic
            )
            for name, seen in obs.items()
        }

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of every policy's weights and statistics, on the team's device."""
        return {name: tensor.clone() for name, tensor in self.policy.state_dict().items()}


def _refuse_whole_results(obs: Any, space: spaces.Space | None) -> None:
    """Explain an `obs` that is all that reset() or step() returned."""
    results = {2: "obs, info = env.reset()", 5: "obs, reward, terminated, truncated, info = ..."}
    ends_in_info = isinstance(obs, tuple) and len(obs) in results and isinstance(obs[-1], Mapping)
    if ends_in_info and not (
        isinstance(space, spaces.Tuple) and isinstance(space[-1], spaces.Dict)
    ):
        raise EnvError(
            "act was given all that reset() or step() returned, info included. Write "
            f"`{results[len(obs)]}`, and then act(obs, info)."
        ) from None


def agent_for(
    policy: AnyPolicy, env_factory: Callable[..., EnvFactory], seed: int | None = None
) -> Agent | TeamAgent:
    if isinstance(policy, TeamPolicy):
        return TeamAgent(policy, env_factory, seed)
    return Agent(policy, env_factory, seed)
