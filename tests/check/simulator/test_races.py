"""Races are reported with both of their lines, and their corrected forms are not."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

from samedevice.check.simulator.ordering import accesses

DOWNLOAD, UPLOAD, STREAM = "download-not-awaited", "pinned-buffer-overwritten", "stream-not-awaited"
FETCH = "pinned.copy_(g, non_blocking=True)"
SEND = "g.copy_(pinned, non_blocking=True)"
SIDE = "s = cuda.Stream(); s.wait_stream(main)"
WAITS = [
    "cuda.synchronize()",
    "main.synchronize()",
    "main.record_event().synchronize()",
    "assert main.record_event().query()",
    "g.sum().item()",
    "c.cuda()",
    "c.copy_(g, non_blocking=True)",  # it is not pinned
    "in_thread(cuda.synchronize)",
]
# Each is what comes first, the earlier line, the later line, and a wait that would part the two.
RACES = [
    (DOWNLOAD, "", "x = g.to('cpu', non_blocking=True)", "x.tolist()", "main.synchronize()"),
    (DOWNLOAD, "", FETCH, "pinned[0] * 2", "main.synchronize()"),
    (DOWNLOAD, "import io", FETCH, "torch.save(pinned, io.BytesIO())", "main.synchronize()"),
    (DOWNLOAD, "import copy", FETCH, "copy.deepcopy(pinned)", "main.synchronize()"),
    (DOWNLOAD, "", FETCH, "pinned.zero_()", "main.synchronize()"),
    (DOWNLOAD, "", FETCH, "pinned.numpy().sum()", "main.synchronize()"),
    (DOWNLOAD, "", FETCH, "c.numpy()[:] = pinned.numpy()", "main.synchronize()"),
    (DOWNLOAD, "", FETCH, "a = np.asarray(pinned).copy()", "main.synchronize()"),
    (DOWNLOAD, "", FETCH, "a = pinned.numpy(); a[0]; main.synchronize()", "main.synchronize()"),
    (DOWNLOAD, "e = main.record_event()", FETCH, "e.synchronize(); pinned.sum()", WAITS[0]),
    (DOWNLOAD, SIDE, f"with cuda.stream(s): {FETCH}", "g.sum().item(); pinned.sum()", WAITS[0]),
    (DOWNLOAD, f"graph = captured(lambda: {FETCH})", "graph.replay()", "pinned.sum()", WAITS[0]),
    (UPLOAD, "", SEND, "pinned.fill_(9)", "main.synchronize()"),
    (UPLOAD, "", "pinned.cuda(non_blocking=True)", "pinned[1, 2] = 9", "main.synchronize()"),
    (UPLOAD, "", SEND, "torch.add(c, 1, out=pinned)", "main.synchronize()"),
    (UPLOAD, "a = pinned.numpy()", SEND, "a[0] = 9; main.synchronize()", "main.synchronize()"),
    (UPLOAD, "a = pinned.numpy()", SEND, f"a[0] = 9; {SEND}", "main.synchronize()"),
    (STREAM, SIDE, "g.add_(1)", "with cuda.stream(s): g * 2", "s.wait_stream(main)"),
    (STREAM, "", "x = g * 2", "with cuda.stream(cuda.Stream()): x.sum()", "cuda.synchronize()"),
    (STREAM, SIDE, "with cuda.stream(s): x = g * 2", "x.tolist()", "main.wait_stream(s)"),
    (STREAM, SIDE, "with cuda.stream(s): g * 2", "g.zero_()", "s.synchronize()"),
    (STREAM, SIDE, "with cuda.stream(s): g[0] = 1", "g[:, 1].sum()", "main.wait_stream(s)"),
    (STREAM, SIDE, "with cuda.stream(s): g[gi] = g + 1", "g.sum()", "main.wait_stream(s)"),
    (STREAM, SIDE, f"with cuda.stream(s): {SEND}", "g + 1", "main.wait_event(s.record_event())"),
    (STREAM, SIDE, f"with cuda.stream(s): {FETCH}", "pinned.cuda()", "main.wait_stream(s)"),
    (
        STREAM,
        f"m = nn.Linear(3, 1).cuda(); {SIDE}",
        "with cuda.stream(s): m(g).sum().backward()",
        "m.weight.grad.sum()",
        "main.wait_stream(s)",
    ),
    (
        STREAM,
        f"graph = captured(lambda: g.add_(1)); {SIDE}",
        "with cuda.stream(s): graph.replay()",
        "g.sum()",
        "main.wait_stream(s)",
    ),
]
CORRECT = [
    *(f"{FETCH}\n{wait}\npinned.sum()" for wait in WAITS),
    f"{FETCH}; pinned.shape, pinned[0], torch.zeros_like(pinned), pinned.to('cpu')",
    f"{FETCH}; pinned.cuda(non_blocking=True); {FETCH}",
    f"{FETCH}; a = pinned.numpy(); main.synchronize(); assert a.sum() == a[1].sum() + 3",
    f"{SEND}; pinned.sum(); pinned.numpy().sum(); main.synchronize()",
    "x = c.cuda(non_blocking=True); c.fill_(9)",
    "pinned[0].cuda(non_blocking=True); pinned[1].fill_(9)",
    "a = pinned.numpy(); pinned[0].cuda(non_blocking=True); a[1] = 9; main.synchronize()",
    "g.copy_(c); x = c.cuda(); s = cuda.Stream()\nwith cuda.stream(s): g + x",
    "x = torch.empty(3, device='cuda'); s = cuda.Stream()\nwith cuda.stream(s): x.zero_()",
    f"{SIDE}\nwith cuda.stream(s): g * 2\ng * 3",
    f"{SIDE}\nwith cuda.stream(s): g[:, 0] = 1\ng[:, 1:].add_(1)",
    f"{SIDE}\nwith cuda.stream(s): g[gi[:1]] = 1\ng[gi[1:]] = 2; g[1].sum()",
    f"{SIDE}; t = cuda.Stream()\nwith cuda.stream(s): g.add_(1)\n"
    "t.wait_stream(s); main.wait_stream(t); g.sum()",
    f"m = nn.Linear(3, 1).cuda(); {SIDE}\nwith cuda.stream(s): y = m(g).sum()\n"
    "main.wait_stream(s); y.backward(); m.weight.grad.sum()",
]


def captured(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return graph


def in_thread(call):
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()


def run(*lines):
    c = torch.arange(6.0).view(2, 3)
    names = {"c": c, "g": c.cuda(), "pinned": c.pin_memory(), "gi": torch.arange(2).cuda()}
    names |= {"cuda": torch.cuda, "main": torch.cuda.current_stream(), "np": np, "nn": nn}
    exec(compile("\n".join(lines), "<program>", "exec"), globals() | names)


@pytest.mark.parametrize(("kind", "setup", "earlier", "later", "wait"), RACES)
def test_a_race_is_reported_with_both_lines(gpu, kind, setup, earlier, later, wait):
    run(setup, earlier, wait, later)
    assert gpu.findings == []
    run(setup, earlier, "", later)
    (finding,) = gpu.findings
    assert (finding.kind, finding.tensors[0].origin.line, finding.at.line) == (kind, 2, 4)
    assert "<program>:2" in finding.cause


@pytest.mark.parametrize("program", CORRECT)
def test_ordered_work_is_no_race(gpu, program):
    run(program)
    gpu.stop()
    assert (gpu.findings, gpu.warnings) == ([], [])


def test_an_array_that_is_never_waited_for_is_reported_at_the_end(gpu):
    kept = torch.ones(2, device="cuda").to("cpu", non_blocking=True).numpy()
    gpu.stop()
    assert ([finding.kind for finding in gpu.findings], kept.tolist()) == ([DOWNLOAD], [1, 1])


def test_a_race_counts_every_time(gpu):
    run(f"for _ in range(5): {FETCH}; pinned.sum(); main.synchronize()")
    assert [finding.count for finding in gpu.findings] == [5]


def test_late_in_a_run_the_origin_stands_for_work_from_before_the_first_stream(gpu, monkeypatch):
    monkeypatch.setattr(accesses, "_CALLS_WITH_LINES", 0)
    run("x = torch.ones(3, device='cuda')", "y = x * 2", "with cuda.stream(cuda.Stream()): y + 1")
    assert [(f.kind, f.tensors[0].origin.line) for f in gpu.findings] == [(STREAM, 1)]


@pytest.mark.parametrize("remedy", ["", "x.record_stream(main)", "s.wait_stream(main)"])
def test_a_prefetched_batch_must_outlive_its_use(gpu, remedy):
    run(
        f"{SIDE}\nfor _ in range(3):",
        "  with cuda.stream(s): x = pinned.cuda(non_blocking=True)",
        f"  main.wait_stream(s); g += x; {remedy}",
        "  del x",
    )
    assert [f.kind for f in gpu.findings] == ([] if remedy else ["freed-while-stream-uses-it"])


def test_events_are_timed_only_once_they_are_waited_for(gpu):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    end.record()
    start.elapsed_time(end)
    end.synchronize()
    start.elapsed_time(end)
    assert [(finding.kind, finding.count) for finding in gpu.findings] == [("event-not-awaited", 1)]


@pytest.mark.parametrize("reader", ["s", "main"])
def test_a_gradient_that_a_hook_put_in_a_bucket_belongs_to_that_stream(gpu, reader):
    run(
        SIDE,
        "w = torch.ones(4, device='cuda', requires_grad=True); bucket = torch.zeros_like(w)",
        "def into_bucket(w):",
        "  s.wait_stream(main)",
        "  with cuda.stream(s): bucket.copy_(w.grad); w.grad.record_stream(s)",
        "  w.grad.data = bucket",
        "w.register_post_accumulate_grad_hook(into_bucket); (w * 2).sum().backward()",
        f"with cuda.stream({reader}): w.grad.sum()",
    )
    assert [f.kind for f in gpu.findings] == ([] if reader == "s" else ["stream-not-awaited"])
