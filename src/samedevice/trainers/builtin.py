"""Each trainer is the one loop with an algorithm."""

from samedevice.algorithms.ppo import PPOAlgorithm
from samedevice.training.trainer import Trainer


class PPO(Trainer):
    """Proximal policy optimisation, for any observation and action space.

    `sd.PPO("CartPole-v1", seed=0).learn(100_000).save("runs/pole")`
    """

    algorithm = PPOAlgorithm
