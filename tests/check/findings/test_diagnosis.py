"""Causes are named only on evidence, and origins are followed back."""

import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import samedevice as sd


def finding_of(program):
    with pytest.raises((RuntimeError, AssertionError)), sd.simulate() as gpu:
        program()
    (finding,) = gpu.findings
    return finding


def on_gpu(*shape):
    return torch.ones(*shape, device="cuda")


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.Tensor([1, 2]),
        lambda: torch.FloatTensor([1, 2]),
        lambda: torch.from_numpy(np.ones(2)),
        lambda: torch.frombuffer(bytearray(2), dtype=torch.uint8),
        lambda: pickle.loads(pickle.dumps(torch.ones(2))),
        lambda: on_gpu(2).cpu(),
        lambda: on_gpu(2).type(torch.FloatTensor),
        lambda: torch.distributions.Normal(0.0, 1.0).sample((2,)),
    ],
)
def test_the_origin_is_followed_back_through_operators_and_views(make):
    def program():
        scale = torch.tensor(2.0)
        derived = torch.stack([scale * make().float()] * 2).t().exp()[0]
        return on_gpu(2) + derived

    assert finding_of(program).tensors[0].origin.line == make.__code__.co_firstlineno


def test_an_origin_that_was_not_seen_is_admitted():
    older = torch.ones(2)
    stray = finding_of(lambda: on_gpu(2) + older).tensors[0]
    assert (stray.name, stray.origin) == ("older", None)


def test_a_copy_passed_to_a_call_is_not_a_discarded_result():
    def program():
        batch = torch.ones(2)
        print(batch.to("cuda"))
        return on_gpu(2) + batch

    assert finding_of(program).kind == "only-copy-moved"


def test_a_discarded_result_is_recognised_in_a_loop_that_python_has_specialised():
    def program():
        for _ in range(100):
            batch = torch.ones(2)
            batch.cuda()
        return on_gpu(2) + batch

    assert finding_of(program).kind == "to-result-discarded"


def test_moving_a_module_is_not_a_discarded_result():
    def program():
        model = nn.Linear(2, 2)
        snapshot = model.bias.detach()
        model.to("cuda")
        return model.bias - snapshot

    assert finding_of(program).kind == "device-mismatch"


def test_moving_one_row_of_a_buffer_says_nothing_about_the_others():
    def program():
        replay = torch.ones(4, 2)
        return replay[0].cuda() + replay[1]

    finding = finding_of(program)
    assert (finding.kind, finding.tensors[0].name) == ("device-mismatch", "replay")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.bounds = {"high": torch.ones(2)}

    def forward(self, x):
        high = self.bounds["high"].view(1, 2) * 2
        return x / high


def test_the_cause_is_found_through_a_local_that_was_computed_from_the_stray():
    finding = finding_of(lambda: Scaled().cuda()(on_gpu(2)))
    assert (finding.kind, finding.tensors[0].name) == ("unregistered-tensor", "high")
    assert "Scaled.bounds['high']" in finding.cause
    assert 'register_buffer("bounds"' in finding.help


def test_a_field_of_a_batch_is_named():
    def program():
        batch = namedtuple("Batch", "obs reward")(on_gpu(2), torch.ones(2))
        return batch.obs + batch.reward

    finding = finding_of(program)
    assert (finding.kind, finding.tensors[0].name) == ("batch-not-moved", "batch.reward")


def test_a_cells_state_is_memory_but_its_input_is_not():
    assert (
        finding_of(lambda: nn.GRUCell(2, 2).cuda()(on_gpu(2), torch.zeros(2))).kind
        == "memory-made-on-cpu"
    )
    assert (
        finding_of(lambda: nn.GRUCell(2, 2).cuda()(torch.zeros(2), on_gpu(2))).kind
        == "device-mismatch"
    )


def test_the_search_for_names_runs_none_of_the_programs_code():
    class Touchy:
        def __getattribute__(self, name):
            pytest.fail(f"{name} was read")

    def program():
        holder = [Touchy(), torch.ones(2)]
        return on_gpu(2) + holder[1]

    assert finding_of(program).tensors[0].name == "holder[1]"


def test_a_buffer_that_was_replaced_does_not_mean_that_its_module_was_not_moved():
    def program():
        norm = nn.BatchNorm1d(2).cuda()
        norm.running_mean = torch.zeros(2)
        return norm(on_gpu(2, 2))

    finding = finding_of(program)
    assert (finding.kind, finding.tensors[0].name) == ("device-mismatch", "norm.running_mean")


def test_momentum_begins_at_the_step_that_made_it():
    def step(model, optimizer):
        model(model.weight.new_ones(2)).backward()
        optimizer.step()

    def program():
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        step(model, optimizer)
        step(model.cuda(), optimizer)

    finding = finding_of(program)
    assert (finding.kind, finding.tensors[0].origin) == (
        "optimizer-state-on-wrong-device",
        finding.at,
    )


def test_the_origin_of_a_stale_cache_is_its_last_line_before_the_move():
    def program():
        norm = nn.BatchNorm1d(2)
        spread = norm.running_var.sqrt()
        cache = {"scale": 1 / spread}
        norm.cuda()
        cache["scale"].square() * norm.weight

    finding = finding_of(program)
    assert finding.kind == "cached-before-move"
    assert finding.tensors[0].origin.line == finding.at.line - 2


def test_help_does_not_ask_for_a_device_that_the_line_passes():
    def program(device="cpu"):
        bounds = torch.ones(2, device=device)
        torch.ones(2, device="cuda") * bounds

    assert "was the CPU when that line ran" in finding_of(program).help


def test_help_does_not_ask_for_the_type_that_the_tensor_has():
    assert "float" not in finding_of(lambda: torch.ones(2, device="cuda").histogram()).help
    assert "float32" in finding_of(lambda: torch.dot(*[torch.arange(2).cuda()] * 2)).help


def test_a_failed_assertion_is_blamed_on_a_gpu_only_if_it_names_the_result():
    def program():
        solution = torch.linalg.lstsq(*[torch.zeros(2, 1).cuda()] * 2).solution
        other = torch.zeros(1).cuda()
        assert other.item() == 1
        return solution

    assert finding_of(program).kind == "uncaught-exception"


def test_a_scaler_that_is_called_out_of_order():
    def program():
        weight, scaler = torch.ones(1, device="cuda", requires_grad=True), torch.amp.GradScaler()
        optimizer = torch.optim.SGD([weight])
        scaler.scale(weight.sum()).backward()
        scaler.unscale_(optimizer)
        scaler.unscale_(optimizer)

    assert finding_of(program).kind == "scaler-calls-out-of-order"
