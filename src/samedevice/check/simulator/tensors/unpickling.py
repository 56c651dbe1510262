"""What the pickle of a shared tensor names.

It loads torch before the rest of the simulator, because in a new process it is `import torch`
that attaches the simulator, and that cannot happen halfway through importing one of its modules.
"""

from typing import Any


def shared_tensor(device: int, payload: bytes) -> Any:
    import torch  # noqa: F401

    from samedevice.check.simulator.tensors.storage import receive_tensor

    return receive_tensor(device, payload)
