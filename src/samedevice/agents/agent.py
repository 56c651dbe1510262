"""A trained policy, ready to play and to be asked what it makes of an observation."""

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from samedevice.accelerate import ActorAccelerator, act
from samedevice.agents.inputs import (
    Histories,
    as_batch,
    legal_actions,
    legal_batch,
    refuse_whole_results,
)
from samedevice.envs.making.factory import EnvFactory
from samedevice.envs.spaces.masks import MASK
from samedevice.envs.spaces.nested import Arrays
from samedevice.envs.spaces.observations import ObservationCodec
from samedevice.errors import EnvError, MissingAttribute, SamedeviceError, warn
from samedevice.nn.estimates import Critic, Estimates
from samedevice.nn.export import port_name
from samedevice.nn.policy import AnyPolicy, Policy, TeamPolicy
from samedevice.placement import HOST, to_device

# Stable-Baselines3's last share of random actions.
EXPLORATION_RATE = 0.05


class Extras(Protocol):
    """What an agent has from its run, beside the policy."""

    @property
    def policy(self) -> AnyPolicy: ...

    def critic(self, group: int) -> Critic | None:
        """What answers for a policy group's values, if the policy does not. Raise if it is lost."""

    def reward_scales(self) -> list[float] | None: ...

    def save(self, path: str | os.PathLike[str]) -> Path: ...


class _Player:
    """What one agent and a team have in common."""

    policy: Any

    if not TYPE_CHECKING:
        predict = MissingAttribute("Write agent.act(obs), which returns the greedy action alone.")

    def __init__(
        self,
        policy: Any,
        env_factory: Callable[..., EnvFactory],
        seed: int | None = None,
        extras: Extras | None = None,
    ) -> None:
        self.policy, self._extras = policy, extras
        # Takes an environment, its arguments and its wrappers; for None, those of the training.
        self.env_factory = env_factory
        self.exploration_rate = EXPLORATION_RATE
        """For DQN, the share of random actions among those that are drawn."""
        self.fused = True
        """Whether `act` is captured on the CPU. It follows the run's option."""
        self._rng = np.random.default_rng(seed)
        self._begin()

    def _begin(self) -> None:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        """Where the policy is."""
        return self.policy.device

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of the weights and the normaliser's statistics, on the agent's device."""
        return {name: tensor.clone() for name, tensor in self.policy.state_dict().items()}

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one file, which `sd.load` and `init_from` open. A team is saved whole."""
        if self._extras is None:
            raise SamedeviceError("only an agent from a trainer or from sd.load can be saved.")
        return self._extras.save(path)

    def _sibling(self, policy: AnyPolicy, seed: int | None) -> Any:
        """An agent of the same run, with a memory of its own."""
        sibling = agent_for(policy, self.env_factory, seed, self._extras)
        sibling.exploration_rate, sibling.fused = self.exploration_rate, self.fused
        return sibling


