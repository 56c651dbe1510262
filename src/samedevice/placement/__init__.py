"""Choosing a device, and moving data to and from it. No other training code moves data."""

from samedevice.placement.choice import HOST, Placement, choose, is_small, require_room, resolve
from samedevice.placement.nested import to_device
from samedevice.placement.scopes import (
    building_on_host,
    deterministic_cuda,
    device_generator,
    seeded_torch,
)
from samedevice.placement.transfer import (
    GATHER,
    Request,
    Storage,
    copy_weights,
    download,
    fetch,
    load_weights,
    move,
    torch_dtype,
    upload,
)
