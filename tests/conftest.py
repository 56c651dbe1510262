import os

import pytest
from hypothesis import settings

# Test workers run side by side, one to a core. Child processes inherit the setting.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a real GPU")


@pytest.fixture
def simulated():
    """Two simulated GPUs, on which the test must cause no finding."""
    import samedevice as sd

    with sd.simulate(gpus=2) as gpu:
        yield gpu
    assert not gpu.findings, gpu.findings


@pytest.fixture(params=["cpu", "simulated", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the CPU, on a simulated GPU and, where there is one, on a real GPU."""
    if request.param == "simulated":
        gpu = request.getfixturevalue("simulated")
        yield "cuda:0"
        assert gpu.operators["cuda:0"], "nothing ran on the simulated GPU"
    else:
        yield "cpu" if request.param == "cpu" else "cuda:0"