class Agent(_Player):
    """Takes observations as the environment gives them, and returns actions that it accepts.

    The agent owns its normaliser, its memory and its stacked frames. Call `reset` before each
    episode. Only `act` and `act_batch` move the memory on, so ask about an observation before
    acting on it.
    """

    policy: Policy

    def _begin(self) -> None:
        self._acting = ActorAccelerator(self.policy)
        self._one = self._histories(self.policy.spec.actor_observations, 1)
        self._many: Histories | None = None

    def _histories(self, codec: ObservationCodec, rows: int) -> Histories:
        policy = self.policy
        return Histories(codec, rows, policy.spec, policy.trunk.agent_state_shape)

    @property
    def observation_space(self) -> spaces.Space:
        """What the agent needs: the environment's space, less any critic-only keys."""
        return self.policy.spec.actor_space

    @property
    def action_space(self) -> spaces.Space:
        """The space of the actions that it returns."""
        return self.policy.spec.actions.space

    def reset(self) -> None:
        """Forget the episode so far, and those of `act_batch`."""
        self._one.starts[:], self._many = True, None

    def act(
        self, obs: Any, info: Any = None, *, mask: Any = None, deterministic: bool = True
    ) -> Any:
        """Return the best legal action, or with `deterministic=False` one drawn from the policy.

        The mask is `mask`, or else the `action_mask` in `obs` or in `info`.
        """
        spec = self.policy.spec
        with self._acting.lock:
            arrays = self._inputs(self._one, spec.actor_observations, obs, info, mask)
            if self._one.has_grown:
                self._acting.forget()
                self._one.has_grown = False
            results = self._acting.act(
                arrays if deterministic else arrays | self._noise(1), self.fused
            )
            self._one.remember(results)
            return spec.actions.decode(results, arrays.get(MASK))[0]

    def act_batch(
        self,
        observations: Any,
        masks: Any = None,
        *,
        info: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
    ) -> Any:
        """Return actions for N observations, as a vector environment takes them.

        `observations` is a vector environment's batch, of arrays or of tensors, or a list. `masks`
        has a row for each, and is by default the `action_mask` in them or in `info`. Each row has
        its own memory and frames, which are cleared where `episode_start`, [N], is true.
        """
        spec, codec = self.policy.spec, self.policy.spec.actor_observations
        refuse_whole_results(observations, self.observation_space)
        if isinstance(masks, Mapping) and not isinstance(self.action_space, spaces.Dict):
            masks, info = None, masks  # in the place that it has in `act`
        observations, rows, device = as_batch(observations, codec)
        if device and device != HOST:
            observations, masks = to_device((observations, masks), HOST)
        legal = legal_batch(spec, observations, info, masks, rows)
        many = self._rows(rows)
        if episode_start is not None:
            starts = np.asarray(to_device(episode_start, HOST)).astype(bool)
            if starts.shape != (rows,):
                raise EnvError(f"episode_start has shape {starts.shape}, and not ({rows},).")
            many.starts |= starts
        arrays = many.advance(codec, observations, slice(None)) | legal
        results = act(self.policy, arrays if deterministic else arrays | self._noise(rows))
        many.remember(results)
        actions = spec.actions.decode_batch(results, legal.get(MASK))
        return to_device(actions, device) if device else actions

    def pack(self, obs: Any) -> dict[str, np.ndarray]:
        """Return each Sequence, Text and OneOf of `obs` as an exported model takes it, by name."""
        codec = self.policy.spec.actor_observations
        (history := self._histories(codec, 1)).advance(codec, obs, 0)
        return {
            port_name(f.path, "observation"): history.latest[f.array][0, f.columns].astype(
                f.space.dtype
            )
            for f in codec.fields
            if f.packer
        }

    def probabilities(self, obs: Any, info: Any = None, *, mask: Any = None) -> np.ndarray:
        """Return how likely each discrete choice is to be drawn. A masked one has 0.

        Several branches lie end to end, as in a mask, and each sums to 1.
        """
        return self._estimates(obs, info, mask).probabilities()

    def log_prob(self, obs: Any, action: Any, info: Any = None, *, mask: Any = None) -> float:
        """Return the log-probability of `action`: for a Box, a density before clipping."""
        return self._estimates(obs, info, mask).log_prob(action)

    def value(self, obs: Any, info: Any = None, *, mask: Any = None) -> float:
        """Return the expected discounted return, in the environment's units.

        Where the algorithm learns Q-values, it is that of the greedy action.
        """
        estimates = self._estimates(obs, info, mask, of_critic=True)
        return estimates.value(self._critic()) * self._reward_scale()

    def q_values(self, obs: Any, info: Any = None, *, mask: Any = None, action: Any = None) -> Any:
        """Return the Q-value of each discrete choice, in the environment's units. A masked one has
        minus infinity, and other branches are taken to choose greedily.

        With `action`, return that one's alone. A Box action is by default the greedy one.
        """
        estimates = self._estimates(obs, info, mask, of_critic=True)
        return estimates.q_values(action, self._critic()) * self._reward_scale()

    def _inputs(
        self, history: Histories, codec: ObservationCodec, obs: Any, info: Any, mask: Any
    ) -> Arrays:
        try:
            legal = legal_actions(self.policy.spec, obs, info, mask)
            return history.advance(codec, obs, 0) | legal
        except EnvError:
            refuse_whole_results(obs, self.observation_space)
            raise

    def _noise(self, rows: int) -> Arrays:
        return self.policy.head.draw_noise(self._rng, rows, epsilon=self.exploration_rate)

    def _rows(self, count: int) -> Histories:
        if self._many is None or len(self._many.starts) != count:
            if self._many and self._many.has_past:
                raise EnvError(
                    f"the agent remembers {len(self._many.starts)} episodes, and got {count} "
                    "observations. Call reset() to begin another batch."
                )
            self._many = self._histories(self.policy.spec.actor_observations, count)
        return self._many

    def _estimates(self, obs: Any, info: Any, mask: Any, *, of_critic: bool = False) -> Estimates:
        spec = self.policy.spec
        if of_critic and spec.is_asymmetric and self._one.has_past:
            raise SamedeviceError(
                "the critic would need the past of its critic_only keys, which an agent does not "
                "keep. So with memory or frame_stack, it gives no values."
            )
        codec = spec.observations if of_critic else spec.actor_observations
        needs_mask = (
            not of_critic or spec.own_values or spec.reads_mask or spec.head != "stochastic"
        )
        if spec.masked and mask is None and not needs_mask:
            mask = np.ones(spec.actions.mask_width, bool)
        inputs = self._inputs(copy.deepcopy(self._one), codec, obs, info, mask)
        return Estimates(self.policy, inputs, self.exploration_rate, actor_only=not of_critic)

    def _critic(self) -> Critic | None:
        extras = self._extras
        return extras.critic(extras.policy.members.index(self.policy)) if extras else None

    def _reward_scale(self) -> float:
        if self._extras and (scales := self._extras.reward_scales()):
            return scales[self._extras.policy.members.index(self.policy)]
        warn(
            "this agent was stored without the scale of its rewards, so its values are in the "
            "units of norm_reward. If its run can be resumed, sd.resume(run).agent has the scale."
        )
        return 1.0


