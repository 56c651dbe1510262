"""Runs acting and gradient steps: in numba kernels, as CUDA graphs, or eagerly.

Nothing outside this package knows which. The eager code is the definition, and the tests hold the
other two to it.
"""

from samedevice.accelerate.selection import (
    Actor,
    ActorAccelerator,
    UpdateAccelerator,
    torch_settings,
)
