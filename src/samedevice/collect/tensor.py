"""Acting in an environment whose tensors are on the policy's GPU, so that rollouts stay there."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samedevice.accelerate.rollouts import RolloutAccelerator
from samedevice.collect.base import LocalCollector, Summary
from samedevice.collect.estimates import log_probs_of, values_of
from samedevice.collect.lockstep import LockstepCollector
from samedevice.config import Options
from samedevice.data.rollout import Batch, Rollout, Sampling
from samedevice.envs.base import VecEnv
from samedevice.envs.spaces.actions import CHOICES, CONTROLS, GUMBEL, NORMAL
from samedevice.envs.spaces.masks import MASK
from samedevice.envs.spaces.nested import Path
from samedevice.envs.tensor.codec import DIVERGED, Tensors
from samedevice.envs.tensor.conventions import TensorEnv
from samedevice.envs.tensor.outputs import INFO, Outputs
from samedevice.envs.tensor.steps import TensorSteps
from samedevice.errors import warn
from samedevice.nn.distributions import OVERWHELMING, SDE_NOISE
from samedevice.nn.memory import STATE
from samedevice.nn.policy import FEATURES, AnyPolicy, Policy
from samedevice.placement import copy_all, device_generator, resolve, users_settings

# Beside DQN's noise: 1 where a step uses the last one's again.
REPEATS = "repeats"

Results = dict[str, Tensors]
"""[N, ...] tensors of one step, by the group of columns that they go to."""


def stays_on_device(env: TensorEnv, algorithm: type, options: Options) -> bool:
    """Whether a run's rollouts stay on its environment's GPU. A warning says why not."""
    if env.device.type != "cpu":
        if not (obstacle := _obstacle(env.device, algorithm, options)):
            return True
        warn(f"{env.name} is on {env.device}, but each step crosses to the host: {obstacle}.")
    return False


def _obstacle(device: torch.device, algorithm: type, options: Options) -> str | None:
    if device.type != "cuda":
        return "rollouts can stay only on a CUDA GPU"
    for option in ("device", "actor_device"):
        if (name := getattr(options, option)) not in (None, "auto") and resolve(name) != device:
            return f"{option} is {name!r}. Leave that out, or pass {option}='{device}'"
    reasons = {
        "threaded is set. Leave that out": options.threaded,
        "there are several learners": options.learners > 1,
        "imitation works on the host": getattr(options, "imitation", None),
        "curiosity works on the host": options.curiosity,
        "HER relabels goals on the host": getattr(options, "her", False),
        "train_freq counts episodes": getattr(options, "train_freq_unit", None) == "episode",
        "this algorithm takes NumPy arrays": not vars(algorithm).get("takes_tensors"),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class TensorCollector(LocalCollector[VecEnv]):
    """Its batches hold tensors, which the next rollout overwrites.

    Episodes and faults are read at the iteration's end. Resets and saved state are those of a
    lockstep collector on the environment's NumPy view, so that a run can resume without a GPU.
    """

    gives_tensors = True

    def __init__(self, envs: VecEnv, env: TensorEnv, rng: np.random.Generator) -> None:
        super().__init__(envs, rng)
        self._env, self._on_host = env, LockstepCollector(envs, rng)

    def attach(self, policy: AnyPolicy, options: Options) -> None:
        assert isinstance(policy, Policy)
        self._steps = TensorSteps(self._env, self.spec.groups[0], options, policy.spec.observations)
        self._accelerator = RolloutAccelerator(policy, self._steps)
        self._builder = TensorRolloutBuilder(policy, self._steps, self._accelerator)
        options = options.model_copy(update={"actor_device": None})
        self._follow(policy, options)
        self._on_host.attach(policy, options)
        self.begin_iteration()

    def begin_iteration(self) -> None:
        self._accelerator.refresh(self._options)

    def collect(self, sampling: Sampling) -> Rollout:
        batch = self._builder.build(sampling, device_generator(self.rng, self.policy.device))
        return Rollout([batch], batch.ended, [])

    def end_iteration(self) -> Summary:
        return Summary(*self._steps.end_iteration(), {})

    def restart(self) -> None:
        self._on_host.restart()
        self._builder.restart()

    def state(self) -> dict[str, Any]:
        return self._on_host.state()

    def restore(self, state: dict[str, Any]) -> int:
        restarted = self._on_host.restore(state)
        self._builder.restart()
        return restarted


class Columns:
    """A rollout's [T + 1, N, ...] tensors, each made when it is first written."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.groups: Results = {}
        self._rows: dict[tuple[str, str], tuple[Tensor, ...]] = {}

    def row(self, group: str, name: str, t: int, like: Tensor) -> Tensor:
        if (group, name) not in self._rows:
            column = like.new_zeros((self.sampling.steps + 1, *like.shape))
            self.groups.setdefault(group, {})[name] = column
            self._rows[group, name] = column.unbind()
        return self._rows[group, name][t]

    def steps(self, group: str) -> Tensors:
        """Without the last row, which only what describes a state has."""
        return {name: column[:-1] for name, column in self.groups.get(group, {}).items()}

    @cached_property
    def batch(self) -> Any:
        """Views of the columns, once all have been written."""
        states, steps = self.groups["states"], self.steps("steps")
        estimates = ("log_probs", "values", "next_values") * self.sampling.estimates
        fields: dict[str, Any] = {
            "observations": self.groups["observations"],
            "starts": states["starts"],
            "actions": self.steps("actions"),
            "rewards": steps["rewards"],
            "truncated": steps["truncated"],
            "last_observations": self.steps("next"),
            "memory": self.steps("states").get(STATE),
            "estimates": {name: torch.empty_like(steps["rewards"]) for name in estimates},
            "present": states.get("present"),
        }
        return Batch(**fields, steps=steps["rewards"].numel())


