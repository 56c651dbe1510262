import pytest
import torch
from torch import nn

import samedevice as sd


class Careless(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 1)
        self.blocks = [nn.Linear(2, 2), nn.Linear(2, 2)]
        self.by_key = {"a": nn.Parameter(torch.ones(1))}
        self.scale = torch.ones(2)


class Careful(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = nn.LSTM(2, 2)
        self.blocks = nn.ModuleList([nn.Linear(2, 2), nn.LazyLinear(2)])
        self.shortcuts = list(self.blocks)
        self.register_buffer("scale", torch.ones(2), persistent=False)
        self.last_output = self.blocks[0](self.scale)
        self.parent = [self]


def summary(findings):
    return [(finding.kind, finding.tensors[0].name) for finding in findings]


def test_finds_what_to_would_leave_behind():
    assert summary(sd.audit(Careless())) == [
        ("unregistered-tensor", "Careless.scale"),
        ("module-in-plain-container", "Careless.by_key['a']"),
        ("module-in-plain-container", "Careless.blocks[0].weight"),
    ]


def test_a_sound_model_passes_despite_aliases_cycles_and_kept_activations():
    model = Careful()
    assert sd.audit(model, torch.optim.Adam(model.parameters())) == []


def test_finds_a_layer_that_was_replaced_after_the_optimizer_was_made():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters())
    model[1] = nn.Linear(2, 3)
    assert summary(sd.audit(model, optimizer)) == [
        ("parameter-not-optimized", "Sequential.1.weight"),
        ("optimizer-holds-stale-parameter", None),
    ]


def test_several_optimizers_may_share_the_work_and_frozen_layers_need_none():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False))
    assert sd.audit(model, [torch.optim.SGD(layer.parameters()) for layer in model[:2]]) == []


def test_finds_state_options_and_layers_on_the_wrong_device():
    with sd.simulate():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        model[0].cuda()
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device="cuda")
        assert summary(sd.audit(model, optimizer)) == [
            ("module-not-moved", "Sequential.1.weight"),
            ("optimizer-state-on-wrong-device", "Adam.state[Sequential.0.weight]['exp_avg']"),
            ("optimizer-option-on-wrong-device", "Adam.param_groups[0]['lr']"),
        ]


@pytest.mark.parametrize("arguments", [("model",), (nn.ReLU(), "adam"), (nn.ReLU(), [None])])
def test_refuses_what_is_not_a_model_or_an_optimizer(arguments):
    with pytest.raises(TypeError, match="audit"):
        sd.audit(*arguments)
