import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from samedevice.data.moments import RewardScale, RunningMeanStd, standardised
from samedevice.data.observation_statistics import ObservationStatistics
from samedevice.envs.spaces.observations import ObservationCodec
from samedevice.nn.normaliser import Normaliser


@given(st.lists(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=5), min_size=1, max_size=4))
def test_moments_of_batches_equal_those_of_the_whole(batches):
    moments = RunningMeanStd()
    for batch in batches:
        moments.update(np.array(batch))
    whole = np.concatenate(batches)
    assert (moments.mean, moments.variance) == pytest.approx((whole.mean(), whole.var()), abs=1e-3)


def test_flagged_rows_of_a_tensor_count_as_those_rows_of_an_array():
    rng = np.random.default_rng(0)
    arrays, tensors = RunningMeanStd(2), RunningMeanStd(2, device=torch.device("cpu"))
    for _ in range(3):
        rows, counts = rng.normal(5, 2, (9, 2)), rng.random(9) < 0.6
        arrays.update(rows[counts])
        tensors.update(torch.tensor(rows), torch.tensor(counts))
    for name, values in arrays.state().items():
        np.testing.assert_allclose(tensors.state()[name], values)
    kept = rows[counts, 0]
    expected = (kept - kept.mean()) / kept.std(ddof=1)
    np.testing.assert_allclose(standardised(kept), expected)
    np.testing.assert_allclose(
        standardised(torch.tensor(rows[:, 0]), torch.tensor(counts))[counts], expected
    )


@pytest.mark.parametrize("device", [None, torch.device("cpu")], ids=["numpy", "torch"])
def test_an_outlying_pixel_does_not_set_an_images_scale(device):
    codec = ObservationCodec(spaces.Box(-1, 1, (8, 8, 3)))
    normaliser, statistics = Normaliser(codec, 1, True), ObservationStatistics(codec, (), device)
    images = np.full((2, 4, 8, 8, 3), -0.5, np.float32)
    images[1, 2, 0, 0, 0] = 1e9
    for each in images:
        statistics.add({"image0": each if device is None else torch.tensor(each)})
        statistics.end_iteration(normaliser)
    assert normaliser.image_scale.tolist() == [2]


def test_the_reward_scale_is_the_deviation_of_returns_that_restart_with_episodes():
    scale = RewardScale(1)
    scale.scaled(np.array([[4.0], [2.0], [1.0]]), np.array([[False], [True], [False]]), gamma=0.5)
    assert scale.moments.deviation() == pytest.approx(np.std([4, 4, 1]))
    scale.scaled(np.array([[3.0]]), np.array([[False]]), gamma=0.5)
    assert scale.moments.deviation() == pytest.approx(np.std([4, 4, 1, 3.5]))


def test_reals_are_standardised_and_flags_and_categories_are_not():
    space = spaces.Dict(
        a=spaces.Box(0, np.inf, (2,)), b=spaces.MultiBinary(1), c=spaces.Discrete(3)
    )
    codec = ObservationCodec(space)
    normaliser = Normaliser(codec, 1, standardise=True)
    statistics = ObservationStatistics(codec)
    statistics.add({"real": np.float32([[1e6, 5, 0], [3e6, 5, 1]])})
    statistics.end_iteration(normaliser)
    rows = {"real": torch.tensor([[4e6, 5, 1], [1e9, 6, 0]]), "discrete": torch.tensor([[2], [0]])}
    assert normaliser(rows)["vector"].tolist() == [[2, 0, 1, 0, 0, 1], [10, 1, 0, 1, 0, 0]]
