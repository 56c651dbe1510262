import json
import os
import subprocess
import sys
import textwrap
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


@pytest.fixture
def state_folder(tmp_path_factory, monkeypatch):
    """For a test that kills a check: no other test's command must be the one to clear up."""
    monkeypatch.setenv("XDG_STATE_HOME", str(base := tmp_path_factory.mktemp("state")))
    return base / "samedevice"


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Writes a script in the current folder, which is a new one."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)

    def write(source, name="program.py"):
        Path(name).write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return name

    return write
