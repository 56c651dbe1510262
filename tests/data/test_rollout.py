import numpy as np

from samedevice.data.rollout import generalised_advantages


def test_gae_bootstraps_at_a_time_limit_and_stops_at_either_end():
    rewards, values, next_values, ended = (
        np.array(column)[:, None]
        for column in ([1.0, 2, 3, 4], [1.0, 2, 1, 1], [2.0, 10, 0, 6], [False, True, True, False])
    )
    advantages = generalised_advantages(rewards, values, next_values, ended, 0.5, 0.5)
    assert advantages.ravel().tolist() == [1 + 0.25 * 5, 5, 2, 6]
