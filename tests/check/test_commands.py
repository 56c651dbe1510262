"""Targets that are commands, and programs that launch others."""

import os
import sys
import venv

import pytest

FAULTY = "import torch\ntorch.ones(2, device='cuda') + torch.ones(2)\n"
SUITE = """
import pytest, torch

def test_first():
    torch.ones(2, device="cuda") + torch.ones(2)

def test_second():
    torch.ones(2, device="cuda").numpy()

def test_expected():
    with pytest.raises(RuntimeError):
        torch.ones(2, device="cuda") * torch.ones(2)

def test_unrelated():
    assert torch.ones(1, device="cuda").item() == 2
"""
RANKS = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
if os.environ["RANK"] == "1":
    torch.ones(2, device="cuda:1") + torch.ones(2)
dist.all_reduce(torch.ones(1))
"""
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
@pytest.mark.sample
def test_python_is_this_environments_even_if_it_is_not_activated(check):
    result = check("python", "-c", "import sys; print(sys.prefix)", env={"PATH": os.defpath})
    assert (result.status, result.stdout.strip()) == (0, sys.prefix)


@pytest.mark.slow
@pytest.mark.sample
def test_an_interpreter_without_samedevice_is_checked_too(check, folder):
    venv.create(folder / "bare", symlinks=os.name == "posix")
    python = folder / "bare" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    result = check(python, "-c", "1 / 0")
    assert (result.status, result.kinds()) == (1, ["uncaught-exception"])


@pytest.mark.parametrize("first_line", ["#!/usr/bin/env python9", "# no suffix, and no shebang"])
@pytest.mark.slow
def test_a_script_need_not_end_in_py(check, folder, first_line):
    (folder / "train").write_text(f"{first_line}\nimport sys; print(sys.prefix)")
    (folder / "train").chmod(0o755)
    assert check("train").stdout.strip() == sys.prefix


@posix_only
@pytest.mark.slow
@pytest.mark.sample
def test_a_command_that_starts_no_python_is_not_green(check, folder):
    (folder / "job.sh").write_text("#!/bin/sh\nexit $1\n")
    (folder / "job.sh").chmod(0o755)
    assert (check("job.sh", "0").status, check("./job.sh", "3").status) == (75, 3)


@pytest.mark.parametrize(
    ("then", "exceptions"),
    [
        ("done.check_returncode()", ["ZeroDivisionError"]),
        ("assert done.returncode == 0", ["ZeroDivisionError"]),
        ("{}['own']", ["ZeroDivisionError", "KeyError"]),
    ],
)
def test_a_launchers_exception_is_no_second_finding(check, then, exceptions):
    child = "import sys; sys.modules['torch'] = sys; 1 / 0"  # only torch's users count
    launcher = f"import subprocess, sys; done = subprocess.run([sys.executable, '-c', {child!r}])"
    result = check("python", "-c", f"{launcher}; {then}")
    assert [finding["exception"] for finding in result.report["findings"]] == exceptions


@pytest.mark.slow
def test_a_launchers_exception_is_the_finding_if_nothing_explains_it(check):
    launcher = "import subprocess, sys; subprocess.check_call([sys.executable, '-c', 'exit(3)'])"
    (finding,) = check("python", "-c", launcher).report["findings"]
    assert finding["exception"] == "CalledProcessError"


@pytest.mark.slow
@pytest.mark.sample
def test_each_fault_that_fails_a_test_is_a_finding(check, folder):
    (folder / "test_suite.py").write_text(SUITE)
    result = check("--strict", "pytest", "-q")
    assert (result.status, result.kinds()) == (1, ["device-mismatch", "numpy-on-gpu-tensor"])
    assert [warning["at"]["function"] for warning in result.report["warnings"]] == ["test_expected"]
    assert "interception.py" not in result.stdout


@pytest.mark.slow
def test_a_fault_that_fails_a_unittest_is_a_finding(check, folder):
    tests = "".join(f"    def test_{n}(self): torch.ones(2).cuda().numpy()\n" for n in "ab")
    (folder / "test_it.py").write_text(
        f"import unittest, torch\nclass T(unittest.TestCase):\n{tests}"
    )
    assert check("-m", "unittest").kinds() == ["numpy-on-gpu-tensor"] * 2


@pytest.mark.slow
@pytest.mark.sample
def test_torchrun_reports_only_the_fault_of_its_rank(check, folder, loopback):
    (folder / "ranks.py").write_text(RANKS)
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1"]
    result = check("--gpus", "2", "torchrun", *launch, "ranks.py", env=loopback)
    assert (result.status, result.kinds()) == (1, ["device-mismatch"]), result.stderr
    assert result.report["findings"][0]["at"]["line"] == 5


@pytest.mark.slow
@posix_only
def test_a_shell_script_that_hides_the_failure_still_has_its_finding(check, folder):
    (folder / "train.py").write_text(FAULTY)
    result = check("sh", "-c", '"$0" train.py; true', sys.executable)
    assert (result.status, result.kinds()) == (1, ["device-mismatch"])


@posix_only
def test_a_pipe_does_not_hide_that_the_program_gave_up(check, folder):
    (folder / "train.py").write_text("import sys, torch; torch.ones(1).cuda(); sys.exit('no data')")
    result = check("sh", "-c", '"$0" train.py | cat', sys.executable)
    assert (result.status, result.kinds()) == (69, ["command-failed"])
