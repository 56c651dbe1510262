"""Deep Sea (Osband et al., 2020): only going right at every one of N steps pays.

Going right costs a little, and which action does it differs from cell to cell. Random play finds
the treasure once in 2^N episodes. The best return is 0.99.
"""

import gymnasium as gym
import numpy as np


class DeepSeaEnv(gym.Env):
    def __init__(self, size=14, layout=0):
        self.size = size
        self.right = np.random.default_rng(layout).integers(2, size=(size, size))
        self.observation_space = gym.spaces.Box(0, 1, (size * size + 1,))
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.column = 0
        return self._observation(), {}

    def step(self, action):
        goes_right = action == self.right[self.row, self.column]
        has_won = goes_right and self.column == self.size - 1
        self.row += 1
        self.column = min(max(self.column + (1 if goes_right else -1), 0), self.size - 1)
        reward = float(has_won) - 0.01 / self.size * float(goes_right)
        return self._observation(), reward, self.row == self.size, False, {}

    def _observation(self):
        cells = np.zeros(self.observation_space.shape, np.float32)
        cells[min(self.row * self.size + self.column, len(cells) - 1)] = 1
        return cells
