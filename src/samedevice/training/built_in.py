"""The trainers of the built-in algorithms."""

from samedevice import ALGORITHMS
from samedevice.algorithms.crossq import CrossQAlgorithm
from samedevice.algorithms.dqn import DQNAlgorithm
from samedevice.algorithms.iql import IQLAlgorithm
from samedevice.algorithms.offline import BCAlgorithm
from samedevice.algorithms.poca import POCAAlgorithm
from samedevice.algorithms.ppo import PPOAlgorithm
from samedevice.algorithms.pqn import PQNAlgorithm
from samedevice.algorithms.sac import SACAlgorithm
from samedevice.algorithms.td3 import TD3Algorithm
from samedevice.algorithms.tqc import TQCAlgorithm
from samedevice.training.trainer import Trainer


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


class TD3(Trainer):
    """Twin delayed DDPG, for bounded continuous actions."""

    algorithm = TD3Algorithm


class TQC(Trainer):
    """Truncated quantile critics, for bounded continuous actions: SAC with quantiles for values."""

    algorithm = TQCAlgorithm


class CrossQ(Trainer):
    """CrossQ, for bounded continuous actions: SAC with normalised critics and no targets."""

    algorithm = CrossQAlgorithm


class PQN(Trainer):
    """Parallelised Q-networks, for discrete actions: Q(λ) on many environments, without replay."""

    algorithm = PQNAlgorithm


class POCA(Trainer):
    """MA-POCA, for a cooperative PettingZoo environment whose agents may leave and join."""

    algorithm = POCAAlgorithm


class IQL(Trainer):
    """Implicit Q-learning, from a dataset that takes the environment's place.

    `sd.IQL("demos/hopper").learn(50_000)`, in which a step is a gradient step.
    """

    algorithm = IQLAlgorithm


class BC(Trainer):
    """Behavioural cloning, from a dataset that takes the environment's place."""

    algorithm = BCAlgorithm


BUILT_IN = {name.lower(): globals()[name] for name in ALGORITHMS}
