"""Building a stored agent's algorithms again, for its own layers and for its values."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from samedevice.algorithms.base import Algorithm
from samedevice.envs.spaces.nested import Arrays
from samedevice.errors import RunError
from samedevice.learn.learner import options_of, require_same_layers
from samedevice.nn.policy import AnyPolicy
from samedevice.placement import HOST, building_on_host, load_weights
from samedevice.runs.checkpoint import Manifest, class_name
from samedevice.runs.migration import upgrade_networks, upgrade_options
from samedevice.training.agent_extras import StoredExtras, online_networks
from samedevice.training.built_in import BUILT_IN

NO_CRITICS = (
    "this agent was stored without its critics. If its run can be resumed, sd.resume(run).agent "
    "has them."
)


def needs_algorithm(manifest: Manifest) -> bool:
    """Whether the stock policy is not enough to act and to give values."""
    members = manifest.policy.members
    return any(m.own_layers or m.own_values or m.head != "stochastic" for m in members)


def descendants(parent: Any) -> Iterator[Any]:
    for child in parent.__subclasses__():
        yield child
        yield from descendants(child)


def named_alike(names: Collection[str], wanted: str | None) -> list[str]:
    """That very name, or else the class's in any module: its file may have been a script then."""
    if wanted and wanted in names:
        return [wanted]
    return [k for k in names if not wanted or k.partition(":")[2] == wanted.partition(":")[2]]


def stored_algorithm(manifest: Manifest) -> type[Algorithm]:
    """Look among the classes that are already imported, since a run may not import any."""
    name, wanted = manifest.algorithm, manifest.algorithm_class
    # Of a class that a notebook has defined twice, the later one counts.
    every = descendants(Algorithm) if wanted else [each.algorithm for each in BUILT_IN.values()]
    found = {class_name(each): each for each in every if getattr(each, "name", None) == name}
    if len(alike := named_alike(found, wanted)) != 1:
        raise RunError(
            f"its algorithm {wanted or name!r:.200} is {'ambiguous' if alike else 'not imported'}. "
            "Import it before sd.load, or pass its trainer's class as trainer_type."
        )
    return found[alike[0]]


def build_algorithms(
    kind: type[Algorithm],
    policy: AnyPolicy,
    manifest: Manifest,
    require_weights: Callable[[int], None] | None = None,
) -> list[Algorithm]:
    """They give the policy their own layers. `require_weights` refuses sizes that are forged."""
    options = kind.options_type.parse(upgrade_options(kind.options_type, manifest.plain_options))
    algorithms = []
    for member in policy.members:
        own = options_of(member.spec, options)
        if require_weights:
            require_weights(own.least_parameters()["net_arch"])
        with building_on_host(seed=0):
            algorithms.append(kind(member, own, 1, np.random.default_rng(0)))
        require_same_layers(member, kind)
    return algorithms


def restore_algorithms(extras: StoredExtras, algorithms: list[Algorithm], weights: Arrays) -> None:
    """Give the policy its `weights`, and the algorithms the networks that `extras` has."""
    load_weights(extras.policy, weights, HOST)
    networks = online_networks(algorithms)
    stored = upgrade_networks(extras.networks(), extras.manifest().algorithm)
    shapes = {name: tuple(tensor.shape) for name, tensor in networks.state_dict().items()}
    if any(name not in stored for name in shapes):
        extras.why_no_values = NO_CRITICS
    elif any(stored[name].shape != shape for name, shape in shapes.items()):
        extras.why_no_values = "the stored critics are not those that the algorithm now builds."
    else:
        load_weights(networks, {name: stored[name] for name in shapes}, HOST)
        extras.algorithms = algorithms
    for algorithm in algorithms:
        algorithm.follow_layers()
        algorithm.copy_to_targets()
