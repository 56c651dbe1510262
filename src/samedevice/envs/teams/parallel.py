"""PettingZoo's parallel environments, with an agent slot for each of `possible_agents`."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from samedevice.envs.base import EnvSpec, EpisodeEnd, PolicyGroup, info_numbers, mean_info
from samedevice.envs.spaces.actions import ActionCodec
from samedevice.envs.spaces.guards import TeamMaskGuard
from samedevice.envs.spaces.masks import declares_mask
from samedevice.envs.spaces.nested import Arrays
from samedevice.envs.stepping.buffer import ObservationBuffer
from samedevice.envs.stepping.generators import EpisodeGenerators
from samedevice.envs.stepping.outcomes import outcome_text
from samedevice.envs.stepping.parameters import Values, reset_with
from samedevice.envs.stepping.replay import EpisodeLog, ReplayableVecEnv
from samedevice.envs.stepping.slots import AgentSlot, EpisodeStats
from samedevice.errors import EnvError, OptionError


class AgentStep(NamedTuple):
    reward: float
    terminated: bool
    truncated: bool


def teams_of(agents: Sequence[str], given: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Return each agent's team. Names such as red_0, red_1 and blue_0 tell teams apart.

    Where all have one prefix, as player_0 and player_1 do, each agent is a team.
    """
    if given:
        if sorted(agent for own in given.values() for agent in own) != sorted(agents):
            raise OptionError(f"teams has to list each agent once: {', '.join(agents)}.", "teams")
        return {agent: team for team, own in given.items() for agent in own}
    prefixes = {agent: re.sub(r"[\W_]*\d+$", "", agent) or agent for agent in agents}
    return prefixes if len(set(prefixes.values())) > 1 else {agent: agent for agent in agents}


