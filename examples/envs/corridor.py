"""A long corridor with a prize at its end.

The agent steps left or right or waits, 100 times at most. A random walk gets to the end in a few
episodes of a million.
"""

import gymnasium as gym
import numpy as np


class CorridorEnv(gym.Env):
    action_space = gym.spaces.Discrete(3)

    def __init__(self, length=40):
        self.length = length
        self.observation_space = gym.spaces.Box(0, 1, (length + 1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.steps = 0
        return self._observation(), {}

    def step(self, action):
        self.place, self.steps = max(self.place + int(action) - 1, 0), self.steps + 1
        has_won = self.place == self.length
        return self._observation(), float(has_won), has_won, self.steps == 100, {}

    def _observation(self):
        return (np.arange(self.length + 1) == self.place).astype(np.float32)
