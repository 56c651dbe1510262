"""Episode statistics, counted on a device and read once an iteration."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from samedevice.envs.base import Episode
from samedevice.envs.tensor.codec import Tensors
from samedevice.envs.vector_info import episodes_from
from samedevice.placement import download

# Beside the names in `info`, none of which is empty.
TOTALS = ""


class TensorEpisodes:
    """Each sub-environment's sums: [N, 2] return and length, and [N, 3] last, sum and count."""

    def __init__(self) -> None:
        self._sums: Tensors = {}
        self._finished: list[Tensors] = []

    def restart(self) -> None:
        for sums in self._sums.values():
            sums.zero_()
        self._finished.clear()

    def add(
        self,
        rewards: Tensor,
        acted: Tensor,
        ended: Tensor,
        info: Mapping[str, tuple[Tensor, Tensor]],
    ) -> Tensors:
        """Count a step, and return the sums of the episodes that it ended: zeros in other rows.

        `info` has each number's values, and which rows have one. All arguments are [N].
        """
        terms = {TOTALS: [rewards, acted]}
        for name, (values, has) in info.items():
            has = has & values.isfinite() & acted
            values = torch.where(has, values, 0)
            terms[name] = [values, values, has]
            if name in self._sums:
                self._sums[name][:, 0] *= ~has
        finished = {}
        for name, columns in terms.items():
            term = torch.stack(columns, 1)
            if name not in self._sums:
                self._sums[name] = torch.zeros_like(term, dtype=torch.float64)
            finished[name] = self._sums[name].add_(term) * ended[:, None]
            self._sums[name].sub_(finished[name])
        return finished

    def keep(self, finished: Tensors) -> None:
        """Keep what `add` returned in a rollout, [T, N, ...], until it is read."""
        self._finished.append({name: sums.clone() for name, sums in finished.items()})

    def read(self, others: Tensors) -> tuple[list[Episode], dict[str, np.ndarray]]:
        """Return the episodes that were kept, and `others`. Only finished rows cross."""
        kept, self._finished = self._finished, []
        columns = {
            name: torch.cat([_sums_in(each, name, sums) for each in kept]).flatten(0, 1)
            for name, sums in kept[-1].items()
        }
        rows = columns[TOTALS][:, 1].nonzero()[:, 0]
        wanted = {("sums", name): column.index_select(0, rows) for name, column in columns.items()}
        arrays = download(wanted | {("other", name): each for name, each in others.items()})

        info = {name: arrays["sums", name].T for name in columns}
        returns, lengths = info.pop(TOTALS)
        episodes = episodes_from(returns, lengths.astype(np.int64), info)
        return episodes, {name: arrays["other", name] for name in others}


def _sums_in(rollout: Tensors, name: str, like: Tensor) -> Tensor:
    """Zeros, for a number that first appeared after this rollout."""
    if name in rollout:
        return rollout[name]
    return like.new_zeros((len(rollout[TOTALS]), *like.shape[1:]))
