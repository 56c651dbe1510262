"""Any observation space as a few flat arrays.

However it is nested, an observation becomes "real" (its Box and MultiBinary entries end to end,
float32), "discrete" (its Discrete and MultiDiscrete entries, counted from 0) and one array for each
image, which stays as it came. A Sequence or a Text is an array of its own too, padded with zeros,
and a OneOf is among the reals. Everything downstream sees only these.

Where float32 could erase the changes of a large number, such as a timestamp, "real" is float64
until a policy's codec has subtracted its origin: see `for_policy`.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from samedevice.config.common import MAX_ITEMS
from samedevice.envs.spaces.images import image_layout, is_image
from samedevice.envs.spaces.masks import MASK_KEYS
from samedevice.envs.spaces.nested import (
    Arrays,
    ContractError,
    Field,
    Leaf,
    Path,
    children,
    choices,
    is_packed,
    label,
    leaves,
)
from samedevice.envs.spaces.packing import OneOfPacker, TooLong, packer_for
from samedevice.errors import EnvError, warn

REAL = "real"
DISCRETE = "discrete"

# From these sizes on, float32 may be too coarse for the changes of a float or of an integer.
LARGE_FLOAT, LARGE_INTEGER = 2**10, 2**20
# Python compares this many numbers sooner than NumPy can be called.
FEW_VALUES = 16
LARGEST = float(np.finfo(np.float32).max)


def _mismatch(problem: str) -> ContractError:
    return ContractError(f"{problem}. Make the observation and observation_space agree.")


def not_finite(name: str, values: Any) -> ContractError:
    what = "NaN" if np.isnan(values).any() else "infinity"
    return ContractError(
        f"{name} contains {what} (as float32). Look for a division by zero or an overflow."
    )


class ObservationCodec:
    """Writes observations into rows of arrays, and checks them on the way."""

    def __init__(
        self,
        space: spaces.Space,
        skipped: Collection[Path] = (),
        *,
        max_items: int = MAX_ITEMS,
        origin: Sequence[float] = (),
        bounded_images: bool = False,
    ) -> None:
        """Entries under the `skipped` paths keep their columns, but are no fields: never read.

        The last two arguments are a policy's. An environment's codec has neither.
        """
        self.space, self._is_image = space, image_layout if bounded_images else is_image
        self.origin = np.array(origin, np.float64) if any(origin) else None
        self.fields: list[Field] = []
        self.images: list[Field] = []
        self.sets: list[Field] = []
        """The Sequences and the Texts."""
        self.widths, self._max_items = {REAL: 0, DISCRETE: 0}, max_items
        # Sorted, because equal Dict spaces can list their keys in different orders.
        for path, leaf in sorted(leaves(space, "observation"), key=lambda item: repr(item[0])):
            if not any(key in MASK_KEYS for key in path):
                self._add(path, leaf)
        if not self.fields:
            raise EnvError(f"the observation space {space} holds nothing to act on.")
        if len(origin) not in (0, self.widths[REAL]):
            raise ValueError("the origin does not match the observation")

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

        self._all_fields = self.fields
        self._is_wide = any(field.array == REAL and _large(field.space) for field in self.fields)
        self.vector_columns = self._vector_columns()
        """Where each entry that is no image lies among the reals and then one-hot categories."""
        self.fields = [f for f in self.fields if all(f.path[: len(p)] != p for p in skipped)]
        apart = [field for field in self.fields if field.array not in (REAL, DISCRETE)]
        self.images, self.sets = [f for f in apart if not f.packer], [f for f in apart if f.packer]
        self.is_packed = any(field.packer for field in self._all_fields)
        self._expected = [(f, f.space.shape or (), f.space.dtype) for f in self.fields]

    def _vector_columns(self) -> dict[Path, range]:
        columns, end = {}, self.widths[REAL]
        for field in self.fields:
            if field.array == REAL:
                columns[field.path] = range(field.columns.start, field.columns.stop)
            elif field.array == DISCRETE:
                start, end = end, end + sum(self.category_counts[field.columns])
                columns[field.path] = range(start, end)
        return columns

    def _add(self, path: Path, leaf: Leaf) -> None:
        if 0 in (leaf.shape or ()):
            return
        packer = packer_for(leaf, path, self._max_items) if is_packed(leaf) else None
        leaf = packer.box if packer else leaf
        if packer and not isinstance(packer, OneOfPacker):
            self.sets.append(Field(path, leaf, f"set{len(self.sets)}", slice(None), packer))
            self.fields.append(self.sets[-1])
            return
        if self._is_image(leaf):
            self.images.append(Field(path, leaf, f"image{len(self.images)}", slice(None)))
            self.fields.append(self.images[-1])
            return
        array = REAL if isinstance(leaf, spaces.Box | spaces.MultiBinary) else DISCRETE
        start = self.widths[array]
        self.widths[array] += math.prod(leaf.shape or ())
        self.fields.append(Field(path, leaf, array, slice(start, self.widths[array]), packer))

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
        for each in self.sets:
            arrays[each.array] = np.zeros((rows, *(each.space.shape or ())), each.space.dtype)
        return arrays

    def blank(self) -> Arrays:
        """Return one row within the space's bounds: padding, and the form in which to `write`."""
        row = self.allocate(1)
        if REAL in row:
            dtype = np.float64 if self._is_wide else np.float32
            row[REAL] = row[REAL].clip(self._low, self._high).astype(dtype)
        return row

    def origin_near(self, arrays: Arrays, skipped: Collection[Path] = ()) -> list[float]:
        """An origin for the large numbers of one observation, and 0 for the others."""
        if not self._is_wide:
            return []
        first = self.for_policy(arrays)[REAL].reshape(-1, self.widths[REAL])[-1].round()
        origin = np.zeros_like(first)
        for field in self.fields:
            if field.array == REAL and field.path[:1] not in skipped:
                values, large = first[field.columns], _large(field.space) or np.inf
                origin[field.columns] = values * (abs(values) >= large)
        return origin.tolist() if origin.any() else []

    def for_policy(self, arrays: Arrays) -> Arrays:
        """Turn arrays as they were written, [..., width], into those that `allocate` makes.

        If there is nothing to do, `arrays` itself is returned.
        """
        if REAL in arrays and arrays[REAL].shape[-1] != self.widths[REAL]:
            arrays = self._with_more_images(arrays)
        if REAL not in arrays or (self.origin is None and arrays[REAL].dtype == np.float32):
            return arrays
        real = arrays[REAL] if self.origin is None else arrays[REAL] - self.origin
        return arrays | {REAL: real.astype(np.float32)}

    @cached_property
    def unshifted(self) -> "ObservationCodec":
        """The environment's own, whose arrays `for_policy` takes."""
        return ObservationCodec(self.space, max_items=self._max_items)

    def _with_more_images(self, arrays: Arrays) -> Arrays:
        """With `bounded_images`, some of the environment's reals are images to the policy."""
        sources = self.unshifted.fields
        known = {source.array for source in sources} - {DISCRETE}
        moved, reals = {name: a for name, a in arrays.items() if name not in known}, []
        for field, source in zip(self._all_fields, sources, strict=True):
            if field.array == REAL:
                reals.append(arrays[REAL][..., source.columns])
            elif source.array == REAL:
                values = arrays[REAL][..., source.columns].astype(np.float32)
                moved[field.array] = values.reshape(*values.shape[:-1], *field.space.shape or ())
            elif field.array != DISCRETE:
                moved[field.array] = arrays[source.array]
        return moved | ({REAL: np.concatenate(reals, -1)} if reals else {})

    def write(self, observation: Any, arrays: Arrays, row: int | slice) -> None:
        """Fill one row, or a slice of rows from a batch. `fits` then checks all values at once."""
        batch = (len(next(iter(arrays.values()))[row]),) if type(row) is slice else ()
        flat = (*batch, -1) if batch else -1
        for field, shape, dtype in self._expected:
            value = observation
            try:
                for key in field.path:
                    value = value[key]
                value = value if field.packer else np.asarray(value)
            except RuntimeError:
                if not getattr(value, "requires_grad", False):
                    raise
                value = np.asarray(value.detach())
            except (LookupError, TypeError, ValueError):
                if not getattr(value, "is_cpu", True):
                    raise ContractError(
                        f"{field.name} is a tensor on {value.device}, which only a vector "
                        "environment may give. Convert it with .cpu().numpy()."
                    ) from None
                raise _mismatch(f"{field.name} is missing from {observation!r:.80}") from None
            if field.packer:
                _write_packed(value, field, arrays[field.array][row, field.columns], batch)
                continue
            if value.shape != batch + shape or value.dtype != dtype:
                value = _conform(value, field, batch)
            if field.array == DISCRETE:
                value = value.reshape(flat) - self._starts[field.columns]
            elif field.array == REAL and (batch or value.ndim != 1):
                value = value.reshape(flat)
            arrays[field.array][row, field.columns] = value

    def fits(self, arrays: Arrays) -> bool:
        """Whether every value of every row is within its space."""
        if self._is_wide:  # the bounds are rounded too
            arrays = arrays | {REAL: arrays[REAL].astype(np.float32)}
        if REAL in arrays and (real := arrays[REAL]).size <= FEW_VALUES:
            for row in real.tolist():
                for column, least, most in self._few_bounds:
                    if not least <= row[column] <= most:
                        return False
        elif REAL in arrays and not self._are_within_bounds(real):
            return False
        # Seen as unsigned, a negative index is too large.
        if DISCRETE in arrays and not (arrays[DISCRETE].view(np.uint64) < self._counts).all():
            return False
        return not self.images or all(
            image.space.dtype == np.uint8 or np.isfinite(arrays[image.array]).all()
            for image in self.images
        )

    def _are_within_bounds(self, real: np.ndarray) -> bool:
        # Broadcasting, or reducing the answers, would each cost more than comparing does.
        if len(real) not in self._tiled_bounds:
            low, high = (np.tile(bounds, (len(real), 1)) for bounds in (self._low, self._high))
            self._tiled_bounds[len(real)] = low, high, np.ones(real.shape, bool).tobytes()
        low, high, all_true = self._tiled_bounds[len(real)]
        return (real >= low).tobytes() == all_true == (real <= high).tobytes()

    def check(self, arrays: Arrays, row: int) -> None:
        """Raise if the row has a value that fails `fits`. Leaving a Box's bounds only warns."""
        for field in self.fields:
            values = arrays[field.array][row, field.columns]
            values = values.astype(np.float32) if field.array == REAL else values
            if not np.isfinite(values).all():
                raise not_finite(field.name, values)
            if field.array == DISCRETE:
                if (values.view(np.uint64) >= self._counts[field.columns]).any():
                    shown = (values + self._starts[field.columns]).squeeze()
                    raise _mismatch(f"{field.name} is {shown}, which is outside {field.space}")
            elif field.array == REAL:
                outside = (values < self._low[field.columns]) | (values > self._high[field.columns])
                if outside.any():
                    # Many sound environments state their bounds loosely, Gymnasium's own included.
                    warn(
                        f"{field.name} holds {values[outside][0]:g}, which is outside "
                        f"{field.space}. It is used as it is; widen the space to silence this."
                    )
                    self._bound(field, -LARGEST, LARGEST)


