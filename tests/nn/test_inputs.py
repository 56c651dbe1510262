"""Images and memory."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from samedevice.envs.spaces.observations import ObservationCodec
from samedevice.nn.memory import Memory, plan_sequences
from samedevice.nn.normaliser import Normaliser
from samedevice.placement import HOST, upload
from tests.support.envs import Strict
from tests.support.training import next_batch, small


@pytest.mark.parametrize("channels_last", [True, False])
def test_stacked_images_become_channels_in_frame_order(channels_last):
    frames = np.arange(2 * 3 * 4 * 5, dtype=np.uint8).reshape(1, 2, 3, 4, 5)
    given_as = np.moveaxis(frames, 2, -1).copy() if channels_last else frames
    codec = ObservationCodec(spaces.Box(0, 255, given_as.shape[2:], np.uint8))
    seen = Normaliser(codec, 2, standardise=True)(upload({"image0": given_as}, HOST))["image0"]
    np.testing.assert_allclose(seen, frames.reshape(1, 6, 4, 5) / 255, rtol=1e-6)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (7, 7, 3), (3, 36, 36), (200, 3, 1), (30, 20), (2, 9, 9, 3), (130, 160, 3)]
)
@pytest.mark.sweep(3)
def test_images_of_any_size_train_and_stay_bytes_until_the_device(shape, device):
    space = spaces.Box(0, 255, shape, np.uint8)
    trainer = small("PPO", lambda: Strict(space), n_steps=2, n_epochs=1, device=device)
    assert next_batch(trainer).observations["image0"].dtype == np.uint8
    assert trainer.step()["value_loss"] > 0


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@given(st.lists(st.booleans(), max_size=8), st.booleans())
def test_unrolling_sequences_equals_stepping_through_them(kind, later_starts, bucketed):
    torch.manual_seed(0)
    memory, starts = Memory(kind, 2, 3), np.array([True, *later_starts])
    features, firsts = torch.randn(len(starts), 2), torch.randn(starts.sum(), memory.parts, 3)
    stepped = []
    for row, sequence in enumerate(starts.cumsum() - 1):
        if starts[row]:
            state = firsts[sequence, None]
        output, state = memory(features[row, None], state, {})
        stepped.append(output)
    begins, plan = plan_sequences(starts, bucketed=bucketed)
    unrolled, _ = memory(features, firsts[starts.cumsum()[begins] - 1], upload(plan, HOST))
    torch.testing.assert_close(unrolled, torch.cat(stepped))
