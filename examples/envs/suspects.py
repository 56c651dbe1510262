"""A task whose answer lies in one of a varying number of entities."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

COLOURS = 4


class SuspectsEnv(gym.Env):
    """Name the colour of the entity that is nearest to you. Chance earns 0.25."""

    def __init__(self, fewest=1, most=8):
        self.fewest, self.most = fewest, most
        place = spaces.Box(0, 100, (1,))
        entity = spaces.Dict(place=place, colour=spaces.Discrete(COLOURS))
        self.observation_space = spaces.Dict(me=place, entities=spaces.Sequence(entity))
        self.action_space = spaces.Discrete(COLOURS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        count, me = rng.integers(self.fewest, self.most + 1), rng.uniform(35, 65, 1)
        # The first is close by, and the others keep their distance.
        offsets = np.append(rng.uniform(0, 5), rng.uniform(15, 35, count - 1))
        places = (me + offsets * rng.choice([-1, 1], count))[:, None].astype(np.float32)
        colours = rng.integers(COLOURS, size=count)
        self.answer = colours[0]
        entities = ({"place": places[i], "colour": colours[i]} for i in rng.permutation(count))
        self.observation = {"me": me.astype(np.float32), "entities": tuple(entities)}
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action == self.answer), True, False, {}
