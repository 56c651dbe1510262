"""Which policies the kernels can run, and the views of their weights that they run on."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from samedevice.envs.actions import GUMBEL, NORMAL, ActionCodec
from samedevice.envs.spaces import Arrays
from samedevice.kernels.arrays import ACTIVATIONS, NO_REALS, Model, Steps, as_rows
from samedevice.policy.layers import MLP, flatten
from samedevice.policy.network import Policy
from samedevice.policy.normaliser import CLIP


def obstacle(policy: Policy) -> str | None:
    """Return why the kernels cannot run a policy, if they cannot."""
    spec = policy.spec
    reasons = {
        f"on {policy.device.type}": policy.device.type != "cpu",
        "for a custom encoder": spec.custom_encoder,
        "for memory": spec.memory,
        "for images": spec.observations.images,
        f"for {spec.activation}": spec.activation not in ACTIVATIONS,
        "for SAC's discrete actions": spec.head == "squashed" and spec.actions.branches,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def kernels(name: str) -> ModuleType:
    """Imported late, because numba costs a second and 100 MiB that other runs do not need."""
    return import_module(f"samedevice.kernels.{name}")


def plain_view(policy: Policy) -> Model | None:
    """Call once the optimizer holds the weights, because it moves them into its own buffer."""
    if obstacle(policy):
        return None
    spec, weights, first = policy.spec, buffer_of(policy), next(policy.parameters())
    return Model(
        weights=weights,
        gradients=NO_REALS.ravel() if first.grad is None else _whole_buffer(first.grad),
        actor=layer_table(policy.actor),
        critic=layer_table(None if spec.critic_widths is None else policy.critic),
        log_std=int(policy.head.log_std.storage_offset())
        if hasattr(policy.head, "log_std")
        else -1,
        is_tanh=spec.activation == "tanh",
        branches=np.cumsum([0, *spec.actions.branches], dtype=np.int64),
        shift=policy.normaliser.shift.numpy(),
        scale=policy.normaliser.scale.numpy(),
        clip=np.float32(CLIP if spec.norm_obs else np.inf),
        categories=np.cumsum([0, *spec.observations.category_counts], dtype=np.int64),
    )


def buffer_of(network: nn.Module) -> np.ndarray:
    """Return the one buffer that holds a network's weights, moving them there if need be."""
    parameters = list(network.parameters())
    if len({each.untyped_storage().data_ptr() for each in parameters}) > 1:
        flatten(parameters)
    return _whole_buffer(parameters[0])


def layer_table(mlp: MLP | None) -> np.ndarray:
    rows = [(weight.storage_offset(), *weight.shape) for weight, _ in (mlp.layers if mlp else ())]
    return np.array(rows, np.int64).reshape(-1, 3)


def _whole_buffer(view: Tensor | nn.Parameter) -> np.ndarray:
    size = view.untyped_storage().nbytes() // torch.float32.itemsize
    return view.detach().as_strided((size,), (1,), 0).numpy()


class PlainActor:
    """Fills in actions, a step of all rows at a time, from arrays that hold every step."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._act: Callable[..., None] | None = None

    def begin(self, arrays: Arrays, rows: int) -> Callable[[int], None]:
        """Return what fills in a step's actions.

        `arrays` are [steps, rows, ...]: observations, masks, noise, and room for actions.
        """
        noise = tuple(as_rows(arrays[k], 2) if k in arrays else NO_REALS for k in (GUMBEL, NORMAL))
        self.outputs = np.empty((max(map(len, noise)), self._model.actor[-1, 2]), np.float32)
        given = self._model, Steps.of(arrays, 2), noise, self.outputs, rows
        self._act = self._act or kernels("compiling").direct(kernels("acting").act, *given, 0)
        return partial(self._act, *given)

    def greedy(self, now: Arrays, codec: ActionCodec) -> Arrays:
        """Return the best action for one row."""
        actions = codec.allocate(1)
        widths = {GUMBEL: codec.mask_width, NORMAL: codec.real_width}
        noise = {name: np.zeros((1, width), np.float32) for name, width in widths.items() if width}
        self.begin({name: array[None] for name, array in (now | noise | actions).items()}, 1)(0)
        return actions

    def values(self, observations: Arrays, axes: int) -> np.ndarray:
        """The critic's values, in a row, for arrays whose first `axes` axes count the rows."""
        steps = Steps.of(observations, axes)
        return kernels("acting").values(self._model, steps, max(map(len, steps)))[:, 0]
