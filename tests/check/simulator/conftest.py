import pytest

import samedevice as sd
from samedevice.check.findings import naming


@pytest.fixture
def gpu(monkeypatch):
    # The search for a tensor's name would go on through all of pytest's objects.
    monkeypatch.setattr(naming, "_MAX_OBJECTS", 300)
    with sd.simulate(gpus=2) as simulation:
        yield simulation
