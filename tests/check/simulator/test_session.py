import copy
import gc
import os
import sys
import threading
import warnings

import pytest
import torch
from torch import nn

import samedevice as sd
from samedevice.check.findings import Transfers
from samedevice.check.simulator import versions


def mix():
    return torch.ones(2, device="cuda") + torch.ones(2)


def snapshot():
    owners = [
        torch, torch._C, torch._C._autograd, torch._C.ScriptFunction, torch.Tensor, nn.Module,
        torch.UntypedStorage, torch.autograd, torch.autograd.Function, torch.cuda, torch.version,
        torch.cuda.graphs, torch.backends.cuda, torch.overrides, torch.optim.Optimizer, torch.jit,
        torch.distributed, threading.Thread, warnings,
    ]  # fmt: skip
    return (
        [{name: id(value) for name, value in vars(owner).items()} for owner in owners],
        dict(os.environ),
        list(sys.meta_path),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch.empty(0).device,
        torch.cuda.is_available(),
    )


def busy_program():
    torch.set_default_device("cuda:1")
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2)).sum().backward()
    optimizer.step()
    torch.cuda.set_device(1)
    copy.deepcopy(model)(torch.ones(2, device="cpu"))


def test_leaves_pytorch_as_it_found_it_even_after_a_fault():
    for _ in range(2):  # the first round lets PyTorch finish its own lazy imports
        before = snapshot()
        with pytest.raises(RuntimeError, match="same device"), sd.simulate(gpus=2):
            busy_program()
    assert snapshot() == before
    assert torch.Tensor(2).device == torch.FloatTensor(2).device == torch.device("cpu")
    assert torch.UntypedStorage(4).device == torch.device("cpu")


def test_tensors_are_on_the_cpu_afterwards_and_on_the_gpu_again_in_the_next_simulation():
    with sd.simulate():
        tensor = torch.arange(3, device="cuda")
    assert (tensor + torch.ones(3)).numpy().tolist() == [1, 2, 3]
    with sd.simulate():
        assert tensor.is_cuda


def test_an_uncaught_fault_is_a_finding_and_explains_itself_in_a_note():
    with pytest.raises(RuntimeError) as caught, sd.simulate() as gpu:
        mix()
    (finding,) = gpu.findings
    assert (finding.at.function, finding.exception, gpu.warnings) == ("mix", "RuntimeError", [])
    assert "error[device-mismatch]" in caught.value.__notes__[0]


def test_a_caught_fault_is_a_warning(gpu):
    for _ in range(3):
        with pytest.raises(RuntimeError):
            mix()
    assert gpu.findings == []
    assert [(w.kind, w.count) for w in gpu.warnings] == [("device-mismatch", 3)]


def test_a_fault_that_is_wrapped_in_another_exception_is_still_the_finding():
    with pytest.raises(ValueError, match="wrapped"), sd.simulate() as gpu:
        try:
            mix()
        except RuntimeError as error:
            raise ValueError("wrapped") from error
    assert [finding.kind for finding in gpu.findings] == ["device-mismatch"]


def test_keep_going_lists_each_distinct_fault_once_and_computes_the_right_values():
    with sd.simulate(keep_going=True) as gpu:
        layer = nn.Linear(2, 1, bias=False)
        nn.init.ones_(layer.weight)
        for _ in range(5):
            total = layer(torch.ones(2, device="cuda"))
            total = total * torch.full((1,), 3.0)
            values = total.detach().numpy()
        total.backward()
        assert total.is_cuda
        assert not layer.weight.grad.is_cuda
    assert values.tolist() == [6.0]
    kinds = ["module-not-moved", "device-mismatch", "numpy-on-gpu-tensor"]
    assert [(finding.kind, finding.count) for finding in gpu.findings] == [(k, 5) for k in kinds]


def test_counts_are_readable_while_it_runs(gpu):
    tensor = torch.ones(2).to("cuda:1")
    assert gpu.operators == {"cpu": 1, "cuda:1": 1}
    tensor.sum().item()
    assert gpu.operators == {"cpu": 1, "cuda:1": 3}
    assert gpu.transfers == Transfers(to_device=1, to_host=1, syncs=2)


def test_a_simulation_inside_another_has_its_own_gpus_and_results(gpu):
    with sd.simulate(gpus=3, keep_going=True) as inner:
        assert torch.cuda.device_count() == 3
        mix()
    assert torch.cuda.device_count() == 2
    assert (len(inner.findings), gpu.findings) == (1, [])
    with pytest.raises(RuntimeError):
        mix()


def test_can_be_started_and_stopped_by_hand_as_in_a_notebook():
    gpu = sd.simulate().start()
    try:
        cell = compile("x = torch.ones(2).cuda()\nx + torch.ones(2)", "<cell-1>", "exec")
        with pytest.raises(RuntimeError, match="same device"):
            exec(cell, {"torch": torch})
        with pytest.raises(RuntimeError, match="already running"):
            gpu.start()
    finally:
        gpu.stop()
    assert str(gpu.warnings[0].at) == "<cell-1>:2"


def test_simulations_must_end_in_reverse_order(gpu):
    with sd.simulate(), pytest.raises(RuntimeError, match="still running"):
        gpu.stop()


def test_what_was_imported_during_a_simulation_still_works_afterwards():
    with sd.simulate():
        from torch import Generator, LongTensor, from_numpy
    assert (
        from_numpy(torch.ones(1).numpy()).type(LongTensor).dtype
        == LongTensor(1).dtype
        == torch.int64
    )
    assert torch.rand(1, generator=Generator()).is_cpu


@pytest.mark.parametrize("gpus", [0, -1, 17, 1.5, "2", True])
def test_refuses_a_bad_number_of_gpus(gpus):
    with pytest.raises(ValueError, match="from 1 to 16"):
        sd.simulate(gpus=gpus)


def test_warns_of_an_untested_torch(monkeypatch):
    monkeypatch.setattr(versions, "TORCH", (3, 1))
    monkeypatch.setattr(torch, "__version__", "3.1.0")
    with sd.simulate() as gpu:
        pass
    assert [(w.kind, "3.1.0" in w.message) for w in gpu.warnings] == [("untested-torch", True)]


@pytest.mark.parametrize(
    ("visible", "count"), [("", 0), ("-1", 0), ("1", 1), ("2,0", 2), ("0,9,1", 1)]
)
def test_cuda_visible_devices_counts_until_first_use(monkeypatch, visible, count):
    with sd.simulate(gpus=3):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert torch.cuda.is_available() == (count > 0)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        assert torch.cuda.device_count() == count
        if count == 0:
            with pytest.raises(RuntimeError, match="No CUDA GPUs are available"):
                torch.ones(1).cuda()


def test_native_warnings_point_at_the_users_line(gpu):
    with pytest.warns(UserWarning, match="To copy construct") as caught:
        torch.tensor(torch.ones(1, device="cuda"))
    assert caught[0].filename == __file__


def test_a_saved_tensor_stays_on_its_gpu_when_garbage_is_collected(gpu, tmp_path):
    tensor = torch.ones(2, device="cuda")
    torch.save(tensor, tmp_path / "tensor.pt")
    gc.collect()
    assert tensor.is_cuda