class TeamAgent(_Player):
    """Plays every agent of a PettingZoo environment, each from its own observations alone."""

    policy: TeamPolicy

    def _begin(self) -> None:
        self._members: dict[Any, Agent] = {}

    def member(self, name: Any) -> Agent:
        """Return the agent that plays `name`, with a memory of its own."""
        if name not in self._members:
            policy = self.policy.members[self.policy.spec.member_for(name)]
            self._members[name] = self._sibling(policy, int(self._rng.integers(2**63)))
        return self._members[name]

    def reset(self) -> None:
        """Forget the episode so far."""
        for member in self._members.values():
            member.reset()

    def act(
        self, obs: Any, info: Any = None, *, mask: Any = None, deterministic: bool = True
    ) -> dict[Any, Any]:
        """Take dicts by agent, and return an action for each agent in `obs`.

        An agent that is missing from `obs` has left, and starts afresh if it comes back. In a
        turn-based game it is only waiting.
        """
        if not isinstance(obs, Mapping) or self._is_one_observation(obs):
            refuse_whole_results(obs, None)
            raise EnvError(
                "a team takes a dict of observations by agent. For one agent, use member(name).act."
            )
        takes_turns = self.policy.spec.takes_turns
        for name in () if takes_turns else self._members.keys() - obs.keys():
            self._members[name].reset()
        infos, masks = info or {}, mask or {}
        return {
            name: self.member(name).act(
                seen, infos.get(name), mask=masks.get(name), deterministic=deterministic
            )
            for name, seen in obs.items()
        }

    def _is_one_observation(self, obs: Mapping[Any, Any]) -> bool:
        """Whether its keys are those of a member's Dict space, and no agent's name."""
        spec = self.policy.spec
        seen = (member.observations.space for member in spec.members)
        keys = {key for space in seen if isinstance(space, spaces.Dict) for key in space.spaces}
        return not keys.isdisjoint(obs) and spec.agents.keys().isdisjoint(map(str, obs))


def agent_for(
    policy: AnyPolicy,
    env_factory: Callable[..., EnvFactory],
    seed: int | None = None,
    extras: Extras | None = None,
) -> Agent | TeamAgent:
    return (TeamAgent if isinstance(policy, TeamPolicy) else Agent)(
        policy, env_factory, seed, extras
    )