class TensorRolloutBuilder:
    """Between two steps of the environment there are a few calls, however much it returns.

    One for each dtype makes the copies: the environment's outputs and the noise to where the graph
    reads them, and the graph's last results into the columns. One replays the graph that observes
    and acts. One copies the actions for the environment.
    """

    def __init__(self, policy: Policy, steps: TensorSteps, accelerator: RolloutAccelerator) -> None:
        self._policy, self._steps, self._accelerator = policy, steps, accelerator
        zeros = partial(torch.zeros, dtype=torch.float32, device=policy.device)
        count, head = steps.env.num_envs, policy.head
        widths = {GUMBEL: head.n_logits, NORMAL: head.n_continuous}
        widths[SDE_NOISE] = policy.actor.log_std.numel() if head.has_sde else 0
        widths[REPEATS] = int(head.kind == "values")
        self._noise = {name: zeros(count, width) for name, width in widths.items() if width}
        # As in `CorrelatedNoise`: the noise that later steps go on from, and for how many it has.
        self._kept_noise = zeros(count, widths[SDE_NOISE] or head.n_continuous or head.n_logits)
        self._age = 0
        self._states = {"starts": steps.starts}
        if steps.is_padded:
            self._states["present"] = steps.present
        self._later: Tensors = {}  # the memory after acting
        if shape := policy.trunk.state_shape:
            self._states[STATE], self._later[STATE] = zeros(2, count, *shape)
        self._outputs: Outputs = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._columns = Columns(Sampling(0))

    def restart(self) -> None:
        self._steps.restart()
        self._copies.clear()
        if self._later:
            self._states[STATE].zero_()

    def build(self, sampling: Sampling, generator: torch.Generator) -> Batch:
        # Only the noise depends on these, and it is drawn outside the graphs.
        if (shape := replace(sampling, epsilon=0.0, noise_std=0.0)) != self._columns.sampling:
            self._columns = Columns(shape)
            for name, noise in self._noise.items():
                self._columns.row("noise", name, 0, noise)
        columns = self._columns
        self._draw_noise(columns.groups["noise"], sampling, generator)
        self._accelerator.rollout(self._roll_out, columns)
        self._steps.episodes.keep(columns.steps("finished"))
        return columns.batch

    def _draw_noise(self, noise: Tensors, sampling: Sampling, generator: torch.Generator) -> None:
        """As `ActionHead.draw_noise`. In a warm-up the normal noise is the uniform controls."""
        if (gumbel := noise.get(GUMBEL)) is not None:
            if sampling.random or self._policy.head.kind == "values":
                share = 1.0 if sampling.random else sampling.epsilon
                explores = torch.empty_like(gumbel[..., :1]).bernoulli_(share, generator=generator)
                gumbel.uniform_(0.0, float(OVERWHELMING), generator=generator).mul_(explores)
                if sampling.noise_kept:
                    noise[REPEATS].bernoulli_(sampling.noise_kept, generator=generator)
            else:
                gumbel.exponential_(generator=generator).clamp_(min=1e-30).log_().neg_()
        if NORMAL in noise and sampling.random:
            noise[NORMAL].uniform_(-1.0, 1.0, generator=generator)
        elif NORMAL in noise:
            noise[NORMAL].normal_(generator=generator)
            if self._policy.head.kind == "deterministic":
                noise[NORMAL].mul_(sampling.noise_std)
        if SDE_NOISE in noise and not sampling.random:
            self._draw_matrices(noise[SDE_NOISE][:-1], sampling.sde_steps or 1, generator)

    def _draw_matrices(self, column: Tensor, steps: int, generator: torch.Generator) -> None:
        """Fill gSDE's [T, N, ...] column with matrices that each last so many `steps`."""
        while len(column):
            if not 0 < self._age < steps:
                self._kept_noise.normal_(generator=generator)
                self._age = 0
            rows, column = column[: steps - self._age], column[steps - self._age :]
            self._age += len(rows.copy_(self._kept_noise))

    @users_settings()
    def _roll_out(self, columns: Columns) -> None:
        for t in range(columns.sampling.steps):
            self._copies += [(n, columns.row("noise", k, t, n)) for k, n in self._noise.items()]
            if t == 0:
                acted, actions = self._call(self._act, columns)
            else:
                observed, acted, actions = self._call(self._observe_and_act, columns, self._outputs)
                self._write(columns, t - 1, observed)
            self._write(columns, t, acted | self._state())
            self._buffer_outputs(self._accelerator.step(self._steps.codec.nested(actions)))
        self._write(columns, t, self._call(self._observe, columns, self._outputs))
        self._write(columns, t + 1, self._state())
        self._copy()
        if columns.sampling.estimates:
            self._accelerator.call(self._estimate, columns)

    def _state(self) -> Results:
        return {"observations": self._steps.observations, "states": self._states}

    def _buffer_outputs(self, outputs: Outputs) -> None:
        buffered = self._outputs
        if any(
            key not in buffered or not _holds(buffered[key], each) for key, each in outputs.items()
        ):
            # A new dict, so that a new graph is captured.
            self._outputs = {
                key: _buffer_for(key, each, buffered.get(key, each))
                for key, each in outputs.items()
            }
        self._copies += [(self._outputs[key], each) for key, each in outputs.items()]

    def _write(self, columns: Columns, t: int, results: Results) -> None:
        for group, tensors in results.items():
            self._copies += [(columns.row(group, k, t, each), each) for k, each in tensors.items()]

    @torch.no_grad()
    def _copy(self) -> None:
        copies, self._copies = self._copies, []
        copy_all(copies)

    def _call(self, function: Any, *arguments: Any) -> Any:
        self._copy()
        return self._accelerator.call(function, *arguments)

    @torch.no_grad()
    def _act(self, columns: Columns) -> tuple[Results, dict[Path, Tensor]]:
        sampling, codec = columns.sampling, self._steps.codec
        memory = {STATE: self._states[STATE]} if self._later else {}
        noise = self._noise
        if sampling.noise_kept and not sampling.random:
            kept, goes_on = self._kept_noise, ~self._steps.starts[:, None]
            if REPEATS in noise:
                repeats = goes_on * noise[REPEATS] > 0
                noise = {GUMBEL: kept.copy_(kept.where(repeats, noise[GUMBEL]))}
            else:
                share = goes_on * sampling.noise_kept
                kept.copy_(self._policy.head.drifted(kept, noise[NORMAL], share))
                noise = noise | {NORMAL: kept}
        results = self._policy(self._steps.observations | noise | memory, sampling.estimates)
        if self._later:
            self._later[STATE].copy_(results.pop(STATE))
        actions = {name: results.pop(name) for name in (CHOICES, CONTROLS) if name in results}
        if CONTROLS in actions:
            controls = self._noise[NORMAL] if sampling.random else actions[CONTROLS]
            actions[CONTROLS] = codec.finite(controls, DIVERGED)
        return {"actions": actions, "acted": results}, codec.decode(actions)

    @torch.no_grad()
    def _observe(self, columns: Columns, outputs: Outputs) -> Results:
        rewards, truncated, following, finished = self._steps.observe(outputs)
        results = {"steps": {"rewards": rewards, "truncated": truncated}, "finished": finished}
        if columns.sampling.estimates:  # features, which for images are far smaller
            results["steps"][FEATURES] = self._policy.features(following | self._later).value
            if MASK in following and self._policy.head.kind == "values":
                results["steps"][MASK] = following[MASK]
        else:
            results["next"] = following
        if self._later:
            goes_on = ~self._steps.starts[:, None, None, None]
            torch.mul(self._later[STATE], goes_on, out=self._states[STATE])
        return results

    def _observe_and_act(self, columns: Columns, outputs: Outputs) -> tuple[Any, ...]:
        return self._observe(columns, outputs), *self._act(columns)

    @torch.no_grad()
    def _estimate(self, columns: Columns) -> None:
        """Log-probabilities and values of the whole rollout at once."""
        policy, batch = self._policy, columns.batch
        masks = {MASK: batch.observations[MASK][:-1]} if MASK in batch.observations else {}
        rows = {
            k: each.flatten(0, 1)
            for k, each in (batch.actions | columns.steps("acted") | masks).items()
        }
        later = {name: each.flatten(0, 1) for name, each in columns.steps("steps").items()}
        next_values = values_of(policy, later[FEATURES], later.get(MASK))
        estimates = {
            "log_probs": log_probs_of(policy, rows),
            "values": values_of(policy, rows[FEATURES], rows.get(MASK)),
            "next_values": next_values.masked_fill(batch.terminated.reshape(-1), 0.0),
        }
        for name, values in estimates.items():
            batch.estimates[name].copy_(values.view_as(batch.rewards))


def _holds(buffered: Tensor, output: Tensor) -> bool:
    """An environment may give a whole number at one step, and a fraction at the next."""
    is_wide_enough = buffered.dtype in (output.dtype, torch.float64)
    return is_wide_enough and buffered.shape == output.shape


def _buffer_for(key: tuple[Any, ...], output: Tensor, buffered: Tensor) -> Tensor:
    """The numbers in `info` are widened as they are copied, which costs no further launch."""
    dtype = (
        output.dtype if output.dtype == buffered.dtype and key[1:2] != (INFO,) else torch.float64
    )
    return output.new_empty(output.shape, dtype=dtype)
