"""The five failures: what `check` says of each, and the same job in samedevice."""

import json
import re

import pytest

from tests.support.training import ROOT, command

FAILURES = sorted((ROOT / "examples/failures").iterdir())

pytestmark = [
    pytest.mark.slow,
    pytest.mark.sample,
    pytest.mark.parametrize("folder", FAILURES, ids=lambda path: path.name),
]


def diagnosis(report):
    """The kind, the user's lines, the cause and the help. PyTorch's own words may change."""
    return re.findall(r"^error\[.*?]|^ +-->.*|^ += (?:cause|help):.*", report, re.MULTILINE)


def test_check_says_what_the_example_shows(folder):
    result = command("check", "faulty.py", cwd=folder)
    shown = diagnosis((folder / "check.txt").read_text("utf-8"))
    assert result.returncode == 1 and diagnosis(result.stderr) == shown != []


def test_the_same_job_is_clean_in_samedevice(folder, local_ray, tmp_path):
    steps = "1100" if "extractor" in folder.name else "1k"
    result = command("check", "--json", "found.json", folder / "fixed.py", steps, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "found.json").read_text())["operators"]["cuda:0"] > 1000
