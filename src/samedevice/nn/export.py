"""An agent as one ONNX graph, from raw observations to the actions that the environment takes."""

import contextlib
import io
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from samedevice.envs.spaces.actions import CHOICES
from samedevice.envs.spaces.masks import MASK
from samedevice.envs.spaces.nested import choices, leaves
from samedevice.envs.spaces.observations import DISCRETE, MASK_KEYS, REAL, Field
from samedevice.errors import NetworkError, RunError, require_extra, warnings_filter
from samedevice.nn.memory import STATE
from samedevice.nn.policy import Policy
from samedevice.placement import HOST, upload
from samedevice.storage.files import write_whole, writing

# With a batch of one, the exporter would take the size for fixed.
EXAMPLE_ROWS = 2


def port_name(path: tuple[object, ...], root: str) -> str:
    """A Dict's entries go by their keys, joined by dots."""
    keys = path if path and isinstance(path[0], str) and root == "observation" else (root, *path)
    return ".".join(map(str, keys))


class GreedyAgent(nn.Module):
    """What `Agent.act` does on the host, in tensor operators and for a batch."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        spec = policy.spec
        self.fields, self.codec = spec.actor_observations.fields, spec.actions
        self.leading = (spec.frame_stack,) if spec.frame_stack > 1 else ()
        self.examples = {port_name(f.path, "observation"): self._example(f) for f in self.fields}
        sets = [port_name(field.path, "observation") for field in spec.actor_observations.sets]
        self._free_axes = {k: {1 + len(self.leading): f"items{n}"} for n, k in enumerate(sets)}
        if spec.masked:
            declared = {p: leaf.dtype for p, leaf in leaves(spec.observations.space, "observation")}
            dtype = declared.get((MASK_KEYS[0],), np.dtype(bool))
            self.examples[MASK_KEYS[0]] = np.ones((EXAMPLE_ROWS, self.codec.mask_width), dtype)
        self.outputs = [
            self._unused(port_name(field.path, "action")) for field in self.codec.fields
        ]
        if shape := policy.trunk.agent_state_shape:
            name = self._unused(STATE)
            self.examples[name] = np.zeros((EXAMPLE_ROWS, *shape), np.float32)
            self.outputs.append(self._unused(f"next_{STATE}"))

    def axes_of(self, name: str) -> dict[int, str]:
        """Those of an input that may have any size."""
        return {0: "batch"} | self._free_axes.get(name, {})

    def _unused(self, name: str) -> str:
        """An observation may have a key such as "action" or "memory"."""
        return self._unused(f"agent_{name}") if name in self.examples else name

    def _example(self, field: Field) -> np.ndarray:
        shape = EXAMPLE_ROWS, *self.leading, *(field.space.shape or ())
        return np.full(shape, getattr(field.space, "start", 0), field.space.dtype)

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        policy, rest = self.policy, list(given[len(self.fields) :])
        parts: dict[str, list[Tensor]] = {}
        by_path = {field.path: value for field, value in zip(self.fields, given, strict=False)}
        for field in policy.spec.observations.fields:
            if field.path in by_path:
                parts.setdefault(field.array, []).append(self._pack(field, by_path[field.path]))
            elif field.array in (REAL, DISCRETE):
                parts.setdefault(field.array, []).append(self._blank(field, given[0]))
        inputs = {name: torch.cat(values, -1) for name, values in parts.items()}
        if policy.trunk.state_shape:
            inputs[STATE] = rest.pop()
        if policy.spec.masked:
            inputs[MASK] = rest.pop().bool()

        chosen = policy(inputs)
        actions = [self._unpack(field, chosen[field.array]) for field in self.codec.fields]
        return (*actions, chosen[STATE]) if STATE in chosen else tuple(actions)

    def _pack(self, field: Field, value: Tensor) -> Tensor:
        if field.array not in (REAL, DISCRETE):
            return value if field.packer else value.float()
        value = value.reshape(-1, *self.leading, field.columns.stop - field.columns.start)
        if field.array == REAL:
            if (origin := self.policy.spec.observations.origin) is not None:
                value = value.double() - _constant(origin[field.columns])
            return value.float()
        return value.long() - _constant(choices(field.space)[0])

    def _blank(self, field: Field, like: Tensor) -> Tensor:
        """Zeros that hold the place of a critic-only entry, which the actor passes over."""
        shape = like.shape[0], *self.leading, field.columns.stop - field.columns.start
        return like.new_zeros(shape, dtype=torch.float32 if field.array == REAL else torch.int64)

    def _unpack(self, field: Field, chosen: Tensor) -> Tensor:
        codec, at, space = self.codec, field.columns, field.space
        if field.array == CHOICES:
            values = chosen[:, at] + _constant(codec.starts[at])
        else:
            radius, centre, low, high = (
                _constant(array[at].astype(np.float32))
                for array in (codec.radius, codec.centre, codec.low, codec.high)
            )
            values = (chosen[:, at] * radius + centre).maximum(low).minimum(high)
            assert isinstance(space, spaces.Box)
            values = values if space.low.dtype.kind == "f" else values.round()
        dtype = _constant(np.zeros(1, space.dtype)).dtype
        return values.to(dtype).reshape(-1, *(space.shape or ()))


def _constant(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.copy())


def export_onnx(policy: Policy, path: str | os.PathLike[str]) -> dict[str, list[str]]:
    """Write a policy that is on the CPU, and return the names of its inputs and outputs."""
    require_extra("export", "exporting", "onnx", "onnxscript")
    from onnxscript import ir

    agent = GreedyAgent(policy).eval()
    examples = tuple(upload(agent.examples, HOST).values())
    try:
        with _quietly():
            model = (_exported if torch.__version__ >= "2.9" else _traced)(agent, examples)
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise NetworkError(f"PyTorch cannot export this network to ONNX: {reason:.300}") from None
    _name_ports(model.graph, [*agent.examples, *agent.outputs])
    write_model(ir.to_proto(model), Path(path))
    return {"inputs": list(agent.examples), "outputs": agent.outputs}


def write_model(model: Any, path: Path) -> None:
    """Write a `ModelProto`, over nothing but another one."""
    import onnx

    with writing(path):
        if path.exists() and (path.is_dir() or path.stat().st_size):
            try:
                onnx.checker.check_model(path)
            except (onnx.checker.ValidationError, RuntimeError):
                raise RunError(f"{path} exists, and holds no ONNX model. Name another.") from None
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, model.SerializeToString(), follow=True)


def _exported(agent: GreedyAgent, examples: tuple[Tensor, ...]) -> Any:
    shapes = (tuple(map(agent.axes_of, agent.examples)),)
    program = torch.onnx.export(agent, examples, dynamic_shapes=shapes, dynamo=True, verbose=False)
    assert program is not None
    return program.model


def _traced(agent: GreedyAgent, examples: tuple[Tensor, ...]) -> Any:
    """An earlier PyTorch's newer exporter does not work with today's ONNX Script."""
    import onnx
    from onnxscript import ir

    inputs = [f"input{index}" for index in range(len(examples))]
    outputs = [f"output{index}" for index in range(len(agent.outputs))]
    file: Any = io.BytesIO()
    axes = {name: {0: "batch"} for name in outputs}
    axes |= dict(zip(inputs, map(agent.axes_of, agent.examples), strict=True))
    torch.onnx.export(
        agent,
        examples,
        file,
        input_names=inputs,
        output_names=outputs,
        dynamic_axes=axes,
        dynamo=False,
    )
    model = onnx.load_from_string(file.getvalue())
    del model.graph.input[:]  # which lacks those that the network ignores
    for name, array in zip(inputs, agent.examples.values(), strict=True):
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        shape = [axes[name].get(axis, size) for axis, size in enumerate(array.shape)]
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    return ir.from_proto(model)


def _name_ports(graph: Any, names: list[str]) -> None:
    """Inner values are named after operators, such as "view", which a key may be called too."""
    for node in graph.all_nodes():
        for value in node.outputs:
            value.name = f"/{value.name}"
    for port, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        port.name = name


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's remarks are about its own workings, and nothing that a user could act on."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings_filter("ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
