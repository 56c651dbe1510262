"""Two players take one to three sticks in turn, and who takes the last one wins.

The heap starts at 1 to 21. Leaving a multiple of four wins, so 16 heaps have a winning move.
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

MOST = 21


def observation_of(heap):
    return {
        "observation": np.eye(MOST + 1, dtype=np.float32)[heap],
        "action_mask": (np.arange(1, 4) <= heap).astype(np.int8),
    }


def winning_moves_found(agent):
    """Of the 16."""
    player = agent.member("player_0")
    return sum(player.act(observation_of(heap)) + 1 == heap % 4 for heap in range(1, MOST + 1))


class NimEnv(AECEnv):
    metadata = {"name": "nim"}
    possible_agents = ["player_0", "player_1"]
    seen = spaces.Dict(
        observation=spaces.Box(0, 1, (MOST + 1,)), action_mask=spaces.Box(0, 1, (3,), np.int8)
    )
    moves = spaces.Discrete(3)

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.moves

    def observe(self, agent):
        return observation_of(self.heap)

    def reset(self, seed=None, options=None):
        self.heap = int(np.random.default_rng(seed).integers(1, MOST + 1))
        self.agents, self.agent_selection = list(self.possible_agents), "player_0"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, start) for start in (0, 0, False, False)
        )
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        self.heap -= int(action) + 1
        (self.agent_selection,) = set(self.agents) - {mover}
        if not self.heap:
            self.rewards = {mover: 1, self.agent_selection: -1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
