import pytest
import torch

from samedevice.check.job import run_simulated


def test_a_clean_job_returns_0(capsys):
    assert run_simulated(lambda: torch.ones(1, device="cuda:1"), gpus=2) == 0
    assert "no findings (operators: 1 on cuda:1)" in capsys.readouterr().err


def test_a_fault_returns_1_and_is_explained(capsys):
    assert run_simulated(lambda: torch.ones(2, device="cuda").numpy()) == 1
    printed = capsys.readouterr().err
    assert "error[numpy-on-gpu-tensor]" in printed
    assert "interception.py" not in printed


def test_a_job_that_never_uses_the_gpu_is_told_so(capsys):
    assert run_simulated(lambda: torch.ones(1)) == 0
    assert "warning[gpu-unused]" in capsys.readouterr().err


@pytest.mark.parametrize("error", [LookupError, KeyboardInterrupt])
def test_expected_errors_and_interrupts_pass_through_unreported(capsys, error):
    def job():
        raise error

    with pytest.raises(error):
        run_simulated(job, expected=(LookupError,))
    assert capsys.readouterr().err == ""
