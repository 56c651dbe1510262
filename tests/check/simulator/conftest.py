import pytest

import samedevice as sd


@pytest.fixture
def gpu():
    with sd.simulate(gpus=2) as simulation:
        yield simulation
