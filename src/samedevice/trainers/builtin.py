"""Each trainer is the one loop with an algorithm."""

from samedevice.algorithms.dqn import DQNAlgorithm
from samedevice.algorithms.poca import POCAAlgorithm
from samedevice.algorithms.ppo import PPOAlgorithm
from samedevice.algorithms.sac import SACAlgorithm
from samedevice.trainers.trainer import Trainer


class PPO(Trainer):
    """Proximal policy optimisation, for any observation and action space.

    `sd.PPO("CartPole-v1", seed=0).learn(100_000).save("runs/pole")`
    """

    algorithm = PPOAlgorithm


class DQN(Trainer):
    """Deep Q-learning, for discrete actions: double and dueling by default."""

    algorithm = DQNAlgorithm


class SAC(Trainer):
    """Soft actor-critic, for bounded continuous actions, discrete ones, or a mix."""

    algorithm = SACAlgorithm


class POCA(Trainer):
    """MA-POCA, for a cooperative PettingZoo environment whose agents may leave and join."""

    algorithm = POCAAlgorithm
