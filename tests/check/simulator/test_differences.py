"""Results that differ on a GPU: a warning where it matters, and silence elsewhere."""

from contextlib import ExitStack, nullcontext

import pytest
import torch
from torch import nn

import samedevice as sd
from samedevice.check.simulator import versions

TIES, DUPLICATES, TF32 = "ties-reordered", "duplicate-index-write", "tf32-rounding"
RNG = "gpu-rng-not-restored"
SETUP = """
torch.manual_seed(0)
keys = torch.tensor([1.0, 3.0, 1.0, 2.0], device="cuda")
twice, once = torch.tensor([0, 1, 0]).cuda(), torch.tensor([2, 1, 0]).cuda()
images, kernel = torch.randn(1, 8, 5, 5).cuda(), torch.randn(8, 8, 3, 3).cuda()
out, exact = F.conv2d(images, kernel), F.conv2d(images.double(), kernel.double())
"""
PROGRAMS = {
    "keys.argsort().tolist()": TIES,
    "keys[keys.sort().indices]": TIES,
    "keys.topk(3).indices.tolist()": TIES,
    "keys.topk(2).indices.tolist()": None,
    "keys.topk(3).values.sum(); keys.sort()[0].tolist()": None,
    "keys.argsort(stable=True).tolist()": None,
    "keys.cpu().argsort().tolist()": None,
    "keys.masked_fill(keys < 2, -torch.inf).argsort().tolist()": None,
    "assert torch.zeros(33).cuda().argsort().tolist() == list(range(33))": None,
    "keys[twice] = keys[1:] * 2": DUPLICATES,
    "keys[[0, 1, 0]] = keys[1:] * 2": DUPLICATES,
    "assert keys.index_put((twice,), keys[1:]).is_cuda": DUPLICATES,
    "keys.scatter(0, twice, keys * keys.cumsum(0))": DUPLICATES,
    "keys.index_copy_(0, twice, keys[1:] * 2)": DUPLICATES,
    "keys[once] = keys[1:] * 2": None,
    "keys[twice] = 5.0; keys[twice] += 1": None,
    "keys.index_put((twice,), keys[1:], accumulate=True)": None,
    "keys[once] = keys[1:] * torch.nan": None,
    "(out - exact).abs().max()": TF32,
    "torch.allclose(out.relu(), exact.float().relu(), atol=1e-5)": TF32,
    "torch.testing.assert_close(out.cpu(), F.conv2d(images.cpu(), kernel.cpu()))": TF32,
    "m = nn.GRU(4, 4); y = m(keys.cpu()[None])[0]; m.cuda()(keys[None])[0].cpu().allclose(y)": TF32,
    "torch.allclose(out, exact.float(), atol=0.05)": None,
    "torch.allclose(out, F.conv2d(images, kernel))": None,
    "(out - torch.randn_like(exact)).square().mean(); out - out.detach().clone()": None,
    "with cudnn.flags(True, allow_tf32=False): F.conv2d(images, kernel) - exact": None,
    "torch.linalg.lstsq(keys[:, None].repeat(1, 2), keys[:, None])": "lstsq-needs-full-rank",
    "assert torch.linalg.lstsq(keys[:, None], 2 * keys[:, None])[0].round().item() == 2": None,
    "assert (once.int() // twice.int()).tolist() == [-1, 1, -1]": "integer-division-by-zero",
    "once %= 0": "integer-division-by-zero",
    "once.div(twice, rounding_mode='trunc')": "integer-division-by-zero",
    "once / twice; keys // 0; once // 2": None,
    "s = torch.get_rng_state(); F.dropout(keys); torch.set_rng_state(s); F.dropout(keys)": RNG,
    "s = torch.get_rng_state(); torch.rand(1); torch.set_rng_state(s); F.dropout(keys)": None,
    "s, t = torch.get_rng_state(), torch.cuda.get_rng_state(); F.dropout(keys)\n"
    "torch.set_rng_state(s); torch.cuda.set_rng_state(t); F.dropout(keys)": None,
    "with torch.random.fork_rng([]): F.dropout(keys)\nF.dropout(keys)": None,
}
ASSERTIONS = [
    "keys[twice + 4]",
    "keys[[0, 9]] = 1.0",
    "keys.index_select(0, twice + 4)",
    "keys.index_add(0, twice + 4, keys[1:])",
    "keys.scatter(0, twice - 1, 1.0)",
    "keys.take(twice + 4)",
    "F.nll_loss(keys.expand(3, 4), twice + 4)",
    "F.embedding_bag(twice[None] + 4, keys[:, None])",
    "keys.bernoulli()",
    "torch.distributions.Categorical(keys * torch.nan, validate_args=False).sample()",
]


