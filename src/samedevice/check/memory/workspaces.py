"""How much CUDA's kernels and libraries take beside their results, in bytes.

cuDNN's sizes are not documented. These formulas were fitted to single operators on an H200 with
cuDNN 9.19, and benchmarks/gpu_memory.py holds them against that record.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from samedevice.check.memory.cards import Card
from samedevice.check.memory.sizes import MIB, divide_up, round_up

CUBLASLT = MIB


def reduction(outputs: int, inputs_each: int, card: Card) -> int:
    """The staging buffer of a sum over rows, such as a bias's gradient. It follows Reduce.cuh."""
    vector = next(width for width in (4, 2, 1) if outputs % width == 0)
    threads = 512 // vector
    columns = min(_power_of_two(outputs // vector), threads)
    height = min(_power_of_two(inputs_each), threads // min(columns, 32))
    width = min(columns, threads // height)
    each_thread = divide_up(inputs_each, height)
    grid = divide_up(outputs // vector, width)
    target = card.multiprocessors * (card.threads_per_multiprocessor // (width * height))
    if each_thread < 256 or grid > target:
        return 0
    wanted = min(divide_up(target, grid), divide_up(each_thread, 16))
    blocks = max(wanted, divide_up(each_thread, 256))
    return 4 * outputs * blocks * width * vector if blocks > 1 else 0


def _power_of_two(count: int) -> int:
    return 1 << count.bit_length() - 1


def radix_sort(count: int, key_size: int) -> int:
    """For keys with 64-bit positions."""
    return count * (key_size + 8) + count // 5


@dataclass(frozen=True)
class Convolution:
    """cuDNN's fast kernels want channels last and aligned, so its workspace is copies in that form.

    A transposed convolution is described by the ordinary one whose gradient it is.
    """

    input: Sequence[int]
    weight: Sequence[int]
    output: Sequence[int]
    stride: int
    itemsize: int
    channels_last: bool

    def forward(self) -> int:
        if self._is_direct or self._is_tiny_filter:
            return 0
        if self._has_few_float_channels and self.stride >= 4 and self.input[0] < 64:
            return 0
        return self._copies(self.channels_last, padded=not self._has_few_float_channels)

    def input_gradient(self) -> int:
        if self._is_direct or (self._has_few_float_channels and not self.channels_last):
            return 0
        return self._copies(self.channels_last)

    def weight_gradient(self) -> int:
        if self.is_depthwise or (self._is_tiny_filter and self.itemsize == 4):
            return 0
        partial_sums = min(14 * 4 * prod(self.weight), 8 * MIB)
        if self._is_direct and self.input[1] <= self.output[1]:
            return partial_sums
        if self._is_direct:
            return min(self.input[0] * 4 * prod(self.weight), self._copies(False) + partial_sums)
        is_narrow = self.itemsize == 4 and self.input[1] < 32
        return self._copies(self.channels_last and not is_narrow) + partial_sums

    @property
    def is_depthwise(self) -> bool:
        return self.weight[1] == 1 < self.input[1]

    @property
    def _is_direct(self) -> bool:
        return self.is_depthwise or prod(self.weight[2:]) == self.stride == 1

    @property
    def _is_tiny_filter(self) -> bool:
        return prod(self.weight[1:]) <= 32

    @property
    def _has_few_float_channels(self) -> bool:
        return self.itemsize == 4 and self.input[1] <= 4

    def _copies(self, misaligned_only: bool, padded: bool = True) -> int:
        alignment = max(16 // self.itemsize, 1)
        return self.itemsize * sum(
            first * round_up(channels, alignment if padded else 1) * prod(rest)
            for first, channels, *rest in (self.input, self.weight, self.output)
            if channels % alignment or not misaligned_only
        )


@dataclass(frozen=True)
class Recurrence:
    """An LSTM has four gates and a GRU three. Plain RNNs, with one, were not measured."""

    gates: int
    tokens: int
    batch: int
    width: int
    hidden: int
    layers: int
    directions: int
    weights: int
    itemsize: int
    training: bool

    def reserve(self) -> int:
        """What the forward pass keeps for the backward pass."""
        each_layer = {4: 6, 3: 7, 1: 2}[self.gates]
        cells = self.tokens * self.hidden * self.directions * (each_layer * self.layers - 1)
        return cells * self.itemsize + 256 if self.training else 0

    def workspace(self) -> int:
        cells, runs = self.tokens * self.hidden, self.layers * self.directions
        count = self.weights + self.tokens * self.width
        count += 2 * self.gates * self.batch * self.hidden * runs
        count += (self.gates + 1) * self.directions * cells
        if self.hidden <= 192:  # another algorithm: seen with 80 to 128 units, and not with 256
            count += (4 * self.directions + 4 * (self.gates - 1)) * cells
            if self.gates == 3 and self.training:
                widest = max(self.width, self.hidden * self.directions * (self.layers > 1))
                count += max(2 * self.tokens * widest + (9 - 6 * self.directions) * cells // 2, 0)
        return count * self.itemsize + 8 * MIB * runs


def attention_statistics(kernel: str, batch: int, heads: int, queries: int) -> int:
    """The log-sum-exp of each row, which is all that a fused kernel keeps of the matrix."""
    return 4 * batch * heads * (round_up(queries, 32) if kernel == "efficient" else queries)


def attention_backward(kernel: str, query: Sequence[int], key: Sequence[int]) -> int:
    """The queries' gradient in float32, and the keys' and values' before groups are summed."""
    batch, heads, queries, width = query
    if kernel == "efficient":
        return batch * heads * divide_up(queries, 64) * divide_up(width, 64) * (4 * 64 * 64 + 16)
    if kernel == "flash":
        queries, width = round_up(queries, 128), round_up(width, 32)
    ungrouped = 2 * 2 * batch * heads * key[2] * key[3] if key[1] != heads else 0
    return 4 * batch * heads * queries * (width + 1) + ungrouped + 256
