import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest


class Checked(NamedTuple):
    status: int
    report: dict
    stdout: str
    stderr: str

    def kinds(self, level="findings"):
        return [finding["kind"] for finding in self.report[level]]


@pytest.fixture
def check(tmp_path):
    """Runs `samedevice check ARGUMENTS` in a process of its own."""

    def run(*arguments, env=None):
        report = tmp_path / "report.json"
        command = [sys.executable, "-m", "samedevice", "check", "--json", report, *arguments]
        environment = os.environ | (env or {})
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
        return Checked(done.returncode, json.loads(report.read_text()), done.stdout, done.stderr)

    return run


@pytest.fixture(scope="session")
def marked_line():
    """The number of the line that ends in `# MARK`, if there is one."""

    def find(path, mark):
        lines = enumerate(Path(path).read_text(encoding="utf-8").splitlines(), 1)
        return next((number for number, line in lines if line.endswith(f"# {mark}")), None)

    return find
