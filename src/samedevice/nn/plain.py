"""Which policies the kernels can run, and the views of their weights that they run on."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import accumulate
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from samedevice.envs.actions import GUMBEL, NORMAL, ActionCodec
from samedevice.envs.spaces import Arrays
from samedevice.kernels.arrays import ACTIVATIONS, NO_REALS, Model, Net, Reader, Steps, as_rows
from samedevice.nn.layers import MLP, flatten
from samedevice.nn.network import Policy
from samedevice.nn.normaliser import CLIP

APPRAISED_AT_ONCE = 256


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
    spec, normaliser, head = policy.spec, policy.normaliser, policy.head
    gather(policy)
    actor = net_of(policy.actor)
    return Model(
        reader=Reader(
            shift=normaliser.shift.numpy(),
            scale=normaliser.scale.numpy(),
            clip=np.float32(CLIP if spec.norm_obs else np.inf),
            categories=np.cumsum([0, *spec.observations.category_counts], dtype=np.int64),
        ),
        actor=actor,
        critic=actor._replace(stages=actor.stages[:0], depth=0)
        if spec.critic_widths is None
        else net_of(policy.critic),
        log_std=int(head.log_std.storage_offset()) if hasattr(head, "log_std") else -1,
        branches=np.cumsum([0, *spec.actions.branches], dtype=np.int64),
    )


def gather(network: nn.Module) -> None:
    """Move a network's weights into one buffer, unless they are in one."""
    parameters = list(network.parameters())
    if len({each.untyped_storage().data_ptr() for each in parameters}) > 1:
        flatten(parameters)


def net_of(mlp: MLP) -> Net:
    matrices = [weight for weight, _ in mlp.layers]
    starts = [*(weight.storage_offset() for weight in matrices), -1]
    widths = [*(len(weight) for weight in matrices), matrices[-1].shape[1]]
    stages = np.array([*zip(starts, widths, accumulate(widths, initial=0), strict=False)], np.int64)
    gradients = NO_REALS.ravel() if matrices[0].grad is None else _whole_buffer(matrices[0].grad)
    weights = _whole_buffer(matrices[0])
    return Net(weights, gradients, stages, len(matrices), mlp.activation == "tanh")


def _whole_buffer(view: Tensor | nn.Parameter) -> np.ndarray:
    size = view.untyped_storage().nbytes() // torch.float32.itemsize
    return view.detach().as_strided((size,), (1,), 0).numpy()


class PlainActor:
    """Fills in actions, a step of all rows at a time, from arrays that hold every step."""

    def __init__(self, model: Model, rows: int) -> None:
        self._rows = rows
        self._model = model._replace(
            actor=model.actor.with_room(rows), critic=model.critic.with_room(APPRAISED_AT_ONCE)
        )
        self._act: Callable[..., None] | None = None

    def begin(self, arrays: Arrays) -> Callable[[int], None]:
        """Return what fills in a step's actions.

        `arrays` are [steps, rows, ...]: observations, masks, noise, and room for actions.
        """
        noise = tuple(as_rows(arrays[k], 2) if k in arrays else NO_REALS for k in (GUMBEL, NORMAL))
        rows = np.arange(max(map(len, noise))).reshape(-1, self._rows)
        self.outputs = np.empty((rows.size, self._model.actor.stages[-1, 1]), np.float32)
        given = self._model, Steps.of(arrays, 2), noise, self.outputs, rows
        self._act = self._act or kernels("compiling").direct(kernels("acting").act, *given, 0)
        return partial(self._act, *given)

    def greedy(self, now: Arrays, codec: ActionCodec) -> Arrays:
        """Return the best action for one row."""
        actions = codec.allocate(1)
        widths = {GUMBEL: codec.mask_width, NORMAL: codec.real_width}
        noise = {name: np.zeros((1, width), np.float32) for name, width in widths.items() if width}
        self.begin({name: array[None] for name, array in (now | noise | actions).items()})(0)
        return actions

    def values(self, observations: Arrays, axes: int) -> np.ndarray:
        """The critic's values, in a row, for arrays whose first `axes` axes count the rows."""
        steps = Steps.of(observations, axes)
        values = np.empty(max(map(len, steps)), np.float32)
        kernels("acting").appraise(self._model, steps, np.arange(len(values)), values)
        return values
