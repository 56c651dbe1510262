"""Which of a rollout's inputs are constant or clipped, and how many controls are at a bound."""

import numpy as np
import torch
from gymnasium import spaces

from samedevice.data.arrays import Array, as_type, assign, library, zeros
from samedevice.data.moments import RunningMeanStd
from samedevice.envs.spaces.actions import CONTROLS
from samedevice.envs.spaces.observations import DISCRETE, REAL
from samedevice.nn.spec import PolicySpec

# An input counts as clipped if it is in this share of the steps.
MOSTLY = 0.8
# Of controls, whose bounds are ±1. Exploration noise takes them a little way back from there.
NEAR_BOUND = 0.9


def input_names(spec: PolicySpec) -> list[str]:
    """In the order in which `Saturation` counts them. An image or a set is one input."""
    codec = spec.observations
    vectors = (
        field for array in (REAL, DISCRETE) for field in codec.fields if field.array == array
    )
    names = [
        field.name + "".join(f"[{i}]" for i in index)
        for field in vectors
        for index in np.ndindex(field.space.shape or ())
    ]
    return names + [image.name for image in codec.images + codec.sets]


class Saturation:
    """Of NumPy arrays or, given a `device`, of tensors there, without waiting for it."""

    def __init__(self, spec: PolicySpec, device: torch.device | None) -> None:
        codec, self._spec = spec.observations, spec
        low, high, limit = np.full((3, codec.widths[REAL]), np.inf)
        for field in (field for field in codec.fields if field.array == REAL):
            if isinstance(space := field.space, spaces.Box) and space.low.dtype.kind == "f":
                low[field.columns], high[field.columns] = space.low.ravel(), space.high.ravel()
                limit[field.columns] = spec.clip_of(field) if spec.norm_obs else np.inf
        bounds = np.stack([low, high])
        bounds[bounds == 0] = np.inf  # a count or a distance is rightly 0 most of the time
        self._limits = zeros((3, len(limit)), device, np.float32)
        origin = 0 if codec.origin is None else codec.origin
        with np.errstate(over="ignore"):
            assign(self._limits, np.vstack([bounds - origin, limit]).astype(np.float32))

    def measure(self, steps: dict[str, Array], moments: RunningMeanStd) -> dict[str, Array]:
        """The metrics of [B, ...] observations and actions."""
        codec, xp = self._spec.observations, library(self._limits)
        vectors = {k: steps[k].reshape(-1, n) for k, n in codec.widths.items() if n}
        images = (steps[image.array] for image in codec.images + codec.sets)
        constant = [(rows == rows[0]).all(0) for rows in vectors.values()]
        constant += [(each == each[0]).all()[None] for each in images]
        metrics = _share_and_first("constant", xp.concatenate(constant))
        if REAL in vectors:
            rows, (low, high, limit) = vectors[REAL], self._limits
            by_env = as_type((rows == low) | (rows == high), np.float32).mean(0)
            by_us = abs(rows - moments.mean) >= limit * moments.deviation()
            # What never lies between its bounds is a flag.
            clipped = as_type(by_us, np.float32).mean(0) + by_env * (by_env < 1) >= MOSTLY
            others = (xp.zeros_like(each) for each in constant[1:])
            metrics |= _share_and_first("clipped", xp.concatenate([clipped, *others]))
        if CONTROLS in steps and self._spec.actions.bounded.all():
            is_near = abs(steps[CONTROLS]) >= NEAR_BOUND
            metrics["actions_at_bounds"] = as_type(is_near, np.float32).mean()
        return metrics


def _share_and_first(what: str, flags: Array) -> dict[str, Array]:
    flags = as_type(flags, np.float32)
    first = as_type(flags.argmax(), np.float32)
    return {f"{what}_inputs": flags.mean(), f"first_{what}_input": first}
