"""Episode statistics, counted on a device and read once an iteration."""

import math
from collections.abc import Mapping
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from samedevice.envs.base import Episode
from samedevice.envs.tensor.codec import Tensors
from samedevice.envs.tensor.outputs import Scalars
from samedevice.placement import download

# Beside the names in `info`, none of which is empty.
TOTALS = ""


class TensorEpisodes:
    """Each sub-environment's sums: [N, 2] return and length, and [N, 3] last, sum and count."""

    def __init__(self) -> None:
        self._sums: Tensors = {}
        self._finished: list[Tensors] = []
        self._scalars: list[Scalars] = []

    def restart(self) -> None:
        for sums in self._sums.values():
            sums.zero_()
        self._finished, self._scalars = [], []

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

    def keep(self, finished: Tensors, scalars: list[Scalars]) -> None:
        """Keep what `add` returned in a rollout, [T, N, ...], until it is read."""
        self._finished.append({name: sums.clone() for name, sums in finished.items()})
        self._scalars += scalars

    def read(self, others: Tensors) -> tuple[list[Episode], dict[str, np.ndarray]]:
        """Return the episodes that were kept, and `others`. Only finished rows cross."""
        kept, self._finished = self._finished, []
        by_step, self._scalars = self._scalars, []
        columns = {
            name: torch.cat([each.get(name, _absent(each, sums)) for each in kept]).flatten(0, 1)
            for name, sums in kept[-1].items()
        }
        rows = columns[TOTALS][:, 1].nonzero()[:, 0]
        wanted = {("sums", name): column.index_select(0, rows) for name, column in columns.items()}
        wanted["rows", ""] = rows
        numbers = [*chain.from_iterable(scalars.values() for scalars in by_step)]
        if tensors := [each.reshape(()) if each.dim() else each for each in _tensors(numbers)]:
            wanted["scalars", ""] = torch.stack(tensors).double()
        arrays = download(wanted | {("other", name): each for name, each in others.items()})

        episodes = [Episode(r, int(n), {}, {}) for r, n in arrays["sums", TOTALS].tolist()]
        for name in list(columns)[1:]:
            for episode, (last, total, count) in zip(
                episodes, arrays["sums", name].tolist(), strict=True
            ):
                if count:
                    episode.info[name], episode.info_mean[name] = last, total / count
        if numbers:
            at = _on_host(by_step, arrays.get(("scalars", ""), np.zeros(0)))
            steps = arrays["rows", ""] // kept[0][TOTALS].shape[1]
            for episode, step in zip(episodes, steps.tolist(), strict=True):
                episode.info.update(at[step])
        return episodes, {name: arrays["other", name] for name in others}


def _absent(rollout: Tensors, like: Tensor) -> Tensor:
    """The sums of a number that first appeared after this rollout."""
    return like.new_zeros((len(rollout[TOTALS]), *like.shape[1:]))


def _tensors(numbers: list[float | Tensor]) -> list[Tensor]:
    return [each for each in numbers if isinstance(each, Tensor)]


def _on_host(by_step: list[Scalars], downloaded: np.ndarray) -> list[dict[str, float]]:
    """Put each downloaded number in the place of its tensor, and keep the finite ones."""
    values = iter(downloaded.tolist())
    numbers = [
        {name: next(values) if isinstance(each, Tensor) else each for name, each in scalars.items()}
        for scalars in by_step
    ]
    return [{name: x for name, x in each.items() if math.isfinite(x)} for each in numbers]
