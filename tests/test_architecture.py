"""The path from an environment to a gradient stays short enough to read."""

import sys
from pathlib import Path

import pytest

import samedevice as sd

PACKAGE = Path(sd.__file__).parent


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_an_iteration_enters_few_files(algorithm, fused):
    trainer = getattr(sd, algorithm)("CartPole-v1", seed=0, device="cpu", fused=fused)
    while trainer.steps < 2500:
        trainer.step()
    entered = set()
    sys.setprofile(
        lambda frame, event, _: event == "call" and entered.add(frame.f_code.co_filename)
    )
    try:
        trainer.step()
    finally:
        sys.setprofile(None)
    files = sorted(str(p.relative_to(PACKAGE)) for p in map(Path, entered) if PACKAGE in p.parents)
    assert "trainer.py" in files and len(files) <= 15, files
