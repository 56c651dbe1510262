"""GAIL (Ho and Ermon, 2016): a reward for being mistaken for the demonstrator."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samedevice.algorithms.base import Algorithm, Coach
from samedevice.algorithms.learnable import Clock
from samedevice.algorithms.off_policy import OffPolicyAlgorithm
from samedevice.algorithms.replay import TERMINAL
from samedevice.config import ImitationOptions
from samedevice.data.rollout import Batch, Rollout
from samedevice.envs.masks import MASK
from samedevice.envs.spaces import Arrays
from samedevice.nn.encoders import DefaultEncoder
from samedevice.nn.layers import MLP
from samedevice.nn.network import Policy
from samedevice.nn.normaliser import VECTOR, Tensors
from samedevice.placement import download, upload

ACTION = "action"
MINIBATCH = 128
# VAIL (Peng et al., 2019): the code's size, the nats that it may carry, and its multiplier's step.
CODE_SIZE, INFORMATION_LIMIT, DUAL_STEP = 128, 0.5, 5e-4
# Terminal steps rarer than this count as this rare, which bounds the reward for an ending.
RAREST_ENDING = 1e-3


class Discriminator(nn.Module):
    """Gives the logit of a step being the demonstrator's."""

    multiplier: Tensor

    def __init__(self, policy: Policy, options: ImitationOptions) -> None:
        super().__init__()
        spec, hidden = policy.spec, options.discriminator_arch
        self.sees_actions = options.use_actions
        self.encoder = DefaultEncoder(policy.normaliser, spec.frame_stack, spec.features_dim)
        width = self.encoder.widths[0] + policy.head.action_width * options.use_actions
        self.body = MLP([width, *hidden, CODE_SIZE if options.use_vail else 1], "silu")
        self.has_bottleneck = options.use_vail
        if options.use_vail:
            self.log_deviation = nn.Parameter(torch.zeros(CODE_SIZE))
            self.verdict = MLP([CODE_SIZE, 1], "silu")
            self.register_buffer("multiplier", torch.zeros(()))

    def inputs(self, policy: Policy, steps: Tensors) -> Tensors:
        seen = policy.normaliser(steps)
        inputs = {name: seen[name] for name in (VECTOR, *self.encoder.images) if name in seen}
        return inputs | ({ACTION: policy.head.as_input(steps)} if self.sees_actions else {})

    def forward(self, inputs: Tensors, noise: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Also return, with VAIL, the mean KL divergence of the code from a standard normal."""
        (features,) = self.encoder(inputs)
        code = self.body(
            torch.cat([features, inputs[ACTION]], 1) if self.sees_actions else features
        )
        if not self.has_bottleneck:
            return code[:, 0], None
        deviation = self.log_deviation.exp()
        spread = (deviation.square() - 1 - 2 * self.log_deviation).sum()
        information = 0.5 * (code.square().sum(1).mean() + spread)
        noisy = code if noise is None else code.addcmul(deviation, noise)
        return self.verdict(noisy)[:, 0], information


class Adversary(Coach[ImitationOptions]):
    """The reward is the logit, log D − log(1 − D), which has either sign.

    An episode that terminates is taken to go on for ever in an absorbing state (Kostrikov et al.,
    2019), which earns the logit of the best discriminator for it: the log of how much more often
    the demonstrator gets there. So neither ending nor lasting pays, except as it imitates.
    """

    def __init__(self, algorithm: Algorithm, demonstrations: Batch) -> None:
        super().__init__(algorithm.options, algorithm.rng)
        self._policy = algorithm.policy
        self.discriminator = self.networks["discriminator"] = Discriminator(
            self._policy, self.options
        )
        self._demonstrated = _steps_of(demonstrations)
        self._demonstrated_ending_rate = float(demonstrations.terminated.mean())
        self._ending_rate = self._demonstrated_ending_rate
        self._off_policy = algorithm if isinstance(algorithm, OffPolicyAlgorithm) else None
        if self._off_policy:
            self._off_policy.learned_reward = self.reward

    def learning_rate(self, clock: Clock) -> float:
        return clock.read(self.options.discriminator_learning_rate)

    def revise(self, rollout: Rollout, clock: Clock) -> list[Batch]:
        (batch,) = rollout.batches
        if self._off_policy or not batch.steps:  # replayed steps get their reward when drawn
            return [batch]
        steps = _steps_of(batch)
        self._ending_rate = float(steps[TERMINAL].mean())
        sent = upload(steps, self.device)
        self._learn(sent, clock)
        rewards = batch.rewards * self.options.env_reward
        at = batch.without_gaps(np.arange(rewards.size).reshape(rewards.shape))
        rewards.flat[at] += download({"learned": self.reward(sent)})["learned"]
        return [replace(batch, rewards=rewards)]

    def end_iteration(self, clock: Clock) -> dict[str, float]:
        if self._off_policy and not self._off_policy.is_warming_up(clock):
            replay = self._off_policy.replay
            rows = replay.ring.draw(self.options.discriminator_steps * MINIBATCH, self.rng)
            self._ending_rate = replay.ring.ending_rate()
            self._learn(replay.steps_at(rows, {}), clock)
        return self.take_metrics()

    @torch.no_grad()
    def reward(self, steps: Tensors) -> Tensor:
        logits, _ = self.discriminator(self.discriminator.inputs(self._policy, steps))
        self.log(imitation_reward=logits.mean())
        rates = self._demonstrated_ending_rate, self._ending_rate
        absorbing = math.log(max(rates[0], RAREST_ENDING) / max(rates[1], RAREST_ENDING))
        gamma = min(self.options.gamma, 0.999)
        return logits + steps[TERMINAL] * (absorbing * gamma / (1 - gamma))

    def _learn(self, played: Tensors, clock: Clock) -> None:
        shape, rng = (self.options.discriminator_steps, MINIBATCH), self.rng
        count = len(played[TERMINAL])
        shown = rng.integers(len(self._demonstrated[TERMINAL]), size=shape)
        arrays = {name: array[shown] for name, array in self._demonstrated.items()}
        arrays |= {"rows": rng.integers(count, size=shape), "mix": rng.random(shape, np.float32)}
        if self.options.use_vail:
            arrays["noise"] = rng.standard_normal((shape[0], 3 * MINIBATCH, CODE_SIZE), np.float32)
        sent = upload(arrays, self.device)
        for index in range(shape[0]):
            theirs = {name: tensor[index] for name, tensor in sent.items()}
            ours = {name: tensor[theirs["rows"]] for name, tensor in played.items()}
            self.descend(self._loss(theirs, ours), clock)

    def _loss(self, theirs: Tensors, ours: Tensors) -> Tensor:
        network = self.discriminator
        real, fake = (network.inputs(self._policy, steps) for steps in (theirs, ours))
        between = {
            name: real[name].lerp(x, theirs["mix"].view(-1, *[1] * (x.dim() - 1))).requires_grad_()
            for name, x in fake.items()
        }
        together = {name: torch.cat([real[name], fake[name], between[name]]) for name in real}
        logits, information = network(together, theirs.get("noise"))
        of_real, of_fake, of_between = logits.chunk(3)
        loss = F.softplus(-of_real).mean() + F.softplus(of_fake).mean()
        self.log(discriminator_loss=loss, demo_estimate=of_real.sigmoid().mean())
        self.log(policy_estimate=of_fake.sigmoid().mean())

        if self.options.gradient_penalty:
            slopes = torch.autograd.grad(of_between.sum(), [*between.values()], create_graph=True)
            steepness = sum(slope.flatten(1).square().sum(1) for slope in slopes)
            loss = loss + self.options.gradient_penalty * steepness.mean()  # type: ignore[union-attr]
        if information is not None:
            excess = information - INFORMATION_LIMIT
            loss = loss + network.multiplier.clone() * excess
            network.multiplier.add_(excess.detach(), alpha=DUAL_STEP).clamp_(min=0)
            self.log(vail_kl=information, vail_beta=network.multiplier.clone())
        return loss

    def state(self) -> dict[str, Any]:
        return {**super().state(), "ending_rate": self._ending_rate}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._ending_rate = state["ending_rate"]


def _steps_of(batch: Batch) -> Arrays:
    observations = {name: array[:-1] for name, array in batch.observations.items() if name != MASK}
    columns = observations | batch.actions | {TERMINAL: batch.terminated}
    return {name: batch.without_gaps(array) for name, array in columns.items()}
