"""The switches that make a GPU run repeat are on while it learns, and only then."""

from contextlib import ExitStack

import pytest
import torch
from torch import nn

from tests.support.envs import Strict
from tests.support.training import small

cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
BY_OPERATOR = [cudnn.conv, cudnn.rnn, cuda.matmul] if torch.__version__ >= "2.9" else []
REPEATABLE = {
    "algorithms": True,
    "cudnn": (True, False),
    "tf32": (False, False),
    "precision": ["ieee"] * len(BY_OPERATOR),
    "fused attention": False,
    "fills memory": False,
}


def switches():
    return {
        "algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn": (cudnn.deterministic, cudnn.benchmark),
        "tf32": (cudnn.allow_tf32, cuda.matmul.allow_tf32),
        "precision": [operator.fp32_precision for operator in BY_OPERATOR],
        "fused attention": cuda.mem_efficient_sdp_enabled() or cuda.flash_sdp_enabled(),
        "fills memory": torch.utils.deterministic.fill_uninitialized_memory,
    }


@pytest.fixture
def restored():
    """Undoes what the test sets, last first. `monkeypatch` cannot, on these modules."""
    with ExitStack() as undo:

        def set_switch(owner, name, value):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        yield set_switch


@pytest.fixture
def seen_by_env():
    class Watches(Strict):
        seen = []
        fails = False

        def step(self, action):
            self.seen.append(switches())
            assert not self.fails
            return super().step(action)

    return Watches


@pytest.mark.parametrize("tuned_for_speed", [False, True])
@pytest.mark.parametrize("deterministic", [True, False])
def test_the_switches_are_scoped(device, deterministic, tuned_for_speed, seen_by_env, restored):
    if tuned_for_speed:
        for operator in BY_OPERATOR:
            restored(operator, "fp32_precision", operator.fp32_precision)
        restored(cuda.matmul, "allow_tf32", True)
        restored(cudnn, "benchmark", True)
    before = switches()
    trainer = small("PPO", seen_by_env, device=device, deterministic=deterministic)
    trainer.step()
    assert seen_by_env.seen[-1] == (REPEATABLE if deterministic and device != "cpu" else before)
    assert switches() == before
    seen_by_env.fails = True
    with pytest.raises(AssertionError):
        trainer.step()
    assert switches() == before


@pytest.mark.skipif(not BY_OPERATOR, reason="PyTorch has these switches since 2.9")
def test_precision_that_was_set_by_operator_is_restored(simulated, restored):
    restored(cudnn.conv, "fp32_precision", "ieee")  # `allow_tf32` now raises when read
    small("PPO", Strict, device="cuda").step()
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")


def test_an_operator_with_no_deterministic_kernel_does_not_end_the_run(device):
    class Pools(nn.Sequential):
        def __init__(self, space):
            super().__init__(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(3))

    assert small("PPO", lambda: Strict("image"), encoder=Pools, device=device).learn(64).steps == 64
