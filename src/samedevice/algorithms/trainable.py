"""What learns by gradient steps: its optimizers, schedules, transforms, metrics and saved state."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from samedevice.config import Options
from samedevice.config.values import linear_schedule
from samedevice.data.parallel import DataParallelGroup
from samedevice.data.rollout import Batch, Rollout
from samedevice.placement import HOST, Request, download, fetch, load_weights, upload

OptionsT = TypeVar("OptionsT", bound=Options)
Hyperparameters = dict[str, Any]
"""On a GPU each float reaches the loss as a tensor, so that a CUDA graph follows its changes.
Any other value is a switch, and each combination of switches has a graph of its own."""
Loss = tuple[Tensor, Tensor | None]
"""The loss, and optionally a number for each row, such as its TD error."""

BETAS = (0.9, 0.999)
# For batches of tensors, the logged share of steps that end an episode.
ENDED = "ended"


@dataclass(frozen=True)
class Clock:
    """Where the run stands, before the rollout at hand."""

    steps: int
    total: int | None

    @property
    def progress(self) -> float:
        if not self.total:
            return 0.0
        # Steps past the end should still learn, which they would not at a rate of 0.
        return self.steps / self.total if self.steps < self.total else 0.99

    def read(self, schedule: float | str) -> float:
        if not isinstance(schedule, str):
            return schedule
        first, last, steps = linear_schedule(schedule)
        if steps is None:
            return first * (1.0 - self.progress)
        return first + (last - first) * self.steps / steps if self.steps < steps else last


class EpisodeLength:
    """How long episodes are, which the options that are "auto" follow."""

    SPAN = 1000

    def __init__(self, agents: int) -> None:
        self._agents, self._steps, self._ends = agents, 0.0, 0.0
        self.longest = self.latest = self.first = 0.0
        """Of the means over SPAN steps of each agent."""

    def add(self, batches: list[Batch], metrics: dict[str, float]) -> bool:
        """Count an iteration, and take ENDED out of its metrics. Return whether a span ended."""
        if ENDED in metrics:
            steps = sum(batch.steps for batch in batches)
            self._steps, self._ends = self._steps + steps, self._ends + steps * metrics.pop(ENDED)
        else:
            has_padding = any(batch.present is not None for batch in batches)
            ended = [b.unpadded(b.ended) if has_padding else b.starts[1:] for b in batches]
            flags = np.concatenate(ended, axis=None)
            self._steps, self._ends = self._steps + len(flags), self._ends + np.count_nonzero(flags)
        if self._steps < self.SPAN * self._agents:
            return False
        self.latest = self._steps / float(self._ends + self._agents)  # some are under way
        self.first = self.first or self.latest
        self.longest, self._steps, self._ends = max(self.longest, self.latest), 0.0, 0.0
        return True

    def state(self) -> list[float]:
        return [self.longest, self._steps, self._ends, self.latest, self.first]

    def restore(self, state: list[float]) -> None:
        self.longest, self._steps, self._ends, self.latest, self.first = map(float, state)


class Adam:
    """`torch.optim.Adam(fused=True)`, whose first use would cost a second and 70 MiB.

    As there, a parameter without a gradient does not move. The learning rate is an argument of
    each step, so no restored state can bring an old one back.
    """

    def __init__(self, modules: Iterable[nn.Module], *, eps: float) -> None:
        self.parameters = dict(nn.ModuleList(modules).named_parameters())
        self.eps, self._one = eps, next(iter(self.parameters.values()), torch.ones(())).new_ones(())
        self.moments: dict[str, tuple[Tensor, ...]] = {}
        """For each parameter that has had a gradient: its two moments and its count of steps."""
        self._stepped: tuple[str, ...] = ()

    def moments_of(self, name: str) -> tuple[Tensor, ...]:
        if name not in self.moments:
            like = self.parameters[name]
            self.moments[name] = torch.zeros_like(like), torch.zeros_like(like), like.new_zeros(())
        return self.moments[name]

    @torch.no_grad()
    def step(self, learning_rate: Any, max_grad_norm: Any) -> None:
        names = tuple(name for name, p in self.parameters.items() if p.grad is not None)
        if not names:
            return
        if names != self._stepped:
            self._stepped = names
            rows = [(self.parameters[name], *self.moments_of(name)) for name in names]
            self._columns = list(zip(*rows, strict=True))
        # The parameters themselves and not their memory, since cuDNN moves a recurrent layer's.
        weights, means, squares, counts = self._columns
        gradients = [parameter.grad for parameter in weights]
        excess = None
        if max_grad_norm is not None:
            norm = torch.linalg.vector_norm(torch._utils._flatten_dense_tensors(gradients))
            excess = norm.div_(max_grad_norm).clamp_(min=1.0)
        if not isinstance(learning_rate, Tensor):  # rounded as a GPU gets it, so that the two agree
            learning_rate = float(np.float32(learning_rate))
        torch._foreach_add_(counts, self._one, alpha=1.0)  # a Python 1 takes three times as long
        torch._fused_adam_(
            *(weights, gradients, means, squares, [], counts),
            lr=learning_rate,
            beta1=BETAS[0],
            beta2=BETAS[1],
            weight_decay=0.0,
            eps=self.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=excess,  # which divides the gradients, and so clips them
        )

    def state(self) -> dict[str, list[np.ndarray]]:
        arrays = download({(k, i): t for k, ts in self.moments.items() for i, t in enumerate(ts)})
        return {name: [arrays[name, index] for index in range(3)] for name in self.moments}

    def restore(self, state: dict[str, list[np.ndarray]]) -> None:
        for name, arrays in state.items():
            saved = upload(dict(enumerate(arrays)), self.parameters[name].device)
            for tensor, values in zip(self.moments_of(name), saved.values(), strict=True):
                tensor.copy_(values.view_as(tensor))


class Transform:
    """Changes what an algorithm learns from. One that learns itself is also a `Trainable`."""

    adds_loss = False
    replaces_loss = False
    """Whether the policy learns from this loss alone, and not from what it plays."""

    def begin_iteration(self, clock: Clock) -> None:
        """Called before the iteration's first rollout is collected."""

    def revise_batch(self, batch: Batch, clock: Clock) -> Batch:
        """Called with each batch of the transform's own policy group."""
        return batch

    def revise_rollout(self, rollout: Rollout, clock: Clock) -> Rollout:
        """Called with each rollout after that, before the algorithms see their batches of it."""
        return rollout

    def end_iteration(self, clock: Clock) -> dict[str, float]:
        """Return the iteration's metrics."""
        return {}

    # The rest takes part in each of the algorithm's gradient steps, and has to be capturable.

    def extra_hyperparameters(self, clock: Clock) -> Hyperparameters:
        return {}

    def extra_request(self, sample: Any) -> Request:
        return {}

    def revise_rewards(self, batch: dict[str, Any], hyper: Hyperparameters) -> Tensor:
        """Return the [B] rewards of a minibatch from replay."""
        return batch["rewards"]

    def revise_loss(self, loss: Tensor, batch: dict[str, Any], hyper: Hyperparameters) -> Tensor:
        """Called only while `adds_loss` is true."""
        return loss


