"""The collector for agents that wait while others decide. A step is one decision that learns."""

import math
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from samedevice.collect.base import LocalCollector, Summary
from samedevice.collect.decisions.acting import AgentState, DecisionActor
from samedevice.collect.decisions.self_play import Pairing, SelfPlay
from samedevice.collect.decisions.trajectories import Decision, Trajectories
from samedevice.collect.estimates import (
    VALUED_AT_ONCE,
    bootstrapped,
    critic_inputs,
    has_values,
    log_probs_of,
    values_of,
)
from samedevice.config import OffPolicyOptions, Options
from samedevice.data.history import escaped
from samedevice.data.ring import rollout_steps
from samedevice.data.rollout import Batch, Rollout, Sampling
from samedevice.envs.base import Episode, WorkerReplaced
from samedevice.envs.reports import Exchange, Report, ReportingEnv, Result, Role
from samedevice.envs.spaces.masks import MASK
from samedevice.envs.spaces.nested import Arrays
from samedevice.errors import OptionError
from samedevice.nn.memory import STATE
from samedevice.nn.policy import OUTPUTS, AnyPolicy, Policy
from samedevice.placement import download, upload

# For replay, a trajectory is cut after this many steps, if its episode has not ended before.
REPLAY_HORIZON = 64


def require_suited_to_decisions(options: Options) -> None:
    reasons = {
        "runners": "Use workers",
        "her": "It relabels the episodes of one agent",
        "use_sde": "Its noise is kept for each environment, and not for each agent",
    }
    for option in (option for option in reasons if getattr(options, option, None)):
        raise OptionError(
            f"{option} is not for Unity, turns or self-play. {reasons[option]}.", option
        )


