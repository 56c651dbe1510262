"""Warnings for parameters that never learn."""

import copy

import pytest
import torch
from torch import nn


def train(model, optimizer, steps=3, after_backward=lambda: None):
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()


class Hidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 1)
        self.body = [nn.Linear(2, 2)]

    def forward(self, x):
        return self.head(self.body[0](x))


class Remade(nn.Module):
    def __init__(self, once):
        super().__init__()
        self.once = once

    def forward(self, x):
        if not (self.once and hasattr(self, "layers")):
            self.layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(2)))
        return self.layers(x)


def test_a_parameter_that_no_optimizer_holds_is_named(gpu):
    model = Hidden()
    train(model, torch.optim.SGD(model.parameters()))
    (warning,) = gpu.warnings
    assert warning.kind == "parameter-not-optimized"
    assert warning.tensors[0].name == "Hidden.body[0].weight"
    assert warning.at.function == "__init__"


def test_a_parameter_moved_after_it_was_made_trains_on_the_cpu_but_not_on_a_gpu(gpu):
    model = nn.Linear(2, 1).cuda()
    model.scale = nn.Parameter(torch.ones(1)).to("cuda")
    train(lambda x: model(x.cuda()) * model.scale, torch.optim.SGD(model.parameters()))
    assert [warning.kind for warning in gpu.warnings] == ["parameter-not-optimized"]


def test_no_warning_for_frozen_targets_or_for_parameters_that_are_trained_some_other_way(gpu):
    model = Hidden()
    target = copy.deepcopy(model)

    def by_hand():
        with torch.no_grad():
            target(torch.ones(2))
        for parameter in model.body[0].parameters():
            parameter.data -= 0.1

    train(model, torch.optim.SGD(model.parameters()), after_backward=by_hand)
    assert gpu.warnings == []


def test_the_warning_is_taken_back_when_a_later_optimizer_takes_the_parameter(gpu):
    model = Hidden()
    train(model, torch.optim.SGD(model.parameters()))
    assert gpu.warnings
    torch.optim.SGD(model.body[0].parameters())
    assert gpu.warnings == []


def test_a_layer_made_on_every_call_is_reported_once(gpu):
    model = Remade(once=False)
    for _ in range(3):
        model(torch.ones(2))
    assert [(w.kind, w.at.function) for w in gpu.warnings] == [
        ("parameter-made-every-call", "<genexpr>")
    ]


def test_layers_made_only_on_the_first_call_are_not(gpu):
    for model in (Remade(once=True), Remade(once=True), nn.LazyLinear(2)):
        for _ in range(3):
            model(torch.ones(2))
    assert gpu.warnings == []


@pytest.mark.parametrize(
    "rewrap",
    [
        lambda w: w,
        lambda w: w.clone(),
        lambda w: w.to("meta"),
        lambda w: torch.from_numpy(w.numpy()),
    ],
)
def test_stored_weights_may_be_wrapped_anew_at_every_call(gpu, rewrap):
    stored = torch.ones(2)

    class Offloaded(nn.Module):
        def forward(self):
            return nn.Parameter(rewrap(stored))

    model = Offloaded()
    for _ in range(3):
        model()
    assert gpu.warnings == []
