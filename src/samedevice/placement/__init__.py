"""Choosing a device, and crossing to and from it. No other training code moves data."""

from samedevice.placement.choice import HOST, Placement, choose, is_small, resolve
from samedevice.placement.columns import Columns, require_room
from samedevice.placement.crossing import copy_weights, download, load_weights, move, upload
from samedevice.placement.nested import to_device
from samedevice.placement.round_trip import RoundTrip
from samedevice.placement.scopes import building_on_host, seeded_torch, threads_for

__all__ = [
    "HOST",
    "Columns",
    "Placement",
    "RoundTrip",
    "building_on_host",
    "choose",
    "copy_weights",
    "download",
    "is_small",
    "load_weights",
    "move",
    "require_room",
    "resolve",
    "seeded_torch",
    "threads_for",
    "to_device",
    "upload",
]
