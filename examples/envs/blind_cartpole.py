"""CartPole with both velocities hidden, so that balancing it takes memory."""

import gymnasium as gym
import numpy as np

POSITIONS_ONLY = np.array([1, 0, 1, 0], np.float32)


def make() -> gym.Env:
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformObservation(env, POSITIONS_ONLY.__mul__, env.observation_space)
