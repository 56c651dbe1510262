"""Goal environments whose observations say which episode and step they are from."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from pettingzoo import ParallelEnv

PLACE = spaces.Box(-1e6, 1e6, (2,), np.float32)
GOALS = {
    "box": PLACE,
    "discrete": spaces.MultiDiscrete([1000, 10], start=[0, -1]),
    "image": spaces.Box(0, 255, (8, 8), np.uint8),
}
LENGTH, UNREACHED = 5, -1


class Trail(gym.Env):
    """Step t of an episode achieves (episode, t), and the desired goal is never achieved.

    Episodes take 5 steps, and the odd ones terminate. A step earns the goal's t less its own.
    """

    def __init__(self, goals="box", continuous=False):
        self.goals, space = goals, GOALS[goals]
        self.observation_space = spaces.Dict(place=PLACE, achieved_goal=space, desired_goal=space)
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(2)

    def compute_reward(self, achieved, desired, info):
        assert achieved.dtype == desired.dtype == GOALS[self.goals].dtype
        if self.goals == "image":
            achieved, desired = achieved[..., 0, :], desired[..., 0, :]
        return desired[..., 1].astype(float) - achieved[..., 1]

    def goal(self, t):
        if self.goals == "image":
            return np.resize(np.uint8([self.episode % 256, t + 1]), (8, 8))
        return np.array([self.episode, t], GOALS[self.goals].dtype)

    def observe(self):
        goals = {"achieved_goal": self.goal(self.t), "desired_goal": self.goal(UNREACHED)}
        return goals | {"place": np.float32([self.episode, self.t])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = int(self.np_random.integers(1000)), 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        over, terminates = self.t == LENGTH, self.episode % 2 == 1
        return self.observe(), UNREACHED - self.t, over and terminates, over and not terminates, {}


class Trails(ParallelEnv):
    metadata = {"name": "trails"}
    possible_agents = ["ann", "bo"]

    def __init__(self):
        self.members = {name: Trail() for name in self.possible_agents}
        self.compute_reward = Trail().compute_reward

    def observation_space(self, agent):
        return self.members[agent].observation_space

    def action_space(self, agent):
        return self.members[agent].action_space

    def reset(self, seed=None, options=None):
        self.agents, rng = [*self.members], np.random.default_rng(seed)
        begun = {k: env.reset(seed=int(rng.integers(999)))[0] for k, env in self.members.items()}
        return begun, {name: {} for name in begun}

    def step(self, actions):
        results = {name: self.members[name].step(action) for name, action in actions.items()}
        self.agents = [name for name, each in results.items() if not (each[2] or each[3])]
        return tuple({name: each[part] for name, each in results.items()} for part in range(5))


class TensorTrails(VectorEnv):
    """`Trail` in tensors, with episodes that are all truncated."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, device):
        self.num_envs, self.place = 2, torch.zeros(2, 2, device=device)
        self.single_observation_space = Trail().observation_space
        self.single_action_space = spaces.Discrete(2)

    def compute_reward(self, achieved, desired, info):
        assert achieved.device == desired.device == self.place.device
        return desired[:, 1] - achieved[:, 1]

    def observe(self):
        place, desired = self.place.clone(), self.place.clone()
        desired[:, 1] = UNREACHED
        return {"place": place, "achieved_goal": place, "desired_goal": desired}

    def reset(self, *, seed=None, options=None):
        self.place.zero_()
        return self.observe(), {}

    def step(self, actions):
        self.place[:, 1] += 1
        rewards, over, info = UNREACHED - self.place[:, 1], self.place[:, 1] == LENGTH, {}
        if over.all():
            info = {"final_obs": self.observe(), "_final_obs": over}
            self.place += torch.tensor([2, -LENGTH], device=self.place.device)
        return self.observe(), rewards, torch.zeros_like(over), over, info