class CheckedTeam:
    """Holds an environment to PettingZoo's contract. A step's reward is the mean over agents."""

    takes_turns = False

    def __init__(
        self, env: Any, name: str, teams: Mapping[str, Sequence[str]], *, use_masking: bool
    ) -> None:
        self.env, self.name = env, name
        self.teams = teams_of([*map(str, env.possible_agents)], teams)
        self._sizes = Counter(self.teams.values())
        self.generators: EpisodeGenerators | None = None
        self.slots: dict[Any, AgentSlot] = {}
        for agent in env.possible_agents:
            actions = ActionCodec(env.action_space(agent))
            self.slots[agent] = AgentSlot(actions, f"{agent} in {name}", use_masking=use_masking)
        is_discrete = any(slot.use_masking for slot in self.slots.values())
        self._guard = TeamMaskGuard.of(env) if is_discrete else None
        self.present: list[Any] = []
        self.stats, self.episodes = EpisodeStats(), 0
        self._observations: Any = {}
        self._infos: Any = {}

    def reset(self, seed: int, parameters: Values | None = None) -> None:
        self.stats, self.episodes = EpisodeStats(), self.episodes + 1
        self.stats.returns = dict.fromkeys(self._sizes, 0.0)
        for slot in self.slots.values():
            slot.stats, slot.episodes = self.stats, self.episodes
        own, given = self.generators, (parameters or {}, self.env, seed)
        self._begin(own.reset(self.episodes, reset_with, *given) if own else reset_with(*given))
        if not self.present:
            raise EnvError(f"{self.name} has no agents after reset(). Fill `agents` there.")

    def _begin(self, result: Any) -> None:
        self._observations, self._infos = self._dicts(result, "reset()", "observations, infos")
        self.present = list(self.env.agents)
        self._fill_slots(self.present)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        own = self.generators
        return own.call(function, *arguments) if own and own.swapped else function(*arguments)

    def _act(self, actions: Any) -> Any:
        if self._guard:
            self._guard.arm(self.present)
        return self._call(self.env.step, actions)

    def step(self, actions: Mapping[Any, Any]) -> dict[Any, AgentStep]:
        """Take an action for each agent in `present`, which is empty once the episode is over."""
        acted, expected = self.present, "observations, rewards, terminations, truncations, infos"
        parts = self._dicts(self._act(actions), "step()", expected)
        self._observations, rewards, terminations, truncations, self._infos = parts
        terminations, truncations = (self._by_agent(flags) for flags in (terminations, truncations))

        def is_done(agent: Any) -> bool:
            return bool(terminations.get(agent) or truncations.get(agent))

        is_over = all(map(is_done, self.env.agents))
        self.present = [] if is_over else list(self.env.agents)
        staying, steps = set(self.present), {}
        self.stats.length += 1
        if rewards and not any(agent in rewards for agent in self.slots):
            raise EnvError(
                f"the rewards of {self.name} have the keys {[*rewards]!r:.80}, and none is an "
                f"agent's name, such as {acted[0]!r}."
            )
        for agent in acted:
            reward = self.slots[agent].checked_reward(rewards.get(agent, 0.0))
            truncated = bool(truncations.get(agent)) and not terminations.get(agent)
            has_left = is_done(agent) or agent not in staying
            steps[agent] = AgentStep(reward, has_left and not truncated, truncated)
            self._add_return(agent, reward)
        self._fill_slots([*self.present, *(agent for agent in acted if steps[agent].truncated)])
        self.stats.total_reward += fmean(step.reward for step in steps.values())
        self._add_infos(acted)
        return steps

    def outcome(self, agent: Any, *, terminated: bool) -> str:
        return outcome_text(self._infos.get(agent), terminated and self._observations.get(agent))

    def _add_return(self, agent: Any, reward: float) -> None:
        team = self.teams[str(agent)]
        self.stats.returns[team] += reward / self._sizes[team]

    def _add_infos(self, agents: Iterable[Any]) -> None:
        infos = [info for info in map(self._infos.get, agents) if isinstance(info, Mapping)]
        if any(infos):
            self.stats.add_info(mean_info([dict(info_numbers(info)) for info in infos]))

    def _by_agent(self, flags: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """RLlib's "__all__" ends the episode of every agent."""
        return dict.fromkeys(self.slots, True) if flags.get("__all__") else flags

    def _fill_slots(self, agents: Sequence[Any]) -> None:
        for agent in agents:
            if agent not in self.slots:
                raise EnvError(f"{self.name} has the agent {agent!r}, but not in possible_agents.")
            slot = self.slots[agent]
            if agent not in self._observations:
                raise slot.error("the agent is present, but was given no observation.")
            slot.observation, slot.info = self._observations[agent], self._infos.get(agent)

    def _dicts(self, result: Any, call: str, expected: str) -> tuple[Mapping[Any, Any], ...]:
        fits = isinstance(result, tuple) and len(result) == len(expected.split())
        if not fits or not all(isinstance(part, Mapping) for part in result):
            raise EnvError(
                f"the {call} of {self.name} must return ({expected}), each a dict by agent, but "
                f"returned {result!r:.200}."
            )
        return result


class TeamVecEnv(ReplayableVecEnv):
    """Every reset gets a seed, because PettingZoo has no generator in a standard place."""

    checked_type = CheckedTeam

    def _checked(self, env: Any, name: str) -> CheckedTeam:
        options = self._options
        return self.checked_type(env, name, options.teams, use_masking=options.use_masking)

    def _inspect(self) -> tuple[EnvSpec, list[ObservationBuffer]]:
        env = self._envs[0].env
        spaces = {a: (env.observation_space(a), env.action_space(a)) for a in env.possible_agents}
        # Agents with equal spaces form a policy group. Spaces cannot be hashed.
        by_first: dict[int, list[Any]] = {}
        for agent, own in spaces.items():
            by_first.setdefault([*spaces.values()].index(own), []).append(agent)
        self._positions: dict[Any, tuple[int, int]] = {}  # each agent's policy group and slot
        groups, buffers = [], []
        for number, agents in enumerate(by_first.values()):
            self._positions |= {agent: (number, slot) for slot, agent in enumerate(agents)}
            group = PolicyGroup(*spaces[agents[0]], self._is_masked(agents), (*map(str, agents),))
            slots = [team.slots[agent] for team in self._envs for agent in agents]
            groups.append(group)
            buffers.append(
                ObservationBuffer(group, len(slots), slots.__getitem__, self._options, padded=True)
            )
        return EnvSpec(self._name, len(self._envs), (*groups,), teams=self._envs[0].teams), buffers

    def _is_masked(self, agents: list[Any]) -> bool:
        team = self._envs[0]
        # A policy group that joins later is taken to be masked if the others are.
        present = [agent for agent in agents if agent in team.present] or team.present
        declared = declares_mask(team.env.observation_space(agents[0]))
        is_masked = declared or any(team.slots[agent].mask() is not None for agent in present)
        return team.slots[agents[0]].use_masking and is_masked

    def _locate(self, index: int, agent: Any) -> tuple[int, int]:
        """Return the policy group and row of an agent of sub-environment `index`."""
        group, slot = self._positions[agent]
        return group, index * self.spec.groups[group].slots + slot

    def step(self, actions: Sequence[Arrays], rewards: Sequence[np.ndarray]) -> list[EpisodeEnd]:
        decoded = [buffer.decode(own) for buffer, own in zip(self._buffers, actions, strict=True)]
        logged = {  # [sub-environments, slots, width]
            f"{group}/{name}": array.reshape(len(self._envs), -1, array.shape[1])
            for group, arrays in enumerate(actions)
            for name, array in arrays.items()
        }
        for array in rewards:
            array[:] = 0
        ends = []
        for index, team in enumerate(self._envs):
            rows = {agent: self._locate(index, agent) for agent in team.present}
            steps = team.step({agent: decoded[group][row] for agent, (group, row) in rows.items()})
            for agent, step in steps.items():
                group, row = self._locate(index, agent)
                rewards[group][row] = step.reward
                if self.outcomes:
                    self.outcomes[group][row] = team.outcome(agent, terminated=step.terminated)
            ends += self._observe(index, steps)
            self._logs[index].record(logged, index, self._options.env_replay_limit)
            if not team.present:
                ends[-1] = ends[-1]._replace(episode=team.stats.episode())
                self._restart(index)
        self._check()
        return ends

    def _observe(self, index: int, steps: Mapping[Any, AgentStep]) -> list[EpisodeEnd]:
        """Write a step's observations into the buffers, and return the agents that have left."""
        team, ends, stayed = self._envs[index], [], set()
        # In the order of the rows, which is how a rollout lists its final observations.
        for agent in sorted(steps, key=self._positions.__getitem__):
            step, (group, row) = steps[agent], self._locate(index, agent)
            if step.terminated or step.truncated:
                buffer, slot = self._buffers[group], team.slots[agent]
                final = (
                    buffer.observe_final(row, slot, terminated=False) if step.truncated else None
                )
                ends.append(EpisodeEnd(group, row, final, None))
                buffer.pad(row)
            else:
                stayed.add(agent)
        self._observe_present(index, stayed)
        return ends

    def _observe_present(self, index: int, stayed: set[Any]) -> None:
        team = self._envs[index]
        for agent in team.present:
            group, row = self._locate(index, agent)
            self._buffers[group].observe(row, team.slots[agent], first=agent not in stayed)

    def _reset(self, index: int) -> EpisodeLog:
        log = self._new_log(index, reseed=True)
        self._envs[index].reset(log.seed, log.parameters)
        return log

    def _observe_reset(self, index: int) -> None:
        for group, buffer in enumerate(self._buffers):
            buffer.pad(self._rows(group, index))
        self._observe(index, {})

    def _reset_as(self, index: int, log: EpisodeLog) -> None:
        self._envs[index].reset(log.seed or 0, log.parameters)

    def _play(self, index: int, log: EpisodeLog) -> bool:
        team = self._envs[index]
        for logged in log.actions():
            decoded = []
            for group, buffer in enumerate(self._buffers):
                key = f"{group}/"
                own = {k.removeprefix(key): a[0] for k, a in logged.items() if k.startswith(key)}
                if (legal := buffer.decode_if_legal(own, self._rows(group, index))) is None:
                    return False
                decoded.append(legal)
            slots = {agent: self._positions[agent] for agent in team.present}
            steps = team.step({a: decoded[group][slot] for a, (group, slot) in slots.items()})
            if not team.present:
                return False
            self._observe(index, steps)
        return True