def run(program, file="<program>"):
    names = {"torch": torch, "nn": nn, "F": nn.functional, "cudnn": torch.backends.cudnn}
    exec(compile(SETUP + program, file, "exec"), names)


@pytest.mark.filterwarnings("ignore:TF32")
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_warning_comes_only_where_the_difference_matters(gpu, program):
    run(program)
    assert gpu.findings == []
    assert [warning.kind for warning in gpu.warnings] == [*filter(None, [PROGRAMS[program]])]


def test_a_librarys_own_choices_are_not_the_users_to_mend(gpu):
    run("keys.argsort().tolist(); keys[twice] = keys[1:] * 2; out - exact", "/site-packages/lib.py")
    assert gpu.warnings == []


@pytest.mark.parametrize("program", ASSERTIONS)
def test_a_kernels_assertion_ends_the_use_of_the_gpu(gpu, program):
    kept = torch.ones(2, device="cuda")
    for step in (lambda: run(program), kept.sum, kept.tolist, torch.cuda.synchronize):
        with pytest.raises(versions.CudaError, match="device-side assert triggered"):
            step()
    assert torch.ones(2).sum() == 2
    assert [(w.kind, w.at.file) for w in gpu.warnings] == [("device-side-assert", "<program>")]


@pytest.mark.parametrize("program", ["keys[4]", "keys[once[0] + 4]", "keys[None][1, twice]"])
def test_a_number_out_of_range_is_caught_on_the_host(gpu, program):
    with pytest.raises(IndexError):
        run(program)
    run("keys.sum()")
    assert gpu.warnings == []


def test_a_cast_saturates(gpu):
    large = torch.tensor([1e30, -1e30, 2.5], device="cuda")
    assert large.to(torch.int32).tolist() == [2**31 - 1, -(2**31), 2]
    assert large.long().tolist() == [2**63 - 1, -(2**63), 2]


@pytest.mark.skipif(versions.TORCH >= (2, 10), reason="later versions configure cuBLAS themselves")
def test_deterministic_products_need_a_workspace(gpu, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    matrix = torch.ones(2, 2, device="cuda")
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="uses CuBLAS"):
            matrix @ matrix
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        assert (matrix @ matrix).sum() == 8
    finally:
        torch.use_deterministic_algorithms(False)


def test_an_integer_division_is_part_of_a_captured_graph():
    with sd.simulate() as gpu:
        numbers, graph = torch.tensor([5, 7], device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            digits = numbers % 4 + 10 * (numbers // 4)
        numbers += 4
        graph.replay()
        assert digits.tolist() == [21, 23]
    assert not gpu.findings


@pytest.mark.parametrize("mode", ["warn", "accumulate", "plain"])
@pytest.mark.parametrize(
    ("index", "shape", "counts"),
    [
        ([0, 2, 3], (4,), "12 vs 16"),
        ([False, True, False, True, True], (1, 4), "12 vs 16"),
        ([0, 2, 3], (3, 1), "12 vs 36"),
        ([0, 1, 2, 3], (4,), None),  # right by chance
        ([2], (4,), None),
        ([0, 2, 3], (3, 4), None),
        ([0, 2, 3], (), None),
    ],
)
def test_old_versions_cannot_broadcast_in_a_sorted_write(mode, index, shape, counts):
    fails = bool(counts) and mode != "plain" and torch.__version__ < "2.8"
    outcome = pytest.raises(RuntimeError, match=counts) if fails else nullcontext()
    with outcome, sd.simulate() as gpu, ExitStack() as scope:
        x, ids = torch.zeros(5, 4, device="cuda"), torch.tensor(index, device="cuda")
        scope.callback(torch.use_deterministic_algorithms, False)
        torch.use_deterministic_algorithms(mode == "warn", warn_only=True)
        if mode == "accumulate":
            x.index_put_((ids,), x.new_ones(shape).squeeze(0), accumulate=True)
        else:
            x[ids] = x.new_ones(shape)
        assert x[ids].all()
    assert [each.kind for each in gpu.findings] == ["index-broadcast"] * fails


def test_a_part_of_a_parameter_can_be_changed_with_deterministic_algorithms_on():
    torch.use_deterministic_algorithms(True)
    try:
        with sd.simulate(gpu="t4") as gpu, torch.no_grad():
            weights = torch.nn.Parameter(torch.zeros(4, device="cuda"))
            weights[2:] += 1
            assert weights.tolist() == [0, 0, 1, 1] and not gpu.findings
    finally:
        torch.use_deterministic_algorithms(False)
