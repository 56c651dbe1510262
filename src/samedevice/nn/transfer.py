"""Copying one policy's weights into another, whose observations or actions may differ.

Inputs and outputs are matched by their key and their index, and all else by name and shape.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from samedevice.envs.spaces.actions import CONTROLS
from samedevice.envs.spaces.nested import Arrays, Path, choices, label
from samedevice.envs.spaces.observations import DISCRETE, REAL, Field
from samedevice.nn.spec import PolicySpec

Labels = list[tuple[Any, ...]]
"""For each position along an axis: the name of what it stands for, and its index there."""
Ends = Sequence[tuple[str, str]]
"""The names of each Q network's first and last linear layer."""

IMAGE_ENCODER = re.compile(r"(?<=\.images\.)image\d+|(?<=\.cameras\.)\d+")
# What is learned in one kind of output means nothing in another.
OF_ONE_KIND = ("critic.", "critics.", "temperature.")
MOST_NAMED = 8


def transfer(
    old: PolicySpec, stored: Arrays, new: PolicySpec, arrays: Arrays, q_networks: Ends
) -> tuple[int, list[str]]:
    """Overwrite `arrays` from `stored`. Return how many layers were taken, and what was not."""
    names = _encoder_names(new)
    renamed = {name: names.get(path, "gone") for path, name in _encoder_names(old).items()}
    stored = {IMAGE_ENCODER.sub(lambda f: renamed.get(f[0], ""), k): a for k, a in stored.items()}
    before, after = _labelled(old, stored, q_networks), _labelled(new, arrays, q_networks)
    taken = set()
    for name in stored.keys() & arrays.keys():
        is_alike = old.head == new.head or not name.startswith(OF_ONE_KIND)
        labels = before.get(name, {}), after.get(name, {})
        if is_alike and _copy(stored[name], labels[0], arrays[name], labels[1], "weight" in name):
            taken.add(name)
    kept = {name for name in stored | arrays if not name.startswith("normaliser.")}
    fresh = _layers(name for name in arrays if name in kept - taken)
    unused = _layers(name for name in stored if name in kept and name not in arrays)
    had, has = _inputs_and_outputs(old), _inputs_and_outputs(new)
    notes = {
        "New are": _entries(has, had),
        "Gone are": _entries(had, has),
        "Untrained, since nothing of the same shape was stored, are": fresh,
        "Unused are": unused,
        "The same weights act differently, since these differ:": [
            name
            for name in ("activation", "layer_norm", "norm_obs", "head")
            if getattr(old, name) != getattr(new, name)
        ],
    }
    count = len(_layers(taken & kept).keys() - fresh)
    return count, [f"{text} {_listed([*names])}." for text, names in notes.items() if names]


def _encoder_names(spec: PolicySpec) -> dict[Path, str]:
    images = {field.path: field.array for field in spec.observations.images}
    return images | {field.path: str(at) for at, field in enumerate(spec.cameras)}


def _copy(
    source: np.ndarray,
    old: dict[int, Labels],
    target: np.ndarray,
    new: dict[int, Labels],
    is_weight: bool,
) -> bool:
    if source.ndim != target.ndim or old.keys() != new.keys():
        return False
    reads, writes = [], []
    for axis, (had, has) in enumerate(zip(source.shape, target.shape, strict=True)):
        if axis not in new and had != has:
            return False
        position = {each: at for at, each in enumerate(old.get(axis, range(had)))}
        pairs = [
            (position[e], at) for at, e in enumerate(new.get(axis, range(has))) if e in position
        ]
        if has and not pairs:
            return False
        reads.append([read for read, _ in pairs])
        writes.append([write for _, write in pairs])
    if not new:
        target[...] = source
        return True
    if 1 in new and is_weight:  # a new input has no effect at first
        target[writes[0]] = 0
    target[np.ix_(*writes)] = source[np.ix_(*reads)]
    return True


