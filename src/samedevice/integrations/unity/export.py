"""An agent as the ONNX model that Unity's inference engine loads for a behaviour.

The graph is written node by node, since PyTorch's exporter chooses its own operators and opset.
"""

import math
import os
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from samedevice.envs.spaces.observations import REAL, Field
from samedevice.errors import NetworkError, require_extra
from samedevice.nn.distributions import LOG_STD_RANGE
from samedevice.nn.encoders import HEADS, LEAST_SQUARED_NORM, BufferEncoder, ImageEncoder
from samedevice.nn.export import write_model
from samedevice.nn.policy import DefaultEncoder, Policy

OPSET, IR_VERSION, MODEL_VERSION = 9, 4, 3
FLOAT, INT64 = 1, 7  # ONNX's numbers for them
# Subtracted from a masked score. The engine's backends differ on infinities.
FORBIDDEN = 1e8


class Graph:
    """Values are names. `graph.Add(x, 1.0)` adds a node, and constants for what is no name."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self._numbers = count()

    def __getattr__(self, operator: str) -> Any:
        from onnx.helper import make_node

        def add(*inputs: Any, name: str = "", **attributes: Any) -> str:
            name = name or f"/{operator}{next(self._numbers)}"
            names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
            self.nodes.append(make_node(operator, names, [name], **attributes))
            return name

        return add

    def _constant(self, value: Any) -> str:
        from onnx.numpy_helper import from_array

        array = np.atleast_1d(value.detach().numpy() if isinstance(value, Tensor) else value)
        array = array if array.dtype == np.int64 else array.astype(np.float32)
        self.constants.append(from_array(array, f"/constant{next(self._numbers)}"))
        return self.constants[-1].name

    def input(self, name: str, *shape: int) -> str:
        from onnx.helper import make_tensor_value_info

        self.inputs.append(make_tensor_value_info(name, FLOAT, ["batch", *shape]))
        return name

    def output(self, name: str, value: Any, shape: list[Any], kind: int = FLOAT) -> None:
        from onnx.helper import make_tensor_value_info

        self.outputs.append(make_tensor_value_info(self.Identity(value, name=name), kind, shape))

    def columns(self, x: str, start: int, stop: int) -> str:
        return self.Slice(x, axes=[1], starts=[int(start)], ends=[int(stop)])

    def reshaped(self, x: str, *shape: int) -> str:
        return self.Reshape(x, np.array([-1, *shape], np.int64))

    def joined(self, parts: list[str]) -> str:
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=1)

    def linear(self, x: str, weight: Tensor, bias: Tensor | None) -> str:
        return self.Gemm(x, weight, np.zeros(len(weight)) if bias is None else bias, transB=1)

    def relu(self, x: str) -> str:
        return self.Clip(x, min=0.0)

    def tanh(self, x: str) -> str:
        return self.Sub(self.Mul(self.Sigmoid(self.Mul(x, 2.0)), 2.0), 1.0)

    def layer_norm(self, x: str, norm: nn.LayerNorm) -> str:
        def mean(values: str) -> str:
            return self.Div(self.ReduceSum(values, axes=[1]), float(len(norm.weight)))

        centred = self.Sub(x, mean(x))
        variance = self.Add(mean(self.Mul(centred, centred)), norm.eps)
        standardised = self.Mul(centred, self.Exp(self.Mul(self.Log(variance), -0.5)))
        return self.Add(self.Mul(standardised, norm.weight), norm.bias)

    def layer(self, x: str, layer: Any) -> str:
        match layer:
            case nn.Linear():
                return self.linear(x, layer.weight, layer.bias)
            case nn.Conv2d():
                sizes = {"kernel_shape": layer.kernel_size, "strides": layer.stride}
                return self.Conv(x, layer.weight, layer.bias, pads=[*layer.padding] * 2, **sizes)
            case nn.Sequential():
                return self.layers(x, layer)
            case nn.LayerNorm():
                return self.layer_norm(x, layer)
            case nn.ReLU():
                return self.relu(x)
            case nn.Tanh():
                return self.tanh(x)
            case nn.SiLU():
                return self.Mul(x, self.Sigmoid(x))
            case nn.LeakyReLU():
                return self.Add(self.relu(x), self.Mul(self.Clip(x, max=0.0), layer.negative_slope))
            case nn.ELU():
                return self.Add(self.relu(x), self.Sub(self.Exp(self.Clip(x, max=0.0)), 1.0))
        raise NetworkError(f"a model for Unity cannot have {type(layer).__name__}.")

    def layers(self, x: str, layers: Any) -> str:
        for each in layers:
            x = self.layer(x, each)
        return x


def export_for_unity(policy: Policy, path: str | os.PathLike[str]) -> dict[str, list[str]]:
    """Write a policy that is on the CPU, and return the names of its inputs and outputs."""
    require_extra("export", "exporting", "onnx")
    import onnx

    _check_exportable(policy)
    graph, memory = Graph(), (policy.trunk.state_shape or ())[1:]  # the actor's alone
    graph.output("version_number", float(MODEL_VERSION), [1])
    graph.output("memory_size", float(math.prod(memory) if memory else 0), [1])
    features = _features(graph, policy)
    masks = graph.input("action_masks", policy.head.n_logits) if policy.head.n_logits else None
    if memory:
        features, state = _remembered(graph, policy.trunk.memories[0], features)
    outputs = graph.layers(features, policy.actor)
    if policy.head.n_continuous:
        _controls(graph, policy, outputs)
    if masks:
        _choices(graph, policy, outputs, masks)
    if memory:
        graph.output("recurrent_out", state, ["batch", 1, math.prod(memory)])

    body = onnx.helper.make_graph(
        graph.nodes, "agent", graph.inputs, graph.outputs, graph.constants
    )
    model = onnx.helper.make_model(
        body,
        producer_name="samedevice",
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    onnx.checker.check_model(model, full_check=True)
    write_model(model, Path(path))
    return {"inputs": [x.name for x in graph.inputs], "outputs": [x.name for x in graph.outputs]}


def _check_exportable(policy: Policy) -> None:
    spec, actions = policy.spec, policy.spec.actions
    fields = spec.actor_observations.fields
    reasons = {
        "an encoder of your own": spec.custom_encoder,
        "an actor or a head of your own": any(
            not name.startswith("critic") for name in policy.own_layers()
        ),
        "frame_stack, since Unity stacks observations itself": spec.frame_stack > 1,
        "a camera whose space has no bounds": spec.cameras,
        "gSDE": spec.use_sde,
        "observations other than Boxes": not all(isinstance(f.space, spaces.Box) for f in fields),
        "choices that do not count from 0": actions.starts.any(),
    }
    for reason in (reason for reason, holds in reasons.items() if holds):
        raise NetworkError(f"a model for Unity cannot have {reason}. Plain ONNX can.")


def _features(graph: Graph, policy: Policy) -> str:
    spec, normaliser, fields = policy.spec, policy.normaliser, policy.spec.actor_observations.fields
    encoder: Any = getattr(policy.trunk.encoder, "actor", policy.trunk.encoder)
    assert isinstance(encoder, DefaultEncoder)
    # Unity's keys are the inputs' names already. Their order there is by number.
    names = {
        field.path: str(field.path[0]) if spec.behavior and field.path else f"obs_{index}"
        for index, field in enumerate(fields)
    }
    seen = {}
    for field in sorted(fields, key=lambda field: int(names[field.path].removeprefix("obs_"))):
        is_image = field.array != REAL
        shape = normaliser.images[field.array][1] if is_image else field.space.shape or (1,)
        seen[field.path] = graph.input(names[field.path], *shape)

    def standardised(field: Field) -> str:
        x = graph.reshaped(seen[field.path], field.columns.stop - field.columns.start)
        if not normaliser.standardise:
            return x
        x = graph.Mul(
            graph.Sub(x, normaliser.shift[field.columns]), normaliser.scale[field.columns]
        )
        limit = spec.clip_of(field)
        return x if limit == math.inf else graph.Clip(x, min=-limit, max=limit)

    parts, sets = [], [field for field in fields if field.path[:1] in zip(spec.buffers)]
    for field in (field for field in fields if field.array != REAL):
        scale = normaliser.image_scale[[*normaliser.images].index(field.array)]
        # Unity gives pixels from 0 to 1.
        pixels = graph.Mul(seen[field.path], scale * (255 if field.space.dtype == np.uint8 else 1))
        parts.append(_image(graph, encoder.images[field.array], pixels))  # type: ignore[arg-type]
    vectors = [standardised(f) for f in fields if f.array == REAL and f not in sets]
    own = [graph.joined(vectors)] if vectors else []
    each = zip(encoder.sets, map(standardised, sets), strict=True)
    return graph.joined([*parts, *own, *(_set(graph, part, rows, *own) for part, rows in each)])


def _image(graph: Graph, encoder: ImageEncoder, pixels: str) -> str:
    maps = graph.Transpose(graph.layers(pixels, encoder.convolutions), perm=[0, 2, 3, 1])
    features = graph.layer(graph.reshaped(maps, encoder.linear.in_features), encoder.linear)
    return graph.relu(features if encoder.norm is None else graph.layer(features, encoder.norm))


def _set(graph: Graph, encoder: BufferEncoder, flat: str, own: str | None = None) -> str:
    (rows, size), width = encoder.shape, encoder.width
    x = graph.reshaped(flat, rows, size)
    is_padding = graph.Less(graph.ReduceSum(graph.Mul(x, x), axes=[2]), LEAST_SQUARED_NORM)
    present = graph.Sub(1.0, graph.Cast(is_padding, to=FLOAT))
    hidden = graph.reshaped(graph.layer(graph.reshaped(x, size), encoder.row), rows, width)
    if own:
        hidden = graph.Add(hidden, graph.reshaped(graph.layer(own, encoder.own), 1, width))
    mixed = graph.layer(graph.reshaped(graph.relu(hidden), width), encoder.mix)
    features, scores = graph.relu(mixed), graph.Mul(graph.Sub(present, 1.0), FORBIDDEN)
    # One for each feature. Where all are 0, the rows are averaged.
    queries = torch.zeros(width, HEADS) if encoder.queries is None else encoder.queries
    by_feature = graph.linear(features, queries.T.repeat_interleave(width // HEADS, 0), None)
    scores = graph.Add(scores, graph.reshaped(by_feature, rows, width))
    weights = graph.Softmax(graph.reshaped(graph.Transpose(scores, perm=[0, 2, 1]), rows))
    weights = graph.Transpose(graph.reshaped(weights, width, rows), perm=[0, 2, 1])
    features = graph.Mul(graph.reshaped(features, rows, width), present)
    return graph.ReduceSum(graph.Mul(features, weights), axes=[1], keepdims=0)


def _remembered(graph: Graph, memory: Any, features: str) -> tuple[str, str]:
    """Return the recurrent layer's output and its next state, in which h comes before c."""
    size, ((from_input, from_hidden, input_bias, hidden_bias),) = (
        memory.rnn.hidden_size,
        memory.rnn.all_weights,
    )
    width = memory.parts * size
    state = graph.reshaped(graph.input("recurrent_in", 1, width), width)
    hidden = graph.columns(state, 0, size)
    sums = (
        graph.linear(features, from_input, input_bias),
        graph.linear(hidden, from_hidden, hidden_bias),
    )
    both = graph.Add(*sums)

    def gate(index: int, of: str = both) -> str:
        return graph.columns(of, index * size, (index + 1) * size)

    first, second = graph.Sigmoid(gate(0)), graph.Sigmoid(gate(1))
    if memory.parts == 1:  # a GRU, whose gates are reset and update
        new = graph.tanh(graph.Add(gate(2, sums[0]), graph.Mul(first, gate(2, sums[1]))))
        state = hidden = graph.Add(new, graph.Mul(second, graph.Sub(hidden, new)))
    else:  # an LSTM, whose first are input and forget
        kept = graph.Mul(second, graph.columns(state, size, width))
        cell = graph.Add(kept, graph.Mul(first, graph.tanh(gate(2))))
        hidden = graph.Mul(graph.Sigmoid(gate(3)), graph.tanh(cell))
        state = graph.joined([hidden, cell])
    return hidden, graph.reshaped(state, 1, width)


