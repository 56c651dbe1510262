"""Choosing a device, and crossing to and from it. No other training code moves data."""

from samedevice.placement.choice import HOST, Placement, choose, resolve
from samedevice.placement.crossing import copy_weights, download, upload
from samedevice.placement.nested import to_device
from samedevice.placement.scopes import building_on_host, seeded_torch, torch_threads

__all__ = [
    "HOST",
    "Placement",
    "building_on_host",
    "choose",
    "copy_weights",
    "download",
    "resolve",
    "seeded_torch",
    "to_device",
    "torch_threads",
    "upload",
]
