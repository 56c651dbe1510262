"""How a trace remembers a simulated GPU.

`torch.jit.trace` sees only the CPU. Where it would have recorded `cuda:N`, the constant is changed
to `cpu:N`, which still runs and saves anywhere, and which `cuda/scripts.py` reads as that GPU.
"""

from __future__ import annotations

import torch
from torch import Tensor


def note_traced_gpu(tensor: Tensor, gpu: int) -> None:
    """For a tensor that the trace in progress has just seen made on a GPU, or moved to one."""
    node = torch._C._get_value_trace(tensor).node()  # type: ignore[attr-defined]
    if node.kind() == "aten::detach":  # how `torch.tensor` ends
        node = node.input().node()
    for value in node.inputs():
        if value.type().kind() == "DeviceObjType" and value.node().kind() == "prim::Constant":
            value.node().s_("value", f"cpu:{gpu}")


def as_traced(device: torch.device) -> torch.device:
    is_marked = device.type == "cpu" and device.index is not None
    return torch.device("cuda", device.index) if is_marked else device
