"""Rollouts in a tensor environment as CUDA graphs: one for each step, or one for them all."""

import operator
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from samedevice.accelerate.graphs import Graph, GraphCache, is_capturing, noticing_waits
from samedevice.accelerate.selection import fingerprint, graph_obstacle
from samedevice.config import Options
from samedevice.envs.tensor.outputs import Outputs, Scalars
from samedevice.envs.tensor.steps import TensorSteps
from samedevice.errors import warn
from samedevice.nn.policy import Policy

# Attributes of attributes are followed this far, which bounds the cost in a large simulator.
MOST_ATTRIBUTES = 10_000


class RolloutAccelerator:
    """With `capture_env`, the environment's steps are watched until a rollout is captured whole.

    A graph repeats only the GPU's work, on the same addresses. So a step that does anything else
    would be replayed wrongly and in silence, and is refused.
    """

    def __init__(self, policy: Policy, steps: TensorSteps) -> None:
        self._policy, self._steps = policy, steps
        self.call: Callable[..., Any] = operator.call
        self._chosen_for: Any = None
        self._whole: tuple[Any, Graph] | None = None
        self._attributes: dict[str, Any] = {}
        self._has_stepped = False
        self.failure: str | None = None
        """Why the environment's step is not captured, although that was asked for."""

    def refresh(self, options: Options) -> None:
        """Notice what a callback has done to the policy or to the environment."""
        policy, seen = self._policy, fingerprint(self._policy)
        settings = options.fused, options.deterministic, options.capture_env, seen
        if settings != self._chosen_for:
            obstacle = graph_obstacle(policy, seen) if options.fused else "as asked"
            self._watch, self._chosen_for, self._whole = (
                partial(fingerprint, policy),
                settings,
                None,
            )
            self.call = operator.call if obstacle else GraphCache(policy.device, self._watch)
            self._captures = options.capture_env and not obstacle
            if options.capture_env and obstacle:
                warn(f"capture_env has no effect, since acting is eager ({obstacle}).")
        if self._whole and _changed(self._attributes, dict(_attributes(self._steps.env.env))):
            self._whole = None

    def rollout(self, function: Callable[[Any], list[Scalars]], columns: Any) -> list[Scalars]:
        if self.failure or not self._captures:
            return function(columns)
        if not self._whole or self._whole[0] is not columns:
            stream = torch.cuda.Stream(self._policy.device)
            graph = Graph(
                partial(function, columns), stream, self._watch, generators=self._generators
            )
            self._whole = columns, graph
        graph = self._whole[1]
        scalars = graph()
        self.failure = self.failure or graph.failure
        if self.failure:
            self._whole = None
            warn(
                f"capture_env has no effect, since the step of {self._steps.env.name} "
                f"{self.failure}. Training goes on without it."
            )
        return scalars

    def step(self, actions: Any) -> tuple[Outputs, Scalars]:
        env, reader = self._steps.env, self._steps.reader
        if not self._whole or self.failure or is_capturing(env.device):
            return reader.after_step(env.step(actions))
        before = dict(_attributes(env.env)) | _global_generators()
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            noticing_waits("warn"),
        ):
            result = reader.after_step(env.step(actions))
        self._attributes = dict(_attributes(env.env))
        waits = [each for each in caught if "called a synchronizing" in str(each.message)]
        for each in caught:
            if "ynchroniz" not in str(each.message):
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        if self._has_stepped:  # the first step may set things up
            changed = _changed(before, self._attributes | _global_generators())
            self.failure = _obstacle(bool(waits), changed, before, reader.uploaded)
        self._has_stepped = True
        return result

    def _generators(self) -> list[torch.Generator]:
        kept = (value[0] for value in self._attributes.values())
        return [
            each
            for each in kept
            if isinstance(each, torch.Generator) and each.device.type == "cuda"
        ]


def _obstacle(
    waits: bool, changed: str | None, before: dict[str, Any], uploaded: str | None
) -> str | None:
    if waits:
        return (
            "waits for the GPU, as `.item()`, `if x.any()` and indexing with a mask do. Choose "
            "between values with torch.where"
        )
    if changed and isinstance(old := before.get(changed, [None])[0], Tensor) and not old.is_cpu:
        return f"assigns a new tensor to {changed}. Write into the old one, with .copy_()"
    if changed:
        return f"changes {changed} on the host. Keep its state and its generator on the GPU"
    return uploaded and f"makes {uploaded} on the host. Return a tensor on the GPU"


def _changed(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    """Return the name of an attribute that differs."""
    for name in before | after:
        if name not in before or name not in after or before[name][1] != after[name][1]:
            return name
    return None


def _attributes(env: Any) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Yield each attribute's name, itself, and what a graph takes for granted of it.

    Holding an old tensor keeps a new one from being given its address.
    """
    found, seen = [("self", env)], set()
    for name, value in found:
        if (state := _state(value)) is not None:
            yield name, (value, state)
        elif id(value) not in seen and len(found) < MOST_ATTRIBUTES:
            seen.add(id(value))
            if isinstance(value, Mapping):
                found += [(f"{name}[{key!r}]", part) for key, part in value.items()]
            elif hasattr(value, "__len__") and not hasattr(value, "__dict__"):
                found += [(f"{name}[{index}]", part) for index, part in enumerate(value)]
            else:
                parts = getattr(value, "__dict__", {})
                found += [(f"{name}.{key}", part) for key, part in parts.items()]


def _state(value: Any) -> Any:
    """Return None for what is to be looked into."""
    if isinstance(value, Tensor) and value.layout is torch.strided:
        return value.data_ptr(), value.shape, value.is_cpu and value._version
    if isinstance(value, torch.Generator):
        return value.get_state().tolist() if value.device.type == "cpu" else id(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return [*map(_state, value.get_state())]
    if isinstance(value, random.Random):
        return value.getstate()
    if value is None or isinstance(value, int | float | str | bytes | range):
        return repr(value)
    is_opaque = isinstance(
        value, Tensor | spaces.Space | type | ModuleType | FunctionType | MethodType
    )
    return id(value) if is_opaque else None


def _global_generators() -> dict[str, Any]:
    states = {
        "NumPy's global generator": [*map(_state, np.random.get_state())],
        "Python's global generator": random.getstate(),
        "torch's CPU generator": _state(torch.default_generator),
    }
    return {name: (None, state) for name, state in states.items()}