class Trainable(Generic[OptionsT]):
    """Networks, named optimizers and a loss: an algorithm, a central critic or a discriminator."""

    adam_eps: ClassVar[float] = 1e-8
    capturable: ClassVar[bool] = False
    """Whether `loss` depends on nothing but its arguments and the networks, and never waits for the
    device, so that it can be replayed as a CUDA graph. A subclass has to declare it anew."""

    def __init__(self, options: OptionsT, rng: np.random.Generator) -> None:
        self.options, self.rng = options, rng
        self.networks = nn.ModuleDict()
        self.device, self.group, self.shard_weight = HOST, DataParallelGroup(), 1.0
        self.transforms: list[Transform] = []
        self.accelerator: Callable[[Sequence[Any], Hyperparameters], Iterator[Any]] | None = None
        """What stands in for the eager `gradient_steps`, if anything."""
        self.graphs: Callable[..., Any] | None = None
        self._totals: dict[tuple[str, ...], tuple[Tensor, Tensor]] = {}
        self._samples: dict[tuple[str, ...], list[Sequence[float]]] = defaultdict(list)
        self._numbers: dict[str, float] = {}

    def trained(self) -> list[nn.Module]:
        return [self.networks]

    def optimized(self) -> dict[str, list[nn.Module]]:
        """Name each optimizer, and the modules that it trains."""
        return {"main": self.trained()}

    def prepare(self) -> None:
        """Called once the networks are on `self.device`."""
        self.optimizers = {k: Adam(each, eps=self.adam_eps) for k, each in self.optimized().items()}

    def set_options(self, options: OptionsT) -> None:
        """Called between iterations. Raise, before changing anything, to refuse them."""
        self.options = options

    def learning_rate(self, clock: Clock) -> float:
        rate = self._numbers["learning_rate"] = clock.read(self.options.learning_rate)
        return rate

    def hyperparameters(self, clock: Clock) -> Hyperparameters:
        """All that a gradient step needs to know of the options."""
        rate, max_grad_norm = self.learning_rate(clock), self.options.max_grad_norm
        hyper = {"learning_rate": rate, "max_grad_norm": max_grad_norm}
        for transform in self.transforms:
            hyper |= transform.extra_hyperparameters(clock)
        return hyper

    def request(self, sample: Any) -> Request:
        """What to fetch for a minibatch that was chosen on the host."""
        return sample.request()

    def add_targets(self, batch: dict[str, Any], hyper: Hyperparameters) -> None:
        """Add to a fetched minibatch what is computed before the loss, in eval mode."""

    def learning(self) -> AbstractContextManager[None]:
        """The networks' mode for the loss and its gradient."""
        return nullcontext()

    def loss(self, batch: dict[str, Any], hyper: Hyperparameters) -> Loss:
        """The loss of a fetched minibatch."""
        raise NotImplementedError(f"{type(self).__name__} has no loss for `gradient_steps`")

    def gradient_steps(self, samples: Sequence[Any], hyper: Hyperparameters) -> Iterator[Any]:
        """Step on each sample in turn, and yield its rows' numbers, which the next overwrites."""
        if self.accelerator:
            return self.accelerator(samples, hyper)
        batches = fetch(self.requests(samples, hyper), self.device)
        return (self.optimize(b, hyper, s.weight) for b, s in zip(batches, samples, strict=True))

    def call_graphed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that never waits, as a CUDA graph while its arguments are the same.

        All else that it reads has to be tensors that stay where they are.
        """
        return self.graphs(function, *arguments) if self.graphs else function(*arguments)

    def requests(self, samples: Sequence[Any], hyper: Hyperparameters) -> list[Request]:
        """On a GPU the hyperparameters cross with each minibatch, so none can be stale."""
        requests = [self.request(sample) for sample in samples]
        for request, sample in zip(requests, samples, strict=True):
            for transform in self.transforms:
                request |= transform.extra_request(sample)
        if self.device.type != "cuda":
            return requests
        floats = {k: np.array(v, np.float32) for k, v in hyper.items() if isinstance(v, float)}
        return [request | {"hyper": floats} for request in requests]

    def optimize(self, batch: dict[str, Any], hyper: Hyperparameters, weight: float = 1.0) -> Any:
        """One gradient step on a fetched minibatch. This is what a CUDA graph captures."""
        hyper = hyper | batch.pop("hyper", {})
        self.add_targets(batch, hyper)
        with self.learning():
            loss, per_row = self.loss(batch, hyper)
            for transform in self.transforms:
                loss = transform.revise_loss(loss, batch, hyper) if transform.adds_loss else loss
            self.minimize(loss, self.optimizers.values(), hyper, weight)
        return per_row

    def descend(self, loss: Tensor, clock: Clock, *optimizers: str) -> None:
        """Take one eager gradient step, with the named optimizers or else with all."""
        chosen = [self.optimizers[name] for name in optimizers or self.optimizers]
        self.minimize(loss, chosen, self.hyperparameters(clock), self.shard_weight)

    def minimize(
        self, loss: Tensor, optimizers: Iterable[Adam], hyper: Hyperparameters, weight: float = 1.0
    ) -> None:
        parameters = [p for optimizer in optimizers for p in optimizer.parameters.values()]
        for parameter in parameters:
            parameter.grad = None
        if loss.requires_grad:  # it does not if everything in it is frozen
            # Handing a small graph to the GPU's autograd thread takes longer than running it.
            with torch.autograd.set_multithreading_enabled(False):
                loss.backward()
            if self.group.size > 1:
                self.group.average_gradients([p for p in parameters if p.requires_grad], weight)
        for optimizer in optimizers:
            optimizer.step(hyper["learning_rate"], hyper["max_grad_norm"])

    def log(self, **metrics: Tensor | float) -> None:
        """Report numbers, or tensors, which are averaged over the iteration on their device."""
        tensors = {}
        for name, value in metrics.items():
            if isinstance(value, Tensor):
                tensors[name] = value.mean() if value.dim() else value
            else:
                self._numbers[name] = value
        if not tensors:
            return
        names, values = tuple(tensors), tensors.values()
        if all(value.is_cpu for value in values):  # where reading a number costs no wait
            self._samples[names].append([value.item() for value in values])
            return
        if names not in self._totals:  # the sums and then their count, and a 1 to count with
            one = torch.ones((), dtype=torch.float32, device=self.device)
            self._totals[names] = one.new_zeros(len(names) + 1), one
        totals, one = self._totals[names]
        totals.add_(torch.stack([*values, one]).detach())

    def log_samples(self, names: tuple[str, ...], values: Sequence[float]) -> None:
        """Report numbers from a kernel, which are averaged as tensors would be."""
        self._samples[names].append(values)

    def take_metrics(self) -> dict[str, float]:
        """Return what was logged since the last call. The tensors cross in one copy."""
        logged = [(k, [*map(sum, zip(*v, strict=True)), len(v)]) for k, v in self._samples.items()]
        if self._totals:
            totals = {names: tensor for names, (tensor, _) in self._totals.items()}
            logged += [(names, array.tolist()) for names, array in download(totals).items()]
            torch._foreach_zero_(list(totals.values()))
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for names, (*values, count) in logged:
            for name, value in zip(names, values, strict=True) if count else ():
                sums[name] += value, count
        means = {name: float(total / count) for name, (total, count) in sums.items()}
        if self.group.size > 1 and (order := sorted(means)):
            shared = upload({"": np.array([means[k] for k in order], np.float32)}, self.device)[""]
            self.group.average([shared])
            means |= zip(order, shared.tolist(), strict=True)
        metrics, self._numbers = means | self._numbers, {}
        self._samples.clear()
        return metrics

    def state(self) -> dict[str, Any]:
        """All that a resumed run needs apart from the policy, as JSON values and NumPy arrays."""
        return {
            "networks": download(self.networks.state_dict()),
            "optimizers": {name: each.state() for name, each in self.optimizers.items()},
            "rng": self.rng.bit_generator.state,
        }

    def restore(self, state: dict[str, Any]) -> None:
        load_weights(self.networks, state["networks"], self.device)
        for name, optimizer in self.optimizers.items():
            optimizer.restore(state["optimizers"][name])
        self.rng.bit_generator.state = state["rng"]
