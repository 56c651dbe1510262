"""Acting as a graph, from arrays to arrays."""

import copy
import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch

from samedevice.accelerate import graphs
from samedevice.accelerate.capturing import ACTING
from samedevice.accelerate.fingerprints import Fingerprint
from samedevice.accelerate.trial import verdict
from samedevice.config import Options
from samedevice.envs.spaces.nested import Arrays
from samedevice.errors import warn
from samedevice.nn.policy import AnyPolicy, Policy
from samedevice.placement import download, seeded_torch, upload
from samedevice.placement.transfer import StagingBuffer


class Actor(NamedTuple):
    """Write into `inputs` and call `run`, which may overwrite what it returned last time."""

    inputs: Arrays
    run: Callable[[], Arrays]


def act(policy: Policy, inputs: Arrays, estimates: bool = False) -> Arrays:
    """Call the policy eagerly, with one upload and one download."""
    # Not inference mode: a tensor that a user's encoder keeps could then never train.
    with torch.no_grad():
        return download(policy(upload(inputs, policy.device), estimates))


def acting_options(policy: AnyPolicy, fused: bool) -> Options:
    """For acting outside training. A capture on a GPU could disturb the caller's work there."""
    return Options(fused=fused and policy.device.type == "cpu")


class ActorAccelerator:
    """Makes a policy's actors, and makes them anew once it has been changed."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._watch = policy, partial(Fingerprint, policy, learns=False)
        self._actors: dict[Hashable, Actor] = {}
        self.lock = threading.RLock()
        """For a caller whose threads share it, as all calls share its arrays."""
        self._chosen_for: Any = None
        self._seen = self._watch()

    def __reduce__(self) -> Any:
        """A graph knows addresses, which would be wrong for a copy."""
        return ActorAccelerator, (self._policy,)

    def refresh(self, options: Options) -> None:
        self._options, settings = options, (options.fused, options.deterministic)
        if settings != self._chosen_for or self._seen.change():
            self._actors, self._chosen_for, self._seen = {}, settings, self._watch()

    def forget(self) -> None:
        """For when the inputs' shapes have changed."""
        self._actors = {}

    def actor(self, inputs: Arrays, estimates: bool = False) -> Actor:
        """What does `Policy.forward`. On the CPU it reads these very arrays."""
        if (key := (estimates, *inputs)) not in self._actors:
            policy = self._policy
            if verdict(policy, self._options, self._seen).obstacle:
                actor = Actor(inputs, partial(graphs.eagerly, act, policy, inputs, estimates))
            else:
                build = _on_gpu if policy.device.type == "cuda" else _on_cpu
                with seeded_torch(0, policy.device):  # its draws must not count among the run's
                    actor, graph = build(policy, inputs, estimates, self._watch)
                if graph.failure:
                    warn(f"acting goes on eagerly, since it {graph.failure}.")
            self._actors[key] = actor
        return self._actors[key]

    def act(self, inputs: Arrays, fused: bool) -> Arrays:
        """One call by itself, for a policy that may have been changed since the last."""
        if fused != self._chosen_for or self._seen.change():
            self.refresh(acting_options(self._policy, fused))
            self._chosen_for = fused
        own, run = self._actors.get((False, *inputs)) or self.actor(copy.deepcopy(inputs))
        for name, array in inputs.items():
            own[name][...] = array
        return run()


def _on_gpu(policy: Policy, example: Arrays, estimates: bool, watch: Any) -> tuple[Actor, Any]:
    """Both copies are nodes of the graph, so a step is one launch and one wait."""
    buffer = StagingBuffer(example, policy.device)

    @torch.no_grad()
    def round_trip() -> None:
        buffer.download(policy(buffer.upload(), estimates))

    def run() -> Arrays:
        graph()
        buffer.wait()
        return buffer.outputs

    graph = graphs.graph_on(policy.device, round_trip, watch, ACTING)
    for _ in range(graphs.WARM_UP_CALLS + 1):  # acting changes nothing, so it is captured at once
        run()
    return Actor(buffer.inputs, run), graph


def _on_cpu(policy: Policy, inputs: Arrays, estimates: bool, watch: Any) -> tuple[Actor, Any]:
    with torch.inference_mode(False), torch.no_grad():
        call = partial(policy, upload(inputs, policy.device), estimates)
        graph: Any = graphs.graph_on(policy.device, call, watch)
        results = download(graph())
    if graph.failure:
        return Actor(inputs, partial(act, policy, inputs, estimates)), graph
    replay = graph.captured.run

    def run() -> Arrays:
        replay(1)
        return results

    return Actor(inputs, run), graph
