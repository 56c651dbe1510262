"""Returns and advantages, as pure functions of NumPy arrays."""

import numpy as np

from samedevice.nn.statistics import discounted_sums


def generalised_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    ended: np.ndarray,
    gamma: float,
    lambda_: float,
) -> np.ndarray:
    """GAE (Schulman et al., 2016) for arrays of shape [T, N].

        A_t = δ_t + γλ A_{t+1},  with  δ_t = r_t + γ V'_t − V_t

    V'_t is the value of what step t led to: 0 if terminal, and otherwise an estimate, also at a
    time limit. The sum stops at either kind of end.
    """
    return discounted_sums(rewards + gamma * next_values - values, gamma * lambda_ * ~ended)
