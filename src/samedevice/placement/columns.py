"""A large table that lives on the host or on a device, and is read a batch at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from samedevice.errors import OptionError
from samedevice.placement.crossing import download, upload

Arrays = Mapping[str, np.ndarray]
Tensors = dict[str, Tensor]


def require_room(what: str, needed: int, device: torch.device, option: str) -> None:
    """Refuse, with the figures, what would not fit in a device's free memory."""
    if needed > (free := _free_bytes(device)):
        raise OptionError(
            f"{what} needs {needed / 2**30:,.1f} GiB, but {device} has {free / 2**30:,.1f} GiB "
            f"free. It has to be {needed / free:,.1f} times smaller.",
            option,
        )


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    limits = [psutil.virtual_memory().available]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (limit := container.read_text().strip()).isdigit():
        limits.append(int(limit))
    return min(limits)


class Columns:
    """Arrays of `rows` rows, each shaped and typed like a row of `example`, kept on `home`."""

    def __init__(self, example: Arrays, rows: int, home: torch.device) -> None:
        self._home = home
        self._arrays: dict[str, np.ndarray] = {}
        self._tensors: Tensors = {}
        for name, array in example.items():
            shape = rows, *array.shape[1:]
            if home.type == "cpu":  # the system gives such memory only as it is written
                self._arrays[name] = np.zeros(shape, array.dtype)
            else:
                dtype = torch.from_numpy(array).dtype
                self._tensors[name] = torch.zeros(shape, dtype=dtype, device=home)

    def write(self, rows: np.ndarray, values: Arrays) -> None:
        """`rows` are distinct, and may have any shape that the values begin with."""
        if self._arrays:
            for name, array in values.items():
                self._arrays[name][rows] = array
            return
        moved = upload({**values, "": rows}, self._home)
        for name in values:
            self._tensors[name].index_copy_(
                0, moved[""].flatten(), moved[name].flatten(0, rows.ndim - 1)
            )

    def gather(self, wanted: Arrays) -> dict[str, np.ndarray]:
        """Return the wanted rows of each column of a table that is on the host."""
        return {name: self._arrays[name].take(rows, 0) for name, rows in wanted.items()}

    def read(
        self, requests: Sequence[tuple[Arrays, Arrays]], device: torch.device
    ) -> list[Tensors]:
        """Answer each request on `device`, all with one crossing.

        A request gives the rows to take from each column, and arrays to send along with them.
        """
        outgoing = {
            (index, name): array
            for index, (wanted, along) in enumerate(requests)
            for name, array in {
                **(self.gather(wanted) if self._arrays else wanted),
                **along,
            }.items()
        }
        answers: list[Tensors] = [{} for _ in requests]
        for (index, name), tensor in upload(outgoing, device).items():
            is_rows = self._tensors and name in requests[index][0]
            answers[index][name] = (
                self._tensors[name].index_select(0, tensor) if is_rows else tensor
            )
        return answers

    def on_host(self, rows: slice) -> dict[str, np.ndarray]:
        if self._arrays:
            return {name: array[rows] for name, array in self._arrays.items()}
        return download({name: tensor[rows] for name, tensor in self._tensors.items()})
