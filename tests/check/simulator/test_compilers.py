"""`torch.compile` with CUDA graphs, `flex_attention`, ONNX export and the hub's kernels."""

import io
import sys
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import while_loop
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import samedevice as sd

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


def graphed(function):
    return torch.compile(function, mode="reduce-overhead")


def overwritten():
    return pytest.raises(RuntimeError, match="overwritten by a subsequent run")


@pytest.fixture
def x(gpu):
    return torch.ones(2, device="cuda")


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "reduce-overhead"},
        pytest.param({"mode": "max-autotune"}, marks=pytest.mark.slow),
        pytest.param({"options": {"triton.cudagraphs": True}}, marks=pytest.mark.slow),
    ],
)
def test_an_output_and_its_views_last_until_the_next_call(gpu, x, options):
    double = torch.compile(lambda x: {"y": x * 2}, **options)
    first = double(x)["y"]
    view, kept = first[:1], first.clone()
    assert double(x)["y"].equal(kept)
    assert (first.shape, first.is_cuda) == ((2,), True)
    for use in (first.sum, view.tolist, lambda: x + first):
        with overwritten():
            use()
    assert {warning.kind for warning in gpu.warnings} == {"compiled-output-overwritten"}


def test_a_replay_overwrites_in_silence_and_may_be_given_its_own_output(gpu, x):
    double = graphed(lambda x: x * 2)
    double(x), double(x)
    first = double(x)
    assert double(first).tolist() == [4, 4]
    assert gpu.findings == []
    first.sum()
    assert [finding.kind for finding in gpu.findings] == ["compiled-output-overwritten"]


def test_outputs_last_while_a_backward_pass_is_outstanding(x):
    model = graphed(nn.Linear(2, 2).cuda())
    first, second = model(x), model(x)
    (first + second).sum().backward()
    assert first.equal(second)
    model(x)
    with overwritten():
        first.sum()


def test_marked_steps_replace_the_guess(x):
    double, negate = graphed(lambda x: x * 2), graphed(lambda x: -x)
    torch.compiler.cudagraph_mark_step_begin()
    result = negate(double(x))
    assert result.tolist() == [-2, -2]
    torch.compiler.cudagraph_mark_step_begin()
    double(x)
    with overwritten():
        result.sum()


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.compile(lambda x: x * 2),
        lambda: torch.compile(lambda x: x * 2, mode="max-autotune-no-cudagraphs"),
        lambda: torch.compile(lambda x: x * 2, mode="reduce-overhead", disable=True),
        lambda: graphed(lambda x: x[:1]),
        lambda: graphed(lambda x: x.add_(1) * 2),
        lambda: graphed(lambda x: x * x.sum().item()),
        lambda: graphed(lambda x: torch.ones(2) * 2),
        lambda: graphed(lambda x: torch.compiler.disable(lambda y: y.clone())(x * 2)),
    ],
)
def test_what_no_graph_surely_owns_is_left_alone(gpu, x, make):
    function = make()
    results = [function(x) for _ in range(5)]
    assert torch.cat(results).sum() > 0
    assert gpu.findings == gpu.warnings == []


def test_flex_attention_has_the_values_and_gradients_of_plain_attention(gpu):
    q = torch.randn(1, 2, 128, 16, device="cuda", requires_grad=True)
    slopes = torch.zeros(2, device="cuda", requires_grad=True)
    causal = create_block_mask(lambda b, h, i, j: i >= j, None, None, 128, 128, device="cuda")
    result = torch.compile(flex_attention)(
        q, q, q, lambda score, b, h, i, j: score + slopes[h] * (i - j), causal
    )
    expected = F.scaled_dot_product_attention(q, q, q, is_causal=True)
    torch.testing.assert_close(result, expected)
    gradient, for_slopes = torch.autograd.grad(result.sum(), (q, slopes))
    torch.testing.assert_close(gradient, *torch.autograd.grad(expected.sum(), q))
    assert for_slopes.is_cuda and for_slopes.ne(0).all()
    with torch.autocast("cuda", torch.bfloat16):
        assert flex_attention(q, q, q).dtype is torch.bfloat16
    assert gpu.findings == gpu.warnings == []