def _large(space: Leaf) -> float | None:
    """The size from which its values need an origin, if any can be as large."""
    if not isinstance(space, spaces.Box) or np.can_cast(space.low.dtype, np.float32):
        return None
    large = LARGE_FLOAT if space.low.dtype.kind == "f" else LARGE_INTEGER
    return large if max(-float(space.low.min()), float(space.high.max())) >= large else None


def check_keys(observation: Any, space: spaces.Space, path: Path = ()) -> None:
    """Refuse entries that the space does not declare: the agent would never see them."""
    if isinstance(space, spaces.Dict) and isinstance(observation, Mapping):
        extra = [key for key in observation if key not in space.spaces and key not in MASK_KEYS]
    elif isinstance(space, spaces.Tuple) and isinstance(observation, tuple | list):
        extra = list(range(len(space), len(observation)))
    else:
        return
    if extra:
        raise _mismatch(f"{label('observation', (*path, extra[0]))} is not in the space")
    for key, child in children(space):
        if isinstance(child, spaces.Dict | spaces.Tuple):
            check_keys(observation[key], child, (*path, key))


def _write_packed(given: Any, field: Field, target: np.ndarray, batch: tuple[int, ...]) -> None:
    if batch and not (isinstance(given, np.ndarray) and given.shape[:1] == batch):
        raise _mismatch(f"{field.name} needs a value for each of {batch[0]} rows")
    for value, out in zip(given, target, strict=True) if batch else [(given, target)]:
        try:
            packed = field.packer(value)
        except (LookupError, TypeError, ValueError):
            raise _mismatch(f"{field.name} is {value!r:.80}, which is not in its space") from None
        if len(packed) > len(out):
            raise TooLong(field.name, field.array, len(packed), len(out))
        if packed.dtype.kind == "f" and not np.isfinite(packed).all():
            raise not_finite(field.name, packed)
        out[: len(packed)], out[len(packed) :] = packed, 0


