"""Any observation space as a few flat arrays.

However it is nested, an observation becomes "real" (its Box and MultiBinary entries end to end,
float32), "discrete" (its Discrete and MultiDiscrete entries, counted from 0) and one array for each
image, which stays as it came. Everything downstream sees only these.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from samedevice.envs.spaces import Arrays, Leaf, Path, children, choices, label, leaves
from samedevice.errors import EnvError, warn

REAL = "real"
DISCRETE = "discrete"
# An entry of one of these names is a mask, and no input to the network.
MASK_KEYS = ("action_mask", "action_masks")

# A Box that is not plainly an image needs sides this long to be worth convolving.
MIN_IMAGE_SIDE = 8
# Python compares this many numbers sooner than NumPy can be called.
FEW_VALUES = 16
LARGEST = float(np.finfo(np.float32).max)


class UnfitError(EnvError):
    """An observation, reward or mask that cannot be used. The caller adds where it came from."""


def _misfit(problem: str) -> UnfitError:
    return UnfitError(f"{problem}. Make the observation and observation_space agree.")


def not_finite(name: str, values: Any) -> UnfitError:
    what = "NaN" if np.isnan(values).any() else "infinity"
    return UnfitError(
        f"{name} contains {what} (as float32). Look for a division by zero or an overflow."
    )


@dataclass(frozen=True)
class Field:
    """Where one leaf of the space lies in the arrays."""

    path: Path
    space: Leaf
    array: str
    columns: slice

    @property
    def name(self) -> str:
        return label("observation", self.path)


def image_layout(space: Leaf) -> str | None:
    """Return the axes of an image, such as "HWC" (F is stacked frames), or None for no image."""
    if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3, 4):
        return None
    shape, is_bytes = space.shape, space.dtype == np.uint8
    if len(shape) == 2:
        return "HW" if is_bytes and min(shape) >= MIN_IMAGE_SIDE else None
    first, middle, last = shape[-3:]
    # Two equal sides are a square, even that of a board with more planes than rows.
    is_square = (first == middle) != (middle == last)
    channels_first = middle == last if is_square else first < last
    layout = "F" * (len(shape) - 3) + ("CHW" if channels_first else "HWC")
    side = min(shape[layout.index("H")], shape[layout.index("W")])
    return layout if is_bytes or (side >= MIN_IMAGE_SIDE and space.is_bounded()) else None


class ObservationCodec:
    """Writes observations into rows of arrays, and checks them on the way."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.fields: list[Field] = []
        self.images: list[Field] = []
        self.widths = {REAL: 0, DISCRETE: 0}
        # Sorted, because equal Dict spaces can list their keys in different orders.
        for path, leaf in sorted(leaves(space, "observation"), key=lambda item: repr(item[0])):
            if not any(key in MASK_KEYS for key in path):
                self._add(path, leaf)
        if not self.images and not any(self.widths.values()):
            raise EnvError(f"the observation space {space} holds nothing to act on.")

        self.is_one_vector = space.shape == (self.widths[REAL],)
        self.only_images = len(self.images) == len(self.fields)
        discrete = [choices(field.space) for field in self.fields if field.array == DISCRETE]
        self.category_counts = [int(count) for _, counts in discrete for count in counts]
        self._counts = np.array(self.category_counts, np.uint64)
        self._starts = np.array([start for starts, _ in discrete for start in starts], np.int64)
        # Finite bounds, so that one comparison finds NaN, infinity and values out of range.
        self._low = np.zeros(self.widths[REAL], np.float32)
        self._high = np.ones(self.widths[REAL], np.float32)
        self._tabulate_bounds()
        for field in self.fields:
            if field.array == REAL and isinstance(field.space, spaces.Box):
                self._bound(field, field.space.low, field.space.high)

    def _add(self, path: Path, leaf: Leaf) -> None:
        if 0 in (leaf.shape or ()):
            return
        if image_layout(leaf):
            self.images.append(Field(path, leaf, f"image{len(self.images)}", slice(None)))
            self.fields.append(self.images[-1])
            return
        array = REAL if isinstance(leaf, spaces.Box | spaces.MultiBinary) else DISCRETE
        start = self.widths[array]
        self.widths[array] += math.prod(leaf.shape or ())
        self.fields.append(Field(path, leaf, array, slice(start, self.widths[array])))

    def _bound(self, field: Field, low: Any, high: Any) -> None:
        for bounds, values in ((self._low, low), (self._high, high)):
            bounds[field.columns] = np.ravel(values).astype(np.float64).clip(-LARGEST, LARGEST)
        self._tabulate_bounds()

    def _tabulate_bounds(self) -> None:
        lows, highs = self._low[:FEW_VALUES].tolist(), self._high[:FEW_VALUES].tolist()
        self._few_bounds = list(zip(range(FEW_VALUES), lows, highs, strict=False))
        self._tiled_bounds: dict[int, tuple[np.ndarray, np.ndarray, bytes]] = {}

    def allocate(self, rows: int) -> Arrays:
        arrays: Arrays = {
            name: np.zeros((rows, width), np.float32 if name == REAL else np.int64)
            for name, width in self.widths.items()
            if width
        }
        for image in self.images:
            dtype = np.uint8 if image.space.dtype == np.uint8 else np.float32
            arrays[image.array] = np.zeros((rows, *(image.space.shape or ())), dtype)
        return arrays

    def blank(self) -> Arrays:
        """One row that fits the space, to stand where no agent is."""
        row = self.allocate(1)
        if REAL in row:
            row[REAL] = row[REAL].clip(self._low, self._high)
        return row

    def write(self, observation: Any, arrays: Arrays, row: int) -> None:
        """Fill one row. Its values are judged by `check`, which is cheaper for many at once."""
        for field in self.fields:
            value = observation
            try:
                for key in field.path:
                    value = value[key]
                value = np.asarray(value)
            except (LookupError, TypeError, ValueError):
                raise _misfit(f"{field.name} is missing from {observation!r:.80}") from None
            if value.shape != field.space.shape or value.dtype != field.space.dtype:
                value = _conform(value, field)
            if field.array == REAL:
                arrays[REAL][row, field.columns] = value if value.ndim == 1 else value.ravel()
            elif field.array == DISCRETE:
                arrays[DISCRETE][row, field.columns] = value.ravel() - self._starts[field.columns]
            else:
                arrays[field.array][row] = value

    def fits(self, arrays: Arrays) -> bool:
        """Whether every value of every row is within its space."""
        if REAL in arrays and not self._are_within_bounds(arrays[REAL]):
            return False
        # Seen as unsigned, a negative index is too large.
        if DISCRETE in arrays and not (arrays[DISCRETE].view(np.uint64) < self._counts).all():
            return False
        return not self.images or all(
            image.space.dtype == np.uint8 or np.isfinite(arrays[image.array]).all()
            for image in self.images
        )

    def _are_within_bounds(self, real: np.ndarray) -> bool:
        if real.size <= FEW_VALUES:
            for row in real.tolist():
                for column, least, most in self._few_bounds:
                    if not least <= row[column] <= most:
                        return False
            return True
        # Broadcasting, or reducing the answers, would each cost more than comparing does.
        if len(real) not in self._tiled_bounds:
            low, high = (np.tile(bounds, (len(real), 1)) for bounds in (self._low, self._high))
            self._tiled_bounds[len(real)] = low, high, np.ones(real.shape, bool).tobytes()
        low, high, yes = self._tiled_bounds[len(real)]
        return (real >= low).tobytes() == yes == (real <= high).tobytes()

    def check(self, arrays: Arrays, row: int) -> None:
        """Raise for the value that made `fits` false. Leaving a Box's bounds is only warned of."""
        for field in self.fields:
            values = arrays[field.array][row, field.columns]
            if not np.isfinite(values).all():
                raise not_finite(field.name, values)
            if field.array == DISCRETE:
                if (values.view(np.uint64) >= self._counts[field.columns]).any():
                    shown = (values + self._starts[field.columns]).squeeze()
                    raise _misfit(f"{field.name} is {shown}, which is outside {field.space}")
            elif field.array == REAL:
                outside = (values < self._low[field.columns]) | (values > self._high[field.columns])
                if outside.any():
                    # Many sound environments state their bounds loosely, Gymnasium's own included.
                    warn(
                        f"{field.name} holds {values[outside][0]:g}, which is outside "
                        f"{field.space}. It is used as it is; widen the space to silence this."
                    )
                    self._bound(field, -LARGEST, LARGEST)