@pytest.mark.slow
def test_flex_attention_refuses_a_table_on_the_cpu(gpu):
    q, table = torch.randn(1, 2, 128, 16, device="cuda"), torch.zeros(2)
    with pytest.raises(RuntimeError, match="same device"):
        flex_attention(q, q, q, lambda score, b, h, i, j: score + table[h])


def test_control_flow_has_gradients(gpu):
    x, start = torch.ones(2, device="cuda", requires_grad=True), torch.zeros((), device="cuda")
    y = torch.cond(x.sum() > 0, lambda x: x * 3, torch.neg, (x,))
    _, y = while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * 2), (start, y))
    y.sum().backward()
    assert (x.grad.is_cuda, x.grad.tolist()) == (True, [12, 12])


class NamesItsDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(2, 2), nn.BatchNorm1d(2)

    def forward(self, x):
        shift = torch.ones(2, device="cuda") + torch.ones(2).to("cuda:0") + torch.ones(2).cuda()
        return self.norm(self.layer(x)) + shift


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_onnx_export_from_the_gpu_gives_the_models_function(gpu, tmp_path, dynamo):
    runtime = pytest.importorskip("onnxruntime")
    model, x = NamesItsDevice().cuda().eval(), torch.randn(3, 2, device="cuda")
    with torch.device("cuda"):
        torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    (result,) = session.run(None, {"x": x.cpu().numpy()})
    torch.testing.assert_close(torch.from_numpy(result), model(x).cpu())
    assert model.layer.weight.is_cuda
    assert gpu.findings == gpu.warnings == []


@pytest.mark.slow
def test_onnx_export_of_a_script_on_the_gpu(gpu):
    onnx, file = pytest.importorskip("onnx"), io.BytesIO()
    script = torch.jit.script(nn.Linear(2, 2).cuda())
    torch.onnx.export(script, (torch.ones(3, 2).cuda(),), file, dynamo=False)
    assert len(onnx.load_from_string(file.getvalue()).graph.initializer) == 2


@pytest.mark.slow
@pytest.mark.sample
def test_onnx_export_with_an_example_on_the_cpu_fails_as_on_a_gpu(gpu):
    model = NamesItsDevice().cuda()
    with pytest.raises(RuntimeError, match="same device"):
        torch.onnx.export(model, torch.ones(3, 2), io.BytesIO(), dynamo=False)
    assert model.norm.training


@pytest.mark.slow
def test_hub_kernels_are_not_fetched():
    kernels = pytest.importorskip("kernels")
    with pytest.raises(FileNotFoundError), sd.simulate() as gpu:
        model = nn.Linear(2, 2).cuda()
        assert kernels.kernelize(model, mode=kernels.Mode.INFERENCE) is model
        kernels.get_kernel("example/activation")
    assert [finding.kind for finding in gpu.findings] == ["not-simulated"]


def test_a_programs_own_module_named_kernels_is_left_alone(monkeypatch):
    module = ModuleType("kernels")
    exec("def get_kernel(): return 'own'", vars(module))
    monkeypatch.setitem(sys.modules, "kernels", module)
    with sd.simulate():
        assert module.get_kernel() == "own"


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        (lambda x: x + torch.ones(1, device=x.device), []),
        (lambda x: (torch._dynamo.graph_break(), x + 1)[1], ["not-simulated"]),
        (lambda x: x + 1 if x.sum() > 0 else x, None),
    ],
)
def test_a_full_graph_passes_only_if_it_can_be_traced(gpu, x, function, kinds):
    compiled = torch.compile(fullgraph=True)(function)
    if kinds is None:
        with pytest.raises(Exception, match=r"Data-dependent|Dynamic control flow"):
            compiled(x)
    else:
        assert compiled(x).equal(x + 1) and [finding.kind for finding in gpu.findings] == kinds