def _conform(value: np.ndarray, field: Field, batch: tuple[int, ...]) -> np.ndarray:
    """Accept another dtype where no information is lost, and a scalar for one number."""
    space, shape = field.space, field.space.shape or ()
    if value.dtype.kind not in "biuf":
        if value.size and isinstance(given := value.flat[0], spaces.Space):
            raise ContractError(
                f"{field.name} is a space ({type(given).__name__}), and not a value from one. "
                "Return the state itself or, to try things out, observation_space.sample()."
            )
        raise _mismatch(f"{field.name} is {value.tolist()!r:.80}, but its space is {space}")
    is_scalar = math.prod(shape) == 1 and value.size == math.prod(batch)
    if value.shape != batch + shape and not is_scalar:
        raise _mismatch(f"{field.name} has shape {value.shape}, but its space has shape {shape}")
    is_bytes = field.array not in (REAL, DISCRETE) and space.dtype == np.uint8
    if field.array == DISCRETE or is_bytes:
        if not np.isfinite(value).all():
            raise not_finite(field.name, value)
        whole = value.astype(np.uint8 if is_bytes else np.int64)
        if (whole != value).any():
            raise _mismatch(f"{field.name} holds {value[whole != value][0]}, outside {space}")
        value = whole
    return value.reshape(batch + shape)