def check_keys(observation: Any, space: spaces.Space, path: Path = ()) -> None:
    """Refuse entries that the space does not declare: the agent would never see them."""
    if isinstance(space, spaces.Dict) and isinstance(observation, Mapping):
        extra = [key for key in observation if key not in space.spaces and key not in MASK_KEYS]
    elif isinstance(space, spaces.Tuple) and isinstance(observation, tuple | list):
        extra = list(range(len(space), len(observation)))
    else:
        return
    if extra:
        raise _misfit(f"{label('observation', (*path, extra[0]))} is not in the space")
    for key, child in children(space):
        if isinstance(child, spaces.Dict | spaces.Tuple):
            check_keys(observation[key], child, (*path, key))


def _conform(value: np.ndarray, field: Field) -> np.ndarray:
    """Accept another dtype where no information is lost, and a scalar for one number."""
    space, shape = field.space, field.space.shape or ()
    if value.dtype.kind not in "biuf":
        raise _misfit(f"{field.name} is {value.tolist()!r:.80}, but its space is {space}")
    if value.shape != shape and not value.size == math.prod(shape) == 1:
        raise _misfit(f"{field.name} has shape {value.shape}, but its space has shape {shape}")
    is_bytes = field.array not in (REAL, DISCRETE) and space.dtype == np.uint8
    if field.array == DISCRETE or is_bytes:
        if not np.isfinite(value).all():
            raise not_finite(field.name, value)
        whole = value.astype(np.uint8 if is_bytes else np.int64)
        if (whole != value).any():
            raise _misfit(f"{field.name} holds {value[whole != value][0]}, outside {space}")
        value = whole
    return value.reshape(shape)
