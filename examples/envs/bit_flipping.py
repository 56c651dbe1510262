"""Flip one bit at a time until a row of bits matches a random goal (Andrychowicz et al., 2017).

A step earns -1, or 0 if it reaches the goal, which ends the episode. An episode is truncated after
as many steps as there are bits. `info["is_success"]` says whether the goal was reached.

With 12 bits, random flips solve about 0.2% of episodes, and the best policy all of them.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class BitFlippingEnv(gym.Env):
    def __init__(self, bits=12):
        self.bits, self.action_space = bits, spaces.Discrete(bits)
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict({key: spaces.MultiBinary(bits) for key in keys})

    def compute_reward(self, achieved_goal, desired_goal, info):
        """For one pair of goals, or for a batch."""
        return (achieved_goal == desired_goal).all(-1) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.goal = np.zeros(self.bits, np.int8)
        while (self.state == self.goal).all():
            self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        solved = reward == 0
        truncated = self.steps == self.bits and not solved
        return self._observe(), reward, solved, truncated, {"is_success": solved}

    def _observe(self):
        state, goal = self.state.copy(), self.goal.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": goal}
