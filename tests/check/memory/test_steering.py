"""Without values, a run has a verdict only if no placeholder led it round its training."""

import math
import runpy
import textwrap
from contextlib import suppress

import pytest
import torch

import samedevice as sd

LOOP = """
import math, sys, torch
weight = torch.ones(1024, 1024, device="cuda", requires_grad=True)
optimizer, best = {optimizer}, 1
def update():
    loss.backward()
    if optimizer: optimizer.step()
for step in range(3):
    loss = weight.square().mean()
{body}
"""
STEERED = {
    "an if": "if loss.item() > 0:\n    update()",
    "a tensor's truth": "if loss > 0:\n    loss.backward()",
    "a variable": "value = loss.item()\nmargin = value * 2\nif margin > 0:\n    update()",
    "a function": "def read():\n    return loss.item()\nif read() > 0:\n    update()",
    "continue": "if loss == 0:\n    continue\nupdate()",
    "a second loss": "update()\nif (other := weight.sum()) > 0:\n    other.backward()",
    "while": "while loss > 0:\n    update()",
    "an assertion": "update()\nassert loss.item() > 0",
    "a division": "update()\nprint(1 / loss.item())",
    "an exit": "if not loss:\n    sys.exit()\nupdate()",
}
SOUND = {
    "the best model": "update()\nif loss.item() < best:\n    best = loss.item()",
    "a branch that trains": "if loss.item() < 10:\n    update()",
    "logging": "value = loss.item()\nprint(value)\nif step >= 0:\n    update()",
}
NAN_TESTS = {
    "torch": "if torch.isnan(loss) or loss.isinf():\n    continue\nupdate()",
    "finite": "if not torch.isfinite(weight).all():\n    raise ValueError\nupdate()",
    "any": "assert not (weight / weight.sum()).isnan().any()\nupdate()",
    "math": "if not math.isfinite(loss.log().item()):\n    sys.exit()\nupdate()",
    "a variable": "value = (loss / loss).item()\nif math.isnan(value):\n    break\nupdate()",
}


@pytest.fixture
def run(tmp_path):
    def run(body, optimizer="torch.optim.SGD([weight])"):
        source = LOOP.format(optimizer=optimizer, body=textwrap.indent(body, "    "))
        (path := tmp_path / "train.py").write_text(source)
        with suppress(Exception, SystemExit), sd.simulate(values=False) as gpu:
            runpy.run_path(str(path))
        return [[each.kind for each in found] for found in (gpu.findings, gpu.warnings)]

    return run


@pytest.mark.parametrize("optimizer", ["torch.optim.SGD([weight])", "None"])
@pytest.mark.parametrize("body", STEERED.values(), ids=STEERED)
def test_skipped_training_leaves_no_verdict(run, body, optimizer):
    assert set(run(body, optimizer)[0]) == {"steered-by-placeholders"}


def test_stopping_early_after_one_step_leaves_no_verdict(run):
    assert run("update()\nif loss < 0.01:\n    break")[0] == ["steered-by-placeholders"]


@pytest.mark.parametrize("body", SOUND.values(), ids=SOUND)
def test_a_branch_that_leaves_training_alone_is_no_finding(run, body):
    assert run(body)[0] == []


@pytest.mark.parametrize("body", NAN_TESTS.values(), ids=NAN_TESTS)
def test_a_test_for_nan_is_not_even_warned_of(run, body):
    assert run(body) == [[], []]


def test_a_size_that_may_be_too_small_leaves_no_verdict():
    with sd.simulate(values=False) as gpu:
        counts = torch.randn(1024, 1024, device="cuda").argmax(1)
        assert counts.unique().shape == (1024,) and counts.bincount(minlength=9).shape == (9,)
        assert math.isfinite(counts.float().log().sum().item()) and gpu.findings == []
        counts.repeat_interleave(counts)
    assert [finding.kind for finding in gpu.findings] == ["steered-by-placeholders"]


def test_an_optimizer_that_a_placeholder_kept_idle_leaves_no_verdict(run):
    body = "update()\nother = torch.optim.SGD([weight])\nif loss > 0:\n    other.step()"
    assert run(body)[0] == ["steered-by-placeholders"]
