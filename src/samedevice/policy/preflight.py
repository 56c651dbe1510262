"""A trial of a user's encoder on the CPU, which stops what would fail or not train elsewhere."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_leaves

from samedevice.errors import NetworkError, warn
from samedevice.findings import audit
from samedevice.findings.causes import Cause
from samedevice.policy.device_trace import DeviceTrace, user_line


def try_encoder(
    factory: Callable[..., nn.Module], space: spaces.Space, sample: Any
) -> tuple[nn.Module, list[int]]:
    """Build the encoder and run it on `sample`. Return it and the width of each of its outputs."""
    if isinstance(factory, nn.Module) or not callable(factory):
        raise NetworkError(
            "encoder takes a class or a function, which is called with the observation space, "
            f"but got an instance of {type(factory).__name__}."
        )
    with _parameter_births() as births, DeviceTrace(follow=False):
        module = factory(space)
    if not isinstance(module, nn.Module):
        raise NetworkError(f"the encoder must be an nn.Module, not a {type(module).__name__}.")
    module.eval()
    _refuse_hidden_layers(module, births)
    _adopt_loose_tensors(module)

    trace = DeviceTrace(follow=True)
    trace.place([*tree_leaves(sample), *module.parameters(), *module.buffers()])
    with _parameter_births(in_forward=True), trace:
        features = module(sample)
    streams = _streams(features, rows=len(tree_leaves(sample)[0]))
    trace.require_placed(streams)
    _warn_of_idle_parameters(module, streams)
    with torch.no_grad():
        module(sample)  # drops any graph that it keeps, which would prevent a deep copy
    return module, [stream[0].numel() for stream in streams]


@contextmanager
def _parameter_births(*, in_forward: bool = False) -> Iterator[list[tuple[nn.Module, str]]]:
    """Record each layer that gets a parameter, with the user's line that built it."""
    births = []
    thread = threading.get_ident()

    def record(layer: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if threading.get_ident() != thread:
            return
        births.append((layer, user_line(sys._getframe(1))))
        if in_forward:
            raise NetworkError(
                f"a layer ({type(layer).__name__}) is built in forward, where it is neither "
                f"trained nor moved to the device.\n{births[-1][1]}\nBuild it in __init__. If "
                "its input width is not known there, use nn.LazyLinear."
            )

    with register_module_parameter_registration_hook(record):
        yield births


def _refuse_hidden_layers(module: nn.Module, births: list[tuple[nn.Module, str]]) -> None:
    for finding in audit(module):
        if finding.kind == Cause.MODULE_IN_PLAIN_CONTAINER.kind:
            registered = set(module.modules())
            line = next((line for layer, line in births if layer not in registered), "")
            raise NetworkError(f"{finding.message}.\n{line}\n{finding.help}")


def _adopt_loose_tensors(module: nn.Module) -> None:
    """Make plain tensor attributes buffers, so that they move and are saved with the network."""
    for path, layer in module.named_modules(prefix=type(module).__name__):
        for name, value in list(vars(layer).items()):
            # Weight and spectral normalisation keep a derived tensor, made anew on each call.
            is_derived = hasattr(layer, f"{name}_v")
            if isinstance(value, Tensor) and not is_derived:
                warn(
                    f"{path}.{name} is an unregistered tensor. It is treated as a buffer: moved "
                    "and saved, but not trained. Use register_buffer, or nn.Parameter to train it."
                )
                delattr(layer, name)
                layer.register_buffer(name, value.detach())


def _streams(features: Any, rows: int) -> list[Tensor]:
    streams = list(features) if isinstance(features, tuple | list) else [features]
    if len(streams) not in (1, 2) or not all(isinstance(stream, Tensor) for stream in streams):
        raise NetworkError(
            "the encoder must return a tensor of features, or a pair of them for the policy and "
            f"the value, but returned {features!r:.80}."
        )
    for stream in streams:
        if stream.dim() < 2 or len(stream) != rows or stream.dtype != torch.float32:
            raise NetworkError(
                f"for {rows} observations the encoder must return float32 features of shape "
                f"[{rows}, width], but returned {stream.dtype} of shape {list(stream.shape)}."
            )
    return streams


def _warn_of_idle_parameters(module: nn.Module, streams: list[Tensor]) -> None:
    trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
    total = torch.stack([stream.sum() for stream in streams]).sum()
    idle = list(trainable)
    if trainable and total.requires_grad:
        gradients = torch.autograd.grad(total, list(trainable.values()), allow_unused=True)
        idle = [name for name, gradient in zip(idle, gradients, strict=True) if gradient is None]
    if idle:
        warn(
            f"{type(module).__name__} has parameters that get no gradient and will not be "
            f"trained: {', '.join(idle)}. If that is meant, set requires_grad=False on them."
        )
