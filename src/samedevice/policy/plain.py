"""Which policies the NumPy kernels can run, and the views of their weights that they run on."""

import numpy as np
from torch import Tensor

from samedevice.kernels.dense import ACTIVATIONS, Dense, Layer
from samedevice.kernels.policy import PlainInputs, PlainPolicy, Trained
from samedevice.policy.layers import MLP
from samedevice.policy.network import Policy
from samedevice.policy.normaliser import CLIP


def plain_view(policy: Policy) -> PlainPolicy | None:
    """Call once the optimizer holds the weights, because it moves them into its own buffer."""
    spec = policy.spec
    if (
        policy.device.type != "cpu"
        or spec.custom_encoder
        or spec.memory
        or spec.observations.images
        or spec.activation not in ACTIVATIONS
        or spec.head == "squashed"
    ):
        return None
    normaliser = policy.normaliser
    inputs = PlainInputs(
        shift=_view(normaliser.shift),
        scale=_view(normaliser.scale),
        clip=CLIP if spec.norm_obs else None,
        offsets=_view(normaliser.offsets),
        categories=normaliser.categories,
    )
    critic = None if spec.critic_widths is None else _dense(policy.critic)
    log_std = None
    if policy.head.reals:
        log_std = Trained(_view(policy.head.log_std), _gradient_view(policy.head.log_std))
    return PlainPolicy(inputs, _dense(policy.actor), critic, spec.actions, log_std)


def _dense(mlp: MLP) -> Dense:
    layers = [Layer(*map(_view, layer)) for layer in mlp.layers]
    gradients = [Layer(*map(_gradient_view, layer)) for layer in mlp.layers]
    return Dense(layers, gradients, mlp.activation)


def _view(tensor: Tensor) -> np.ndarray:
    return tensor.detach().numpy()


def _gradient_view(parameter: Tensor) -> np.ndarray:
    """A target network, or a copy that only acts, has no gradients."""
    return np.empty(0, np.float32) if parameter.grad is None else _view(parameter.grad)
