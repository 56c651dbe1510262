import inspect

import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

import samedevice as sd
from tests.support.envs import Strict
from tests.support.training import ALGORITHMS, algorithm_of, assert_same_weights, small, weights


class Plain(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = nn.Linear(3, 4)

    def forward(self, obs):
        return self.layer(obs)


class Unruly(Plain):
    """Everything that behaves differently in training mode, and separate policy and value heads."""

    def __init__(self, space):
        super().__init__(space)
        self.norm, self.dropout = nn.BatchNorm1d(4), nn.Dropout(0.5)
        self.rnn = nn.GRU(1, 2, num_layers=2, dropout=0.5, batch_first=True)
        self.value = nn.LazyLinear(5)

    def forward(self, obs):
        hidden = F.dropout(self.dropout(self.norm(self.layer(obs))), 0.5, self.training)
        self.rnn.flatten_parameters()
        self.last = self.rnn(hidden[:, :, None])[0]
        return self.last, self.value(hidden + torch.ones(4, device=obs.device))


@pytest.mark.parametrize("memory", [None, "lstm"])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.sweep(3)
def test_every_layer_is_trained_and_statistics_are_kept(algorithm, memory, device):
    trainer = small(algorithm, Strict, encoder=Unruly, memory=memory, device=device)
    before = weights(trainer.agent)
    trainer.step()
    after = weights(trainer.agent)
    encoder = [name for name in before if name.startswith("trunk.encoder")]
    assert "trunk.encoder.module.norm.running_mean" in encoder
    assert [name for name in encoder if torch.equal(before[name], after[name])] == []


def test_ppos_first_ratio_is_one_with_batchnorm_and_dropout(device):
    trainer = small("PPO", Strict, encoder=Unruly, n_epochs=1, batch_size=32, device=device)
    assert [trainer.step()["approx_kl"] for _ in range(3)] == pytest.approx([0, 0, 0], abs=1e-7)


@pytest.mark.parametrize("algorithm", ["DQN", "SAC"])
def test_target_networks_get_the_running_statistics(algorithm, device):
    trainer = small(algorithm, Strict, encoder=Unruly, device=device)
    trainer.step()
    if algorithm == "DQN":  # whose target follows before the gradient steps, so take no more
        trainer.set(target_update_interval=1, tau=0.01, learning_starts=10**6)
        trainer.step()
    networks = algorithm_of(trainer).networks
    (target,) = (m for m in networks.modules() if isinstance(m, nn.BatchNorm1d))
    online = trainer.agent.policy.trunk.encoder.module.norm
    assert online.running_mean.any() and torch.equal(target.running_mean, online.running_mean)
    assert not target.training


def test_dropout_draws_from_the_runs_seed_and_leaves_torchs_generator_alone():
    before = torch.get_rng_state()
    first = small("DQN", Strict, encoder=Unruly).learn(200)
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(3)
    assert_same_weights(first.agent, small("DQN", Strict, encoder=Unruly).learn(200).agent)


@pytest.mark.parametrize("frames", [1, 2])
def test_an_encoder_sees_the_environments_structure_without_the_mask(frames, device):
    seen = {}

    class Looks(nn.Module):
        def __init__(self, space):
            super().__init__()
            seen["space"] = space

        def forward(self, obs):
            seen["obs"] = obs
            return obs["seen"]["m"]

    kwargs = {"observation": "nested", "mask": "observation"}
    small("PPO", Strict, env_kwargs=kwargs, encoder=Looks, frame_stack=frames, device=device).step()
    assert list(seen["space"]) == list(seen["obs"]) == ["seen"]
    assert seen["space"]["seen"]["a"]["picture"] == spaces.Box(0, 255, (frames, 9, 9), "uint8")
    obs, lead = seen["obs"]["seen"], (16,) if frames == 1 else (16, frames)
    assert obs["a"]["picture"].shape == (16, frames, 9, 9) and obs["a"]["picture"].max() <= 1
    assert obs["z"][1].shape == (*lead, 2, 2) and obs["a"]["level"].shape == lead
    assert obs["m"].shape == (*lead, 5) and (obs["m"].sum(-1) == 2).all()
    assert obs["m"].device == torch.device(device)


class BuiltInForward(Plain):
    def forward(self, obs):
        return nn.Linear(3, 4)(obs)  # here


class InAList(Plain):
    def __init__(self, space):
        super().__init__(space)
        self.more = [nn.Linear(4, 4)]  # here


class NamesCuda(Plain):
    def forward(self, obs):
        return self.layer(obs.cuda())  # here


class MovesItself(Plain):
    def __init__(self, space):
        super().__init__(space)
        self.to("cuda:0")  # here


class NamesCpu(Plain):
    def forward(self, obs):
        obs = obs.to("cpu")  # here
        return self.layer(obs)


class MakesACpuTensor(Plain):
    def forward(self, obs):
        offset = torch.zeros(len(obs), 4)  # here
        return self.layer(obs) + offset * 2


class ReadsWithNumpy(Plain):
    def forward(self, obs):
        return self.layer(obs) * float(obs.numpy().max())  # here


class CastsToACpuType(Plain):
    def forward(self, obs):
        return self.layer(obs.type(torch.FloatTensor))  # here


class Squeezes(Plain):
    def forward(self, obs):
        return self.layer(obs).squeeze()


class KeepsAClosure(Plain):
    def __init__(self, space):
        super().__init__(space)
        self.forward = lambda obs: self.layer(obs)


@pytest.mark.parametrize(
    ("encoder", "fix"),
    [
        (BuiltInForward, "__init__"),
        (InAList, "nn.ModuleList"),
        (NamesCuda, "device=x.device"),
        (MovesItself, "device=x.device"),
        (ReadsWithNumpy, ".cpu()"),
        (CastsToACpuType, "device=x.device"),
        (NamesCpu, "device=x.device"),
        (MakesACpuTensor, "device=x.device"),
    ],
)
def test_the_preflight_stops_with_the_line_and_the_fix(encoder, fix):
    lines, first = inspect.getsourcelines(encoder)
    line = first + next(n for n, text in enumerate(lines) if text.endswith("# here\n"))
    with pytest.raises(sd.SamedeviceError) as error:
        small("PPO", Strict, encoder=encoder)
    assert f"{__file__}:{line}:" in str(error.value) and fix in str(error.value)


def test_the_preflight_passes_what_cuda_allows(device):
    class Legal(Plain):
        def forward(self, obs):
            picked = obs[torch.arange(len(obs))] * torch.tensor(2.0)
            round_trip = torch.as_tensor(obs.cpu().numpy(), device=self.layer.weight.device)
            moved = torch.ones(3).to(obs) + torch.ones(3).to(obs.device) + obs.new_ones(3)
            scaled = torch.ones(3).type_as(obs) * torch.zeros_like(obs)
            steps = nn.utils.rnn.pack_padded_sequence(obs[None], [1] * len(obs))
            return self.layer(picked + round_trip + moved + scaled + steps.data)

    assert small("PPO", Strict, encoder=Legal, device=device).step()["value_loss"] > 0


def test_a_loose_tensor_is_warned_of_and_moved_and_an_idle_layer_is_warned_of(device):
    class Sloppy(Plain):
        def __init__(self, space):
            super().__init__(space)
            self.scale, self.spare = torch.ones(4), nn.Linear(1, 1)

        def forward(self, obs):
            return self.layer(obs) * self.scale

    with pytest.warns(sd.SamedeviceWarning) as caught:
        trainer = small("PPO", Strict, encoder=Sloppy, device=device)
    assert "Sloppy.scale is an unregistered tensor" in str(caught[0].message)
    assert "spare.weight, spare.bias" in str(caught[1].message)
    assert trainer.step()["value_loss"] > 0


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (Plain(None), "takes a class or a function"),
        (Squeezes, "a batch of one"),
        (KeepsAClosure, "the original's weights"),
        (lambda: nn.Identity(), "cannot be called as <lambda>(observation_space)"),
        (lambda space: 3, "must be an nn.Module"),
        (lambda space: nn.Flatten(0), "shape [3, width]"),
    ],
)
def test_what_is_no_encoder_is_refused(encoder, message):
    with pytest.raises(sd.SamedeviceError) as error:
        small("PPO", Strict, encoder=encoder)
    assert message in str(error.value)


def test_dropout_that_ignores_the_mode_is_warned_of():
    class Noisy(Plain):
        def forward(self, obs):
            return F.dropout(self.layer(obs).repeat(1, 9), 0.5)

    with pytest.warns(sd.SamedeviceWarning, match="other features for the same observation"):
        small("PPO", Strict, encoder=Noisy)


@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_a_frozen_batchnorm_a_float64_weight_and_a_sparse_buffer(algorithm, tmp_path):
    class Unusual(Plain):
        def __init__(self, space):
            super().__init__(space)
            self.gain = nn.Parameter(torch.ones(4, dtype=torch.float64))
            self.norm = nn.BatchNorm1d(4).requires_grad_(False)
            self.register_buffer("graph", torch.eye(4).to_sparse())

        def forward(self, obs):
            return self.norm(self.layer(obs) * self.gain) @ self.graph.to_dense()

    small(algorithm, Strict, encoder=Unusual).learn(200).save(tmp_path)
    state = sd.load(tmp_path, encoder=Unusual).state_dict()
    assert not state["trunk.encoder.module.norm.running_mean"].any()
    assert (state["trunk.encoder.module.gain"] != 1).all()
