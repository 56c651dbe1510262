"""Finds, on the CPU, where a user's network picks a device instead of following its inputs."""

import linecache
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from samedevice.check.findings.frames import Owner, callers, owner_of
from samedevice.errors import NetworkError

# What a placed tensor reports as its device. It works as the CPU, yet differs from "cpu".
PLACED = torch.device("cpu", 0)

# CUDA accepts a CPU tensor among the later arguments of these.
MIXING = {"__getitem__", "__setitem__", "copy_", "expand_as", "reshape_as", "view_as"}
MIXING |= {"_pack_padded_sequence", "_pad_packed_sequence", "to", "type_as"}
PACKED = {"lstm", "gru", "rnn_tanh", "rnn_relu"}

FOLLOW_THE_INPUT = (
    "Inputs and parameters are already on the right device. Leave them there, and make any new "
    "tensor with device=x.device, or register it in __init__ with register_buffer."
)


def user_line(frame: FrameType | None) -> str:
    """Show the innermost line on the stack that is neither PyTorch's nor ours."""
    for caller in callers(frame):
        file, line = caller.f_code.co_filename, caller.f_lineno
        is_ours = caller.f_globals.get("__name__", "").startswith("samedevice.")
        if owner_of(file) >= Owner.LIBRARY and not is_ours:
            return f"  {file}:{line}: {linecache.getline(file, line).strip()}"
    return "  (at an unknown line)"


class DeviceTrace(TorchFunctionMode):
    """Refuses a named GPU. With `follow`, also refuses tensors that would stay on the CPU."""

    def __init__(self, *, follow: bool) -> None:
        super().__init__()
        self._follow = follow
        # By id, with the tensor itself kept so that the id stays its own.
        self._placed: dict[int, Tensor] = {}
        self._origins: dict[int, tuple[Tensor, str]] = {}

    def place(self, tensors: Iterable[Tensor]) -> None:
        self._placed.update((id(tensor), tensor) for tensor in tensors)

    def require_placed(self, tensors: Iterable[Tensor], used_at: str = "") -> None:
        for tensor in tensors:
            if id(tensor) not in self._placed:
                _, origin = self._origins.get(id(tensor), (None, ""))
                lines = "\n".join(dict.fromkeys(line for line in (origin, used_at) if line))
                raise NetworkError(
                    f"a tensor of shape {list(tensor.shape)} has a hard-coded device: it would "
                    f"stay on the CPU when the network is on a GPU.\n{lines}\n{FOLLOW_THE_INPUT}"
                )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        target = _named_device(name, args, kwargs)
        if target is not None and target.type not in ("cpu", "meta"):
            raise NetworkError(
                f"the device '{target}' is hard-coded.\n{user_line(sys._getframe(1))}\n"
                f"{FOLLOW_THE_INPUT}"
            )
        if not self._follow:
            return func(*args, **kwargs)
        if (
            name in ("numpy", "__array__")
            and id(args[0]) in self._placed
            and not kwargs.get("force")
        ):
            raise NetworkError(
                f"NumPy cannot read a tensor that is on a GPU.\n{user_line(sys._getframe(1))}\n"
                "Use torch's own operators, or call .cpu() first."
            )
        if func == Tensor.device.__get__ and id(args[0]) in self._placed:  # type: ignore[attr-defined]
            return PLACED

        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name in ("to", "type_as") and len(given) > 1:
            deciding = given[1:]
        elif name in MIXING:
            deciding = given[:1]
        else:
            deciding = [t for t in given if name not in PACKED or t.is_floating_point()]
        placed = any(id(tensor) in self._placed for tensor in deciding)
        line = user_line(sys._getframe(1))
        if placed:  # a CPU tensor without dimensions passes as a number
            self.require_placed((t for t in deciding if id(t) in self._placed or t.dim()), line)
        if target is not None:
            placed = target == PLACED

        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and name in ("to", "cpu", "type", "type_as", "as_tensor"):
            result = result.view_as(result)  # a move that does nothing returns the same object
        earlier = [self._origins[id(t)][1] for t in given if id(t) in self._origins]
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and placed:
                self.place([tensor])
            elif isinstance(tensor, Tensor):
                self._origins.setdefault(id(tensor), (tensor, earlier[0] if earlier else line))
        return result


def _named_device(name: str, args: Any, kwargs: dict[str, Any]) -> torch.device | None:
    if name in ("cuda", "cpu"):
        return torch.device(name)
    if name == "type" and len(args) > 1 and not isinstance(args[1], torch.dtype):
        return torch.device("cuda" if "cuda" in str(args[1]) else "cpu")  # as torch.FloatTensor
    device = kwargs.get("device")
    if device is None and name in ("to", "_parse_to"):
        device = next((arg for arg in args if type(arg) in (str, int, torch.device)), None)
    if device is None:
        return None
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
