"""Playing whole episodes with an agent, in an environment of its own."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from samedevice.envs.checked import AgentSlot, CheckedEnv
from samedevice.envs.episodes import Episode
from samedevice.envs.factory import EnvFactory
from samedevice.envs.interfaces import is_team
from samedevice.envs.team import CheckedTeam
from samedevice.errors import EnvError
from samedevice.nn.agent import Agent, TeamAgent
from samedevice.nn.network import AnyPolicy, Policy, TeamPolicy
from samedevice.runs.demonstrations import Demonstration

Choose = Callable[[Any, AgentSlot], Any]
"""Takes an agent's name, or None where there is only one, and its seat. Returns its action."""


class EvalEnv:
    """An environment, for one agent or a team."""

    def __init__(self, factory: EnvFactory, role: str, *, use_masking: bool) -> None:
        self._factory, self.env = factory, factory.make()
        self.name = factory.name_for(self.env)
        if isinstance(self.env, gym.vector.VectorEnv):
            factory.close(self.env)
            raise EnvError(
                f"{self.name} is a vector environment, whose copies cannot be given an episode "
                "each. Name one copy, as in evaluate(agent, 'CartPole-v1')."
            )
        checked = CheckedTeam if is_team(self.env) else CheckedEnv
        self.checked: Any = checked(self.env, f"{self.name} ({role})", use_masking=use_masking)

    @classmethod
    def for_policy(cls, policy: AnyPolicy, factory: EnvFactory, role: str) -> "EvalEnv":
        stage = cls(factory, role, use_masking=policy.spec.members[0].use_masking)
        env = stage.env
        if is_team(env) != isinstance(policy, TeamPolicy):
            trained = "alone" if is_team(env) else "as a team, in a PettingZoo environment"
            raise EnvError(f"{stage.name} does not suit this agent, which was trained {trained}.")
        if isinstance(policy, Policy):
            policy.spec.check_spaces(stage.name, env.observation_space, env.action_space)
            return stage
        for name in env.possible_agents:
            member = policy.spec.members[policy.spec.member_for(name)]
            spaces = env.observation_space(name), env.action_space(name)
            member.check_spaces(f"{name} in {stage.name}", *spaces)
        return stage

    def play(
        self, choose: Choose, seed: int, max_steps: int, watch: Callable[[], object] | None = None
    ) -> Episode:
        """`watch` is called after the reset and after each step."""
        env, goes_on, watch = self.checked, True, watch or (lambda: None)
        env.reset(seed)
        watch()
        while goes_on and env.tally.length < max_steps:
            if isinstance(env, CheckedTeam):
                env.step({name: choose(name, env.slots[name]) for name in env.present})
                goes_on = bool(env.present)
            else:
                goes_on = not any(env.step(choose(None, env))[1:])
            watch()
        return env.tally.episode()

    def demonstrate(self, choose: Choose, seed: int, max_steps: int) -> Demonstration:
        env, shown, ended = self.checked, Demonstration(seed), False
        env.reset(seed)
        while True:
            shown.observations.append(copy.deepcopy(env.observation))
            if (mask := env.mask(last=ended)) is not None or shown.masks:
                shown.masks.append(np.ones_like(shown.masks[0]) if mask is None else mask.copy())
            if ended or env.tally.length >= max_steps:
                return shown
            shown.actions.append(copy.deepcopy(choose(None, env)))
            reward, shown.terminated, truncated = env.step(copy.deepcopy(shown.actions[-1]))
            shown.rewards.append(reward)
            ended = shown.terminated or truncated

    def close(self) -> None:
        self._factory.close(self.env)


def choosing_with(agent: Agent | TeamAgent, *, deterministic: bool) -> Choose:
    """Each agent's memory is cleared when its episode begins, or when it comes back to a team."""
    last_acted: dict[Any, tuple[int, int]] = {}

    def choose(name: Any, seat: AgentSlot) -> Any:
        own = agent.member(name) if isinstance(agent, TeamAgent) else agent
        if last_acted.get(name) != (seat.episodes, seat.tally.length - 1):
            own.reset()
        last_acted[name] = seat.episodes, seat.tally.length
        mask = seat.mask()
        try:
            return own.act(seat.observation, mask=mask, deterministic=deterministic)
        except EnvError as error:
            raise seat.fault(error) from None

    return choose


def choosing_at_random(seed: int) -> Choose:
    """Uniformly among the legal actions."""
    rng = np.random.default_rng(seed)

    def choose(name: Any, seat: AgentSlot) -> Any:
        mask = seat.mask()
        return seat.actions.decode(
            seat.actions.sample(1, None if mask is None else mask[None], rng)
        )[0]

    return choose
