import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from samedevice.data.minibatches import shuffle
from samedevice.data.rollout import Batch


@given(st.integers(0, 99), st.integers(1, 9), st.integers(2, 12), st.sampled_from([None, 1, 3, 50]))
def test_an_epoch_holds_each_row_once_and_no_sequence_crosses_an_episode(seed, steps, size, length):
    rng = np.random.default_rng(seed)
    starts = rng.random((steps, 3)) < 0.3
    batch = Batch({}, np.concatenate([starts, starts[:1]]), {}, np.zeros(starts.shape), starts)
    plans = shuffle(batch, size, length, rng)
    assert sorted(np.concatenate([rows for rows, _ in plans])) == list(range(starts.size))
    assert all(len(rows) == size for rows, _ in plans[:-1]) and len(plans[-1][0]) > 1
    for rows, firsts in plans if length else ():
        assert firsts[0] and not starts.ravel()[rows[~firsts]].any()
        assert (np.diff(rows)[~firsts[1:]] == 3).all()
        assert np.diff(np.flatnonzero(firsts), append=len(rows)).max() <= length
