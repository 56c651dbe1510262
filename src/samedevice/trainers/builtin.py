"""Each trainer is the one loop with an algorithm."""

from samedevice.algorithms.dqn import DQNAlgorithm
from samedevice.algorithms.ppo import PPOAlgorithm
from samedevice.algorithms.sac import SACAlgorithm
from samedevice.training.trainer import Trainer


class PPO(Trainer):
    """Proximal policy optimisation, for any observation and action space.

    `sd.PPO("CartPole-v1", seed=0).learn(100_000).save("runs/pole")`
    """

    algorithm = PPOAlgorithm


class DQN(Trainer):
    """Deep Q-learning, for discrete actions: double, dueling and n-step by default."""

    algorithm = DQNAlgorithm


class SAC(Trainer):
    """Soft actor-critic, for bounded continuous actions, discrete ones, or a mix."""

    algorithm = SACAlgorithm
