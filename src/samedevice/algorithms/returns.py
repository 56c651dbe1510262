"""Returns and advantages, as pure functions of NumPy arrays."""

import numpy as np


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
    advantages = rewards + gamma * next_values - values
    carried = gamma * lambda_ * ~ended
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += carried[t] * advantages[t + 1]
    return advantages