class DecisionCollector(LocalCollector[ReportingEnv]):
    """A rollout ends once a policy group has enough decisions. The others' batches are empty."""

    is_packed = True

    def __init__(self, envs: ReportingEnv, rng: np.random.Generator, *, in_teams: bool) -> None:
        """`in_teams` is for a central critic, which needs teammates' decisions side by side."""
        super().__init__(envs, rng)
        self._in_teams = in_teams
        self._self_play: SelfPlay | None = None
        self._episodes: list[Episode] = []
        self._owed = [0.0] * len(self.spec.groups)
        """For replay: the updates that each policy group's decisions have earned and not had."""

    def attach(self, policy: AnyPolicy, options: Options) -> None:
        self._follow(policy, options)
        self.set_options(options)
        sides = [(self.policy, self.rng)]
        if options.self_play:
            self._self_play = SelfPlay(self.policy, self.spec, options, self.rng)
            sides.append((self._self_play.opponent, self.rng))
        rows = self.envs.most_deciding
        pairings = self._self_play.pairings if self._self_play else [None] * self.spec.num_envs
        self._actor = DecisionActor(sides, rows, pairings)
        # A replay buffer rebuilds stacked frames from whole episodes.
        is_cut = isinstance(options, OffPolicyOptions) and options.frame_stack == 1
        horizon = REPLAY_HORIZON if is_cut else math.inf
        self._groups = [Trajectories(in_teams=self._in_teams, horizon=horizon) for _ in rows]
        self._unscored: list[list[Decision]] = [[] for _ in rows]
        self._begin_episodes()
        self.begin_iteration()

    def set_options(self, options: Options) -> None:
        super().set_options(options)
        self._own_options = [options.for_behavior(group.behavior) for group in self.spec.groups]
        if self._self_play:
            self._self_play.options = options

    def begin_iteration(self) -> None:
        self._actor.refresh(self._options)

    def prepare(self, sampling: Sampling) -> None:
        self._take_weights()
        if self._self_play:
            self._self_play.save_if_due()
        for actor in self._actor.actors:  # now, since a capture would disturb the learner
            actor.actor(sampling)

    def collect(self, sampling: Sampling) -> Rollout:
        steps: Any = attrgetter("n_steps") if sampling.estimates else rollout_steps
        groups = self._groups
        sizes = [
            self.spec.num_envs * (sampling.steps if own is self._options else steps(own))
            for own in self._own_options
        ]

        def is_due(index: int) -> bool:
            group = groups[index]
            return (group.complete if sampling.estimates else group.closed) >= sizes[index]

        with self._stepping():
            while not any(map(is_due, range(len(groups)))):
                try:
                    self._receive(self._step(self._act(sampling)))
                except WorkerReplaced:
                    self.restart()
        self._score()
        batches = [
            self._batch(index, sampling, size) if is_due(index) else Batch.empty()
            for index, size in enumerate(sizes)
        ]
        episodes, self._episodes = self._episodes, []
        return Rollout(batches, np.zeros((0, 1), bool), episodes, is_packed=True)

    def _act(self, sampling: Sampling) -> list[Arrays]:
        actions, asking = self._actor.act(sampling, sampling), self._actor.asking
        ours = [[decision for agent, decision in each if agent.is_ours] for each in asking]
        if sampling.estimates:
            for unscored, decisions in zip(self._unscored, ours, strict=True):
                unscored += decisions
        if self._self_play:
            steps = sum(map(len, ours))
            self._self_play.count(steps, sum(map(len, asking)) - steps)
        return actions

    def _receive(self, exchange: Exchange) -> None:
        for result in exchange.results:
            self._conclude(result)
        ended: list[list[Any]] = [[] for _ in self._groups]
        for report in exchange.ended:
            if (agent := self._actor.agents.pop(report.agent, None)) and agent.is_ours:
                final = report.observation and self._actor.decision(agent, report.observation)
                ended[report.role.group].append((report, final))
        self._actor.ask(exchange.deciding)
        for group, own, asking in zip(self._groups, ended, self._actor.asking, strict=True):
            group.end(own)
            group.decide([(agent.report, decision) for agent, decision in asking if agent.is_ours])

    def _conclude(self, result: Result) -> None:
        """In self-play, an episode's return is that of the paired team."""
        episode, self_play = result.episode, self._self_play
        if self_play is None:
            self._episodes.append(episode)
            return
        agent = self._actor.agents.get(result.agent)
        pairing = (agent and agent.pairing) or self_play.pairings[result.copy]
        for name, total in episode.returns.items():
            if (name if self.spec.has_named_agents else self.spec.teams[name]) == pairing.team:
                self._episodes.append(replace(episode, total_reward=total))
        self_play.rate(pairing, result.outcomes)
        self_play.pair_anew(result.copy)

    def _score(self) -> None:
        """Log-probabilities are taken before the policy changes, also where a reward is to come."""
        for policy, unscored in zip(self.policy.members, self._unscored, strict=True):
            if unscored:
                _set_log_probs(policy, unscored)
                unscored.clear()

    def _batch(self, index: int, sampling: Sampling, size: int) -> Batch:
        policy, group = self.policy.members[index], self._groups[index]
        if sampling.estimates:
            group.cut()
        batch, log_probs = group.take()
        if not sampling.estimates:
            updates, self._owed[index] = divmod(self._owed[index] + batch.steps / size, 1)
            batch.updates = int(updates)
        elif not has_values(policy):
            batch.estimates = {"log_probs": log_probs}
        else:
            batch.estimates = {"log_probs": log_probs} | _values_of(policy, batch)
        return batch

    def end_iteration(self) -> Summary:
        logged = {f"stats/{escaped(k)}": v for k, v in self.envs.take_statistics().items()}
        return Summary([], 0, logged | {"elo": self._self_play.elo} if self._self_play else logged)

    def restart(self) -> None:
        self.envs.restart()
        self._begin_episodes()

    def _begin_episodes(self) -> None:
        self._actor.agents.clear()
        for group in self._groups:
            group.abandon()
        self._receive(Exchange(deciding=self.envs.current()))

    def state(self) -> dict[str, Any]:
        state = {
            "rng": self.rng.bit_generator.state,
            "copies": [{"env": env} for env in self.envs.state()],
            "self_play": self._self_play and self._self_play.state(),
            "owed": self._owed,
        }
        if not self.spec.can_replay:  # so its trajectories in progress could not go on
            return state
        seats = [
            {"agent": s.report.agent, "role": s.report.role, "pairing": s.pairing}
            | {STATE: s.memory, "noise": s.noise}
            for s in self._actor.agents.values()
        ]
        places = {agent: place for place, agent in enumerate(self._actor.agents)}
        return state | {"seats": seats, "groups": [group.state(places) for group in self._groups]}

    def restore(self, state: dict[str, Any]) -> int:
        self.rng.bit_generator.state, self._owed = state["rng"], [*map(float, state["owed"])]
        if self._self_play:
            self._self_play.restore(state["self_play"])
        rebuilt = self.envs.restore([entry["env"] for entry in state["copies"]])
        if self.spec.can_replay:
            self._restore_agents(state)
        if all(rebuilt):
            return 0
        self.restart()
        return len(rebuilt)

    def _restore_agents(self, state: dict[str, Any]) -> None:
        agents = self._actor.agents
        agents.clear()
        for saved in state["seats"]:
            report = Report((*saved["agent"],), Role(*saved["role"]), None, 0.0, 0.0)
            pairing = saved["pairing"] and Pairing(*saved["pairing"])
            agents[report.agent] = AgentState(report, pairing, saved[STATE], saved.get("noise"))
        reports = [agent.report for agent in agents.values()]
        for group, saved in zip(self._groups, state["groups"], strict=True):
            group.restore(saved, reports)
        self._actor.ask([report for report in self.envs.current() if report.agent in agents])
        for group, asking in zip(self._groups, self._actor.asking, strict=True):
            asking[:] = [(a, group.latest(a.report) if a.is_ours else new) for a, new in asking]


@torch.no_grad()
def _set_log_probs(policy: Policy, decisions: list[Decision]) -> None:
    acted = {
        name: np.array([each.action[name] for each in decisions]) for name in decisions[0].action
    }
    acted[OUTPUTS] = np.array([each.outputs for each in decisions])
    if policy.spec.masked:
        acted[MASK] = np.array([each.inputs[MASK] for each in decisions])
    log_probs = download({"": log_probs_of(policy, upload(acted, policy.device))})[""]
    for decision, log_prob in zip(decisions, log_probs.tolist(), strict=True):
        decision.log_prob = log_prob


@torch.no_grad()
def _values_of(policy: Policy, batch: Batch) -> Arrays:
    inputs, parts = critic_inputs(policy, batch, first=0), []
    for start in range(0, len(next(iter(inputs.values()))), VALUED_AT_ONCE):
        rows = {name: array[start : start + VALUED_AT_ONCE] for name, array in inputs.items()}
        tensors = upload(rows, policy.device)
        parts.append(values_of(policy, policy.features(tensors).value, tensors.get(MASK)))
    return bootstrapped(batch, download({"": torch.cat(parts)})[""])