def _labelled(spec: PolicySpec, arrays: Arrays, q_networks: Ends) -> dict[str, dict[int, Labels]]:
    """The axes that stand for observations or for actions, by array."""
    axes: dict[str, dict[int, Labels]] = {}

    def add(name: str, axis: int, labels: Labels | None, suffix: Sequence[Any] = ()) -> None:
        if name in arrays and arrays[name].ndim > axis >= 0:
            size = arrays[name].shape[axis] - len(suffix)
            if labels is None or len(labels) != size:  # features, which match only as a whole
                labels = [("features", size, index) for index in range(size)]
            axes.setdefault(name, {})[axis] = [*labels, *suffix]

    codec, outputs = spec.observations, actions_of(spec)
    scores, controls = outputs[: spec.actions.mask_width], outputs[spec.actions.mask_width :]
    reals = _vector(spec, [field for field in codec.fields if field.array == REAL])
    for name in "shift", "scale":
        add(f"normaliser.{name}", 0, reals)
    add("normaliser.image_scale", 0, [(field.name,) for field in codec.images])
    add("head.log_std", 0, controls)
    add("actor.log_std", 1, controls)

    streams = [_features(spec, each.fields) for each in (spec.actor_observations, codec)]
    for index, stream in enumerate(streams):
        add(f"trunk.memories.{index}.rnn.weight_ih_l0", 1, stream)
    acting, valuing = (None, None) if spec.memory else streams
    add("actor.0.weight", 1, acting)
    add("critic.0.weight", 1, valuing)
    last = f"actor.{2 * len(spec.actor_widths)}"
    spreads = [(*each, "deviation") for each in controls]
    has_spreads = len(arrays.get(f"{last}.bias", ())) > len(outputs)
    lasts = {last: outputs + spreads * has_spreads}
    for first, last in q_networks:
        add(f"{first}.weight", 1, valuing, controls)
        lasts |= {last: scores} if scores else {}
    for layer, labels in lasts.items():
        add(f"{layer}.weight", 0, labels)
        add(f"{layer}.bias", 0, labels)
    return axes


def _inputs_and_outputs(spec: PolicySpec) -> Labels:
    codec = spec.observations
    images: Labels = [(field.name,) for field in codec.images + codec.sets]
    return _vector(spec, spec.observations.fields) + images + actions_of(spec)


def _features(spec: PolicySpec, fields: Sequence[Field]) -> Labels | None:
    """As the default encoder lays them out. Frames are counted back from the latest."""
    if spec.custom_encoder:
        return None
    images = [field for field in fields if field in spec.observations.images]
    cameras = [field for field in fields if field in spec.cameras]
    widths = [(f, spec.features_of(f)) for f in images] + [(f, spec.features_dim) for f in cameras]
    drawn = [(f.name, n, at) for f, n in widths for at in range(n)]
    vector = _vector(spec, [field for field in fields if field not in cameras])
    stack = [(*each, age) for age in reversed(range(spec.frame_stack)) for each in vector]
    sets = [field for field in fields if field in spec.observations.sets]
    pooled = [(f.name, "pooled", at) for f in sets for at in range(spec.features_of(f))]
    return drawn + stack + pooled + actions_of(spec)[: spec.actions.mask_width * spec.reads_mask]


def _vector(spec: PolicySpec, fields: Sequence[Field]) -> Labels:
    reals = [
        (f.name, *at) for f in fields if f.array == REAL for at in np.ndindex(f.space.shape or ())
    ]
    return reals + [each for f in fields if f.array == DISCRETE for each in _choices(f.name, f)]


def actions_of(spec: PolicySpec) -> Labels:
    scores, controls = [], []
    for field in spec.actions.fields:
        name = label("action", field.path)
        if field.array == CONTROLS:
            assert isinstance(field.space, spaces.Box)
            controls += [(name, *at) for at in np.ndindex(field.space.shape)]
        else:
            scores += _choices(name, field)
    return scores + controls


def _choices(name: str, field: Field) -> Labels:
    each = enumerate(zip(*choices(field.space), strict=True))
    return [
        (name, branch, "is", first + at) for branch, (first, count) in each for at in range(count)
    ]


def _entries(these: Labels, others: Labels) -> list[str]:
    """Say which of `these` the `others` lack."""
    known, whole = set(others), Counter(each[0] for each in these)
    lacking = Counter(each[0] for each in these if each not in known)
    return [
        k if n == whole[k] else f"{n} of the {whole[k]} entries of {k}" for k, n in lacking.items()
    ]


def _layers(names: Iterable[str]) -> dict[str, None]:
    return dict.fromkeys(re.sub(r"\.(weight|bias)\w*$", "", name) for name in names)


def _listed(names: list[str]) -> str:
    further = f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)
    return ", ".join(f"{name:.100}" for name in names[:MOST_NAMED]) + further
