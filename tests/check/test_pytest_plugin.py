import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import pytest

SUITE = """
import threading
import pytest, torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

def mix(device):
    return torch.ones(2, device=device) + torch.ones(2)

def test_device_chosen_at_import():
    mix(DEVICE)

@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus():
    assert torch.ones(1, device="cuda:1").is_cuda

def test_fixture(simulated_gpu):
    torch.ones(1, device="cuda")
    assert simulated_gpu.operators == {"cuda:0": 1}

@pytest.mark.simulate_gpu(gpus=3)
def test_marker():
    assert torch.cuda.device_count() == 3

@pytest.mark.simulate_gpu
def test_expected_fault():
    with pytest.raises(RuntimeError):
        mix("cuda")

@pytest.mark.simulate_gpu
def test_fault_in_a_thread():
    thread = threading.Thread(target=mix, args=("cuda",))
    thread.start()
    thread.join()

@pytest.mark.simulate_gpu(keep_going=True)
def test_repaired_fault():
    mix("cuda")
"""


@pytest.fixture
def run_pytest(tmp_path):
    def run(suite, *options):
        (tmp_path / "test_suite.py").write_text(suite)
        command = [
            sys.executable,
            "-m",
            "pytest",
            "--strict-markers",
            "--junitxml=out.xml",
            *options,
        ]
        output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
        cases = ElementTree.parse(tmp_path / "out.xml").iter("testcase")
        return {
            case.get("name"): "".join(child.tag for child in case) or "pass" for case in cases
        }, output

    return run


ASKED_FOR = {
    "test_fixture": "pass",
    "test_marker": "pass",
    "test_expected_fault": "pass",
    "test_fault_in_a_thread": "failure",
    "test_repaired_fault": "failure",
}


def test_the_option_simulates_from_collection_on(run_pytest):
    outcomes, output = run_pytest(SUITE, "--simulate-gpu", "--simulated-gpus", "2")
    assert outcomes == ASKED_FOR | {
        "test_device_chosen_at_import": "failure",
        "test_two_gpus": "pass",
    }
    assert output.count("error[device-mismatch]") >= 3
    assert "interception.py" not in output


def test_without_the_option_only_the_fixture_and_the_marker_simulate(run_pytest):
    outcomes, _ = run_pytest(SUITE.replace("torch.cuda.is_available()", "False"), "-k", "not two")
    assert outcomes == ASKED_FOR | {"test_device_chosen_at_import": "pass"}


def test_unless_asked_it_loads_nothing(run_pytest):
    suite = "import sys\ndef test_light():\n    assert not {'torch', 'psutil'} & set(sys.modules)"
    assert run_pytest(suite, "-p", "no:xdist")[0] == {"test_light": "pass"}
