import os
import sys
from functools import partial

import pytest
import torch

import samedevice as sd
from tests.support.envs import Strict
from tests.support.training import small

IMAGES = partial(Strict, "image")


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "device"),
    [
        ("PPO", "CartPole-v1", {}, "cpu"),
        ("DQN", "CartPole-v1", {}, "cpu"),
        ("DQN", "CartPole-v1", {"net_arch": [256, 256], "dueling": False}, "cuda:0"),
        ("SAC", "Pendulum-v1", {}, "cuda:0"),
        ("SAC", "Pendulum-v1", {"net_arch": [64, 64]}, "cpu"),
        ("PPO", IMAGES, {}, "cuda:0"),
    ],
)
def test_auto_keeps_small_mlps_on_the_cpu(simulated, algorithm, env, options, device):
    assert str(getattr(sd, algorithm)(env, **options).device) == device


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """A torch without CUDA, beside a driver's tool that exits with the given status."""
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def install(status):
        tool = tmp_path / ("nvidia-smi.bat" if sys.platform == "win32" else "nvidia-smi")
        tool.write_text("#!/bin/sh\n" * (sys.platform != "win32") + f"exit {status}\n")
        tool.chmod(0o755)

    return install


def test_a_card_that_this_torch_cannot_use_is_named(nvidia_smi):
    nvidia_smi(0)
    advice = "has an NVIDIA GPU, but torch .* is a build without CUDA. Install"
    assert "without CUDA" in repr(sd.PPO("CartPole-v1"))
    with pytest.warns(sd.SamedeviceWarning, match=advice):
        sd.PPO(IMAGES)
    with pytest.raises(sd.SamedeviceError, match=advice):
        sd.PPO("CartPole-v1", device="cuda")


def test_a_driver_without_a_card_is_not(nvidia_smi):
    nvidia_smi(9)
    assert "auto: no CUDA GPU found" in repr(sd.PPO("CartPole-v1"))


def test_cached_blocks_count_as_room_for_a_replay_buffer(simulated, monkeypatch):
    def build(reserved):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 2**30))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: reserved)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 2**20)
        return small("DQN", Strict, device="cuda", buffer_device="device", buffer_size=10_000)

    assert build(reserved=2**21).step()["steps"] == 200
    with pytest.raises(sd.SamedeviceError, match="cuda:0 has"):
        build(reserved=2**20)
