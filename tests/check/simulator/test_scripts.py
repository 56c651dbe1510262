"""TorchScript: what scripts make, what traces freeze, and what both hear of devices."""

import copy
import inspect
import io

import pytest
import torch
from torch import nn

import samedevice as sd

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


def on_gpu(*shape):
    return torch.ones(*shape, device="cuda")


def finding_of(program):
    with pytest.raises(RuntimeError, match="same device"), sd.simulate() as gpu:
        program()
    (finding,) = gpu.findings
    return finding


def last_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + len(lines) - 1


def adds_ones(x):
    return x + torch.ones(4)


def adds_a_list(x):
    return x * torch.ones(4, device=x.device) + torch.tensor([1.0, 2.0, 3.0, 4.0])


def adds_a_download(x):
    return x + x.cpu()


def calls_through(x):
    return adds_ones(x)


def calls_two_deep(x):
    return calls_through(x)


@pytest.mark.slow
def test_calls_inside_a_script_are_checked_at_any_depth():
    finding = finding_of(lambda: torch.jit.script(calls_two_deep)(on_gpu(4)))
    assert finding.tensors[0].origin.line == last_line(adds_ones)


def adds_positions(x):
    return x + torch.arange(4, device=x.device)


@pytest.mark.parametrize(
    ("function", "mode"),
    [
        (adds_ones, torch.enable_grad),
        pytest.param(adds_a_list, torch.inference_mode, marks=pytest.mark.slow),
        pytest.param(adds_a_download, torch.enable_grad, marks=pytest.mark.slow),
    ],
)
def test_a_script_that_makes_a_cpu_tensor_is_traced_to_its_line(function, mode):
    finding = finding_of(mode()(lambda: torch.jit.script(function)(on_gpu(4))))
    assert finding.kind == "cpu-tensor-in-script"
    assert finding.tensors[0].origin.line == last_line(function)


def test_a_trace_freezes_the_device_of_its_example():
    finding = finding_of(lambda: torch.jit.trace(adds_positions, torch.ones(4))(on_gpu(4)))
    assert finding.kind == "device-frozen-by-tracing"
    assert finding.tensors[0].origin.line == last_line(adds_positions)
    finding_of(lambda: torch.jit.trace(adds_positions, on_gpu(4))(torch.ones(4)))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(4, 4), torch.ones(4)

    def forward(self, x):
        return self.layer(x) * self.scale


@pytest.mark.slow
def test_a_plain_attribute_does_not_follow_a_compiled_module():
    traced = finding_of(lambda: torch.jit.trace(Scaled(), torch.ones(4)).cuda()(on_gpu(4)))
    assert traced.kind == "device-frozen-by-tracing"
    scripted = finding_of(lambda: torch.jit.script(Scaled()).cuda()(on_gpu(4)))
    assert scripted.tensors[0].origin == traced.tensors[0].origin is not None


class Careful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x, bias, scale: float = 2.0):
        x = self.layer(x) * scale + bias.to(x.device) + bias.type_as(x) + bias.to(x) + bias.cuda()
        x = x + torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device) + x.new_ones(4)
        x = x[torch.arange(4)] + torch.ones_like(bias, device=x.device) + torch.ones_like(x)
        return x, x.cpu() + bias + torch.zeros(4)


@pytest.mark.parametrize("how", ["script", "trace"])
def test_correct_code_gives_eagers_values_devices_and_gradients(gpu, how):
    model, inputs = Careful().cuda(), (on_gpu(4), torch.ones(4))
    compiled = torch.jit.script(model) if how == "script" else torch.jit.trace(model, inputs)
    file = io.BytesIO()
    torch.jit.save(compiled, file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()), map_location="cuda")
    for result in (compiled(*inputs), loaded(*inputs)):
        for ours, eagers in zip(result, model(*inputs), strict=True):
            assert (ours.device, ours.tolist()) == (eagers.device, eagers.tolist())
    compiled(*inputs)[1].sum().backward()
    assert model.layer.bias.grad.tolist() == [2.0] * 4
    assert gpu.findings == gpu.warnings == []


def describes(x, factor: int = 3):
    return x.is_cuda, x.device, x.device.type, x.get_device() * factor


def test_a_script_hears_the_simulated_device(gpu):
    script, x = torch.jit.script(describes), torch.ones(1, device="cuda:1")
    assert script(x) == (True, x.device, "cuda", 3)
    assert script(factor=5, x=x.cpu()) == (False, torch.device("cpu"), "cpu", -5)
    with pytest.raises(RuntimeError, match="missing value for argument 'x'"):
        script()


def test_a_script_inside_a_trace_stays_a_plain_script(gpu):
    script = torch.jit.script(adds_positions)
    traced = torch.jit.trace(lambda x: script(x) * 2, on_gpu(4))
    assert "samedevice::" not in str(traced.inlined_graph)
    assert traced(on_gpu(4)).tolist() == [2, 4, 6, 8]


def test_a_trace_from_the_simulator_runs_after_it():
    with sd.simulate():
        traced = torch.jit.trace(adds_positions, on_gpu(4))
    assert traced(torch.ones(4)).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "make", [lambda: nn.LSTM(4, 4), lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)]
)
@pytest.mark.slow
@pytest.mark.sample
def test_layers_whose_kernels_differ_on_the_cpu_can_be_traced_and_copied(gpu, make):
    model, x = make().cuda().eval(), torch.randn(2, 1, 4, device="cuda")
    traced = copy.deepcopy(torch.jit.trace(model, x))
    torch.testing.assert_close(traced(x), model(x))
    assert gpu.findings == []
