"""PettingZoo's parallel environments, with a row for each agent that can ever be present."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from samedevice.config import Options
from samedevice.envs.base import EnvSpec, EpisodeEnd, PolicyGroup, SubEnv
from samedevice.envs.checked import AgentSlot
from samedevice.envs.episodes import Tally, team_info
from samedevice.envs.factory import EnvFactory
from samedevice.envs.masks import declares_mask
from samedevice.envs.spaces import Arrays
from samedevice.envs.table import ObservationBuffer
from samedevice.envs.tape import EpisodeLog, TapedGroup
from samedevice.errors import EnvError


class Turn(NamedTuple):
    """What became of an agent that acted."""

    reward: float
    terminated: bool
    truncated: bool


class CheckedTeam:
    """Steps one environment. The tally is the team's: each step's mean reward of those present."""

    def __init__(self, env: Any, name: str, *, use_masking: bool) -> None:
        self.env, self.name = env, name
        self.slots = {
            agent: AgentSlot(env.action_space(agent), f"{agent} in {name}", use_masking=use_masking)
            for agent in env.possible_agents
        }
        self.present: list[Any] = []
        self.tally, self.episodes = Tally(), 0
        self._observations: Mapping[Any, Any] = {}
        self._infos: Mapping[Any, Any] = {}

    def reset(self, seed: int) -> None:
        self.tally, self.episodes = Tally(), self.episodes + 1
        for seat in self.slots.values():
            seat.tally, seat.episodes = self.tally, self.episodes
        result = self.env.reset(seed=seed)
        self._observations, self._infos = self._dicts(result, "reset()", "observations, infos")
        self.present = list(self.env.agents)
        if not self.present:
            raise EnvError(f"{self.name} has no agents after reset(). Fill `agents` there.")
        self._show(self.present)

    def step(self, actions: Mapping[Any, Any]) -> dict[Any, Turn]:
        """Take an action for each agent in `present`, which is empty once the episode is over."""
        acted, expected = self.present, "observations, rewards, terminations, truncations, infos"
        result = self._dicts(self.env.step(actions), "step()", expected)
        self._observations, rewards, terminations, truncations, self._infos = result

        def is_done(agent: Any) -> bool:
            return bool(terminations.get(agent) or truncations.get(agent))

        is_over = all(map(is_done, self.env.agents))
        self.present = [] if is_over else list(self.env.agents)
        staying, turns = set(self.present), {}
        self.tally.length += 1  # so that a fault names this step
        for agent in acted:
            reward = self.slots[agent].checked_reward(rewards.get(agent, 0.0))
            is_cut = bool(truncations.get(agent)) and not terminations.get(agent)
            has_left = is_done(agent) or agent not in staying
            turns[agent] = Turn(reward, has_left and not is_cut, is_cut)
        self._show([*self.present, *(agent for agent, turn in turns.items() if turn.truncated)])
        self.tally.length -= 1
        info = team_info([self._infos.get(agent) for agent in acted])
        self.tally.add(fmean(turn.reward for turn in turns.values()), info)
        return turns

    def _show(self, agents: Sequence[Any]) -> None:
        for agent in agents:
            if agent not in self.slots:
                raise EnvError(f"{self.name} has the agent {agent!r}, but not in possible_agents.")
            seat = self.slots[agent]
            if agent not in self._observations:
                raise seat.fault("the agent is present, but was given no observation.")
            seat.observation, seat.info = self._observations[agent], self._infos.get(agent)

    def _dicts(self, result: Any, call: str, expected: str) -> tuple[Mapping[Any, Any], ...]:
        fits = isinstance(result, tuple) and len(result) == len(expected.split())
        if not fits or not all(isinstance(part, Mapping) for part in result):
            raise EnvError(
                f"the {call} of {self.name} must return ({expected}), each a dict by agent, but "
                f"returned {result!r:.200}."
            )
        return result


def kinds_of_agents(env: Any) -> list[list[Any]]:
    """Sort the possible agents into those with equal spaces."""
    groups: list[tuple[tuple[Any, Any], list[Any]]] = []
    for agent in env.possible_agents:
        own = env.observation_space(agent), env.action_space(agent)
        if not any(own == spaces for spaces, _ in groups):
            groups.append((own, []))
        next(agents for spaces, agents in groups if spaces == own).append(agent)
    return [agents for _, agents in groups]


class TeamGroup(TapedGroup):
    """Every reset gets a seed, because PettingZoo has no generator in a standard place."""

    def __init__(
        self, factory: EnvFactory, envs: Sequence[Any], copies: Sequence[SubEnv], options: Options
    ) -> None:
        name = factory.name_for(envs[0])
        self._players = self._teams = [
            CheckedTeam(env, copy.name(name), use_masking=options.use_masking)
            for env, copy in zip(envs, copies, strict=True)
        ]
        super().__init__(factory, copies, options)
        for team, copy in zip(self._teams, copies, strict=True):
            team.reset(copy.first_seed)
        self._tapes = [EpisodeLog(copy.first_seed, None) for copy in copies]

        by_kind = kinds_of_agents(envs[0])
        self.spec = EnvSpec(name, len(envs), tuple(map(self._describe, by_kind)))
        self._places = {
            agent: (kind, seat, len(agents))
            for kind, agents in enumerate(by_kind)
            for seat, agent in enumerate(agents)
        }
        self._tables = [
            ObservationBuffer(
                kind,
                [team.slots[agent] for team in self._teams for agent in agents],
                options.frame_stack,
                has_gaps=True,
            )
            for kind, agents in zip(self.spec.groups, by_kind, strict=True)
        ]
        self.views = [table.view for table in self._tables]
        for number in range(len(envs)):
            self._seat_afresh(number)
        self._check()

    def _describe(self, agents: list[Any]) -> PolicyGroup:
        team = self._teams[0]
        space, seat = team.env.observation_space(agents[0]), team.slots[agents[0]]
        # A kind that joins later is taken to be masked as the others are.
        judged = [agent for agent in agents if agent in team.present] or team.present
        is_masked = declares_mask(space) or any(team.slots[a].mask() is not None for a in judged)
        names = tuple(map(str, agents))
        return PolicyGroup(space, seat.actions.space, seat.use_masking and is_masked, names)

    def _place(self, copy: int, agent: Any) -> tuple[int, int]:
        kind, seat, slots = self._places[agent]
        return kind, copy * slots + seat

    def step(self, actions: Sequence[Arrays], rewards: Sequence[np.ndarray]) -> list[EpisodeEnd]:
        decoded = [table.decode(each) for table, each in zip(self._tables, actions, strict=True)]
        by_copy = {
            f"{kind}/{name}": array.reshape(len(self._teams), -1, array.shape[1])
            for kind, arrays in enumerate(actions)
            for name, array in arrays.items()
        }
        for array in rewards:
            array[:] = 0
        endings = []
        for copy, team in enumerate(self._teams):
            places = {agent: self._place(copy, agent) for agent in team.present}
            turns = team.step({agent: decoded[kind][row] for agent, (kind, row) in places.items()})
            for agent, (kind, row) in places.items():
                rewards[kind][row] = turns[agent].reward
            endings += self._follow(copy, turns)
            if team.present:
                self._tapes[copy].record(by_copy, copy, self._options.env_replay_limit)
            else:
                endings[-1] = endings[-1]._replace(episode=team.tally.episode())
                self._restart(copy)
        self._check()
        return endings

    def _follow(self, copy: int, turns: Mapping[Any, Turn]) -> list[EpisodeEnd]:
        """Bring the tables up to date with a step, and return who has left."""
        endings, stayed = [], set()
        # In the order of the rows, which is how a batch lists its last observations.
        for agent in sorted(turns, key=self._places.__getitem__):
            turn, (kind, row) = turns[agent], self._place(copy, agent)
            table = self._tables[kind]
            if turn.terminated or turn.truncated:
                last = table.observe_last(row, terminated=False) if turn.truncated else None
                endings.append(EpisodeEnd(kind, row, last, None))
                table.vacate(row)
            else:
                stayed.add(agent)
        for agent in self._teams[copy].present:
            kind, row = self._place(copy, agent)
            self._tables[kind].observe(row, first=agent not in stayed)
        return endings

    def _seat_afresh(self, copy: int) -> None:
        for agent in self._places:
            kind, row = self._place(copy, agent)
            self._tables[kind].vacate(row)
        self._follow(copy, {})

    def _restart(self, copy: int) -> None:
        team = self._teams[copy]
        seed = self._copies[copy].seed(team.episodes)
        self._tapes[copy] = EpisodeLog(seed, None)
        team.reset(seed)
        self._seat_afresh(copy)

    def _replay(self, copy: int, tape: EpisodeLog) -> bool:
        team = self._teams[copy]
        team.reset(tape.seed or 0)
        self._seat_afresh(copy)
        for recorded in tape.actions():
            decoded = []
            for kind, table in enumerate(self._tables):
                prefix = f"{kind}/"
                own = {
                    k.removeprefix(prefix): a[0]
                    for k, a in recorded.items()
                    if k.startswith(prefix)
                }
                if (legal := table.decode_if_legal(own, self._rows(kind, copy))) is None:
                    return False
                decoded.append(legal)
            places = {agent: self._places[agent] for agent in team.present}
            turns = team.step({a: decoded[kind][seat] for a, (kind, seat, _) in places.items()})
            if not team.present:
                return False
            self._follow(copy, turns)
        return True