def _controls(graph: Graph, policy: Policy, outputs: str) -> None:
    head, codec = policy.head, policy.spec.actions
    start, size = head.n_logits, head.n_continuous
    drawn = mean = graph.columns(outputs, start, start + size)
    if head.kind == "squashed":
        low, high = LOG_STD_RANGE
        log_std = graph.Clip(graph.columns(outputs, start + size, head.width), min=low, max=high)
    else:
        log_std = head.log_std if head.learns_log_std else None
    if log_std is not None:
        drawn = graph.Add(mean, graph.Mul(graph.RandomNormalLike(mean), graph.Exp(log_std)))
    graph.output("continuous_action_output_shape", float(size), [1])
    for name, x in ("continuous_actions", drawn), ("deterministic_continuous_actions", mean):
        x = x if head.kind == "stochastic" else graph.tanh(x)
        x = graph.Clip(x, min=-1.0, max=1.0) if head.is_bounded else x
        graph.output(name, graph.Add(graph.Mul(x, codec.radius), codec.centre), ["batch", size])


def _choices(graph: Graph, policy: Policy, outputs: str, masks: str) -> None:
    codec = policy.spec.actions
    scores = graph.columns(outputs, 0, codec.mask_width)
    legal = graph.Sub(graph.Mul(scores, masks), graph.Mul(graph.Sub(1.0, masks), FORBIDDEN))
    spans = zip(codec.offsets, codec.offsets + codec.branches, strict=True)
    branches = [graph.columns(legal, *span) for span in spans]
    drawn = best = graph.joined([graph.ArgMax(each, axis=1) for each in branches])
    if policy.head.kind != "values":
        # As in ML-Agents' models. The floor is for the engine, which first runs a model on zeros.
        chances = [graph.Log(graph.Add(graph.Softmax(each, axis=1), 1e-30)) for each in branches]
        drawn = graph.joined([graph.Multinomial(each, dtype=INT64) for each in chances])
    graph.output(
        "discrete_action_output_shape", np.array([codec.branches], float), [1, len(branches)]
    )
    for name, x in ("discrete_actions", drawn), ("deterministic_discrete_actions", best):
        graph.output(name, x, ["batch", len(branches)], INT64)
