"""What a program sees of the simulated GPU's memory."""

import copy
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.cuda import memory_allocated, memory_reserved
from torch.nn.attention import SDPBackend, sdpa_kernel

import samedevice as sd

MIB, GIB = 1 << 20, 1 << 30


def block(mebibytes, device="cuda"):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device=device)


@pytest.fixture(params=[{}, {"gpu": "h200"}, {"values": False}], ids=["plain", "card", "no values"])
def gpu(request):
    with sd.simulate(gpus=2, **request.param) as simulation:
        yield simulation


def test_blocks_are_rounded_cached_and_released(gpu):
    small, large = torch.zeros(10, device="cuda"), block(3)
    assert (memory_allocated(), memory_reserved()) == (512 + 3 * MIB, 22 * MIB)
    view = large[5:]
    del large
    assert memory_allocated() == 512 + 3 * MIB
    del view
    assert (memory_allocated(), memory_reserved()) == (512, 22 * MIB)
    torch.cuda.empty_cache()
    assert (memory_reserved(), torch.cuda.max_memory_reserved()) == (2 * MIB, 22 * MIB)
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == 512
    assert torch.cuda.memory_stats()["requested_bytes.small_pool.current"] == small.nbytes
    assert [segment["total_size"] for segment in torch.cuda.memory_snapshot()] == [2 * MIB]
    assert "Allocated memory" in torch.cuda.memory_summary()
    assert gpu.memory["cuda:0"].peak_allocated == 512 + 3 * MIB


def test_each_gpu_counts_its_own_and_the_host_counts_for_none(gpu):
    first = block(2)
    held = first.to("cuda:1"), first.cpu(), torch.zeros_like(first, device="cpu"), block(4, 1)
    assert (memory_allocated(0), memory_allocated(1)) == (2 * MIB, 6 * MIB)
    assert torch.cuda.max_memory_allocated(0) == 2 * MIB
    assert list(gpu.memory) == ["cuda:0", "cuda:1"] and held


def test_a_stream_does_not_reuse_anothers_blocks(gpu):
    block(12)
    with torch.cuda.stream(torch.cuda.Stream()):
        block(12)
    assert memory_reserved() == 24 * MIB


def test_copies_loads_and_resizes_count(gpu, tmp_path):
    tensor = torch.empty(MIB, device="cuda")
    torch.save(tensor, tmp_path / "tensor.pt")
    held = copy.deepcopy(tensor), torch.load(tmp_path / "tensor.pt")
    assert memory_allocated() == 12 * MIB and held[1].is_cuda
    tensor.untyped_storage().resize_(0)
    assert memory_allocated() == 8 * MIB


def test_gradients_and_optimizer_state_count(gpu):
    weight = nn.Parameter(torch.ones(MIB, device="cuda"))
    optimizer = torch.optim.Adam([weight])
    weight.exp().sum().backward()
    assert memory_allocated() == 8 * MIB
    optimizer.step()
    assert memory_allocated() == 16 * MIB
    optimizer.zero_grad()
    assert memory_allocated() == 12 * MIB


def test_threads_share_one_allocator(gpu):
    kept = []

    def work():
        kept.extend(block(1) for _ in range(50) if block(2) is not None)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert memory_allocated() == 200 * MIB


def test_small_tensors_count_again_once_the_program_asks():
    with sd.simulate():
        weight = nn.Parameter(torch.ones(1, device="cuda"))
        for _ in range(5100):
            weight.neg()
        before = memory_allocated()
        held = weight.neg()
        assert (before, memory_allocated()) == (512, 1024) and held.is_cuda


@pytest.mark.parametrize(
    ("name", "reported", "capability", "gibibytes"),
    [
        ("T4", "Tesla T4", (7, 5), 14),
        ("RTX 4090", "4090", (8, 9), 23),
        ("a100-80GB", "A100", (8, 0), 79),
    ],
)
def test_a_card_has_its_name_capability_and_memory(name, reported, capability, gibibytes):
    with sd.simulate(gpu=name) as simulation:
        assert reported in torch.cuda.get_device_name()
        assert torch.cuda.get_device_capability() == capability
        assert torch.cuda.is_bf16_supported(including_emulation=False) == (capability >= (8, 0))
        free, total = torch.cuda.mem_get_info()
        assert total == torch.cuda.get_device_properties(0).total_memory
        assert total // GIB == gibibytes
        block(20)
        assert torch.cuda.mem_get_info()[0] == free - 20 * MIB
    assert simulation.memory["cuda:0"].capacity == free < total


def test_a_t4_has_no_flash_attention():
    def attend():
        query = torch.ones(1, 2, 8, 16, dtype=torch.half, device="cuda")
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(query, query, query)

    with sd.simulate(gpu="l4"):
        assert attend().eq(1).all()
    with sd.simulate(gpu="t4"), pytest.raises(RuntimeError, match="No available kernel"):
        attend()


@pytest.mark.parametrize("values", [True, False])
def test_a_program_can_catch_the_error_and_halve_its_batch(values):
    gc.disable()  # a reference cycle must not keep the failed attempt's memory
    try:
        with sd.simulate(gpu_memory="100MiB", values=values) as simulation:
            weight, rows = torch.ones(MIB // 4, device="cuda", requires_grad=True), 1 << 20
            while True:
                try:
                    (torch.ones(rows, 1, device="cuda") * weight).relu().sum().backward()
                    break
                except torch.OutOfMemoryError as error:
                    assert str(error).startswith("CUDA out of memory. Tried to allocate")
                    rows //= 2
            assert torch.cuda.memory_stats()["num_ooms"] == 15
    finally:
        gc.enable()
    assert rows == 32
    assert simulation.findings == []
    assert {warning.kind for warning in simulation.warnings} == {"out-of-memory"}


def test_the_cache_is_released_before_memory_runs_out_but_a_split_segment_is_not():
    with sd.simulate(gpu_memory=64 * MIB):
        block(40)
        block(60)
        assert torch.cuda.memory_stats()["num_alloc_retries"] == 1
        pin = block(2)
        with pytest.raises(torch.OutOfMemoryError, match=r"2\.00 MiB is allocated by PyTorch"):
            block(60)
        assert pin.is_cuda


def test_a_fraction_lowers_the_limit():
    with sd.simulate(gpu_memory="1GiB"):
        torch.cuda.set_per_process_memory_fraction(0.25)
        block(256)
        with pytest.raises(torch.OutOfMemoryError, match=r"256\.00 MiB allowed"):
            block(258)


def test_with_no_limit_nothing_runs_out_and_the_report_warns():
    with sd.simulate(values=False) as simulation:
        block(20 * 1024)
        assert torch.cuda.mem_get_info() == (0, 16 * GIB)
    assert simulation.memory["cuda:0"].capacity is None
    (warning,) = simulation.warnings
    assert warning.kind == "memory-over-capacity" and "20.00 GiB" in warning.message


def test_a_graph_reuses_and_keeps_a_pool_of_its_own(gpu):
    x, graph = torch.ones(3 * MIB, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.copy_(x.neg().abs().neg().abs().neg())
    graph.replay()
    torch.cuda.empty_cache()
    assert (memory_allocated(), memory_reserved()) == (12 * MIB, 3 * 12 * MIB)
    del graph
    torch.cuda.empty_cache()
    assert memory_reserved() == 12 * MIB
