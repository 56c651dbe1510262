"""PettingZoo environments that know what a correct trainer does to them."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from tests.support.envs import Strict


class Crew(ParallelEnv):
    """Each member plays a `Strict` episode of its own, so they leave at different steps.

    The third joins at the second step. With `other_action` the last is of another kind.
    """

    metadata = {"name": "crew"}
    possible_agents = ["ann", "bo", "cy", "di"]

    def __init__(self, observation="vector", action="discrete", mask=None, other_action=None):
        self.members = {name: Strict(observation, action, mask) for name in self.possible_agents}
        if other_action:
            self.members["di"] = Strict("discrete", other_action, mask)

    def observation_space(self, agent):
        return self.members[agent].observation_space

    def action_space(self, agent):
        return self.members[agent].action_space

    def reset(self, seed=None, options=None):
        self.rng, self.t, self.agents = np.random.default_rng(seed), 0, ["ann", "bo", "di"]
        begun = {name: self._begin(name) for name in self.agents}
        return tuple({name: each[part] for name, each in begun.items()} for part in range(2))

    def _begin(self, name):
        return self.members[name].reset(seed=int(self.rng.integers(2**31)))

    def step(self, actions):
        assert set(actions) == set(self.agents)
        results = {name: self.members[name].step(action) for name, action in actions.items()}
        self.t += 1
        if self.t == 1:
            observation, info = self._begin("cy")
            results["cy"] = observation, 0.0, False, False, info
        self.agents = [name for name, each in results.items() if not (each[2] or each[3])]
        return tuple({name: each[part] for name, each in results.items()} for part in range(5))


class Relay(ParallelEnv):
    """Three steps. `early` is paid 4 at the first and leaves; `late` is paid 2 at each."""

    metadata = {"name": "relay"}
    possible_agents = ["early", "late"]

    def __init__(self, truncates=False):
        self.truncates = truncates

    def observation_space(self, agent):
        return spaces.Box(0, 3, (1,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.possible_agents)
        return dict.fromkeys(self.agents, np.zeros(1, np.float32)), {}

    def step(self, actions):
        self.t += 1
        over = self.t == 3
        rewards = {name: 4.0 if name == "early" else 2.0 for name in actions}
        terminated = {name: name == "early" or (over and not self.truncates) for name in actions}
        self.agents = [] if over else ["late"]
        observations = dict.fromkeys(actions, np.float32([self.t]))
        return (
            observations,
            rewards,
            terminated,
            dict.fromkeys(actions, over and self.truncates),
            {},
        )


class Turns(AECEnv):
    """Five moves, white first. The observation is the number of the move to come.

    Move n pays its maker n, and the other -n. With `truncates`, the game is cut and not over.
    """

    metadata = {"name": "turns"}
    possible_agents = ["white", "black"]

    def __init__(self, truncates=False, black_actions=2):
        self.truncates, self.black_actions = truncates, black_actions

    def observation_space(self, agent):
        return spaces.Box(0, 6, (1,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(self.black_actions if agent == "black" else 2)

    def observe(self, agent):
        return np.float32([self.move])

    def reset(self, seed=None, options=None):
        self.move, self.agents, self.agent_selection = 1, ["white", "black"], "white"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, start) for start in (0, 0, False, False)
        )
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        assert self.action_space(mover).contains(action)
        (self.agent_selection,) = set(self.agents) - {mover}
        self._cumulative_rewards[mover] = 0
        self.rewards = {mover: self.move, self.agent_selection: -self.move}
        self._accumulate_rewards()
        self.move += 1
        if self.move == 6:
            (self.truncations if self.truncates else self.terminations).update(
                white=True, black=True
            )


class Tug(ParallelEnv):
    """Two against one, for three steps. The side whose mean action is higher is paid 1 at the end.

    The lone one has other spaces, and so another policy.
    """

    metadata = {"name": "tug"}
    possible_agents = ["red_0", "red_1", "blue_0"]

    def observation_space(self, agent):
        return spaces.Box(0, 3, (1 + (agent == "blue_0"),), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def _seen(self):
        return {
            a: np.full(self.observation_space(a).shape, self.t, np.float32) for a in self.agents
        }

    def reset(self, seed=None, options=None):
        self.t, self.lead, self.agents = 0, 0, list(self.possible_agents)
        return self._seen(), {}

    def step(self, actions):
        self.t += 1
        self.lead += (actions["red_0"] + actions["red_1"]) / 2 - actions["blue_0"]
        red, seen = float(np.sign(self.lead)) * (self.t == 3), self._seen()
        over = dict.fromkeys(self.agents, self.t == 3)
        self.agents = [] if self.t == 3 else self.agents
        return seen, {"red_0": red, "red_1": red, "blue_0": -red}, over, {}, {}
