import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from samedevice.data.statistics import ObservationStatistics, RewardScale, RunningMeanStd
from samedevice.envs.observations import ObservationCodec
from samedevice.nn.policy import Normaliser


@given(st.lists(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=5), min_size=1, max_size=4))
def test_moments_of_batches_equal_those_of_the_whole(batches):
    moments = RunningMeanStd()
    for batch in batches:
        moments.update(np.array(batch))
    whole = np.concatenate(batches)
    assert (moments.mean, moments.variance) == pytest.approx((whole.mean(), whole.var()), abs=1e-3)


def test_the_reward_scale_is_the_deviation_of_returns_that_restart_with_episodes():
    scale = RewardScale(1)
    scale.scaled(np.array([[4.0], [2.0], [1.0]]), np.array([[False], [True], [False]]), gamma=0.5)
    assert scale.deviation == pytest.approx(np.std([4, 4, 1]))
    scale.scaled(np.array([[3.0]]), np.array([[False]]), gamma=0.5)
    assert scale.deviation == pytest.approx(np.std([4, 4, 1, 3.5]))


def test_reals_are_standardised_and_flags_and_categories_are_not():
    space = spaces.Dict(
        a=spaces.Box(0, np.inf, (2,)), b=spaces.MultiBinary(1), c=spaces.Discrete(3)
    )
    codec = ObservationCodec(space)
    normaliser = Normaliser(codec, 1, standardise=True)
    ObservationStatistics(codec).update(
        {"real": np.float32([[1e6, 5, 0], [3e6, 5, 1]])}, normaliser
    )
    rows = {"real": torch.tensor([[4e6, 5, 1], [1e9, 6, 0]]), "discrete": torch.tensor([[2], [0]])}
    assert normaliser(rows)["vector"].tolist() == [[2, 0, 1, 0, 0, 1], [10, 1, 0, 1, 0, 0]]
