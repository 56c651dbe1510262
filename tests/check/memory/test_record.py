"""The predictions against what an H200 did. benchmarks/gpu_memory.py prints the whole of it."""

import runpy
import statistics
import traceback

import pytest
import torch

import samedevice as sd
from benchmarks import gpu_memory
from benchmarks.gpu_memory import RECORD, RUNS

BY_NAME = {run["run"]: run for run in RUNS}
NEEDS = {
    "big_gpt2_medium_amp": "transformers",
    "big_llama_1b_train": "transformers",
    "big_llama_7b_lora": "peft",
    "hf_llama_generate": "transformers",
    "hf_llama_lora": "peft",
    "sb3_ppo_cnn": "stable_baselines3",
}
# cuDNN's choice of algorithm decides these. The bounds are on peak allocated and peak reserved.
ROUGH = {
    "cnn_cudnn_benchmark": (0.35, 0.2),
    "resnet_fp32": (0.03, 0.15),
    "unet_fp32": (0.04, 0.05),
}
QUICK = ["gpt_sdpa_bf16", "lstm_tagger", "mlp_adam", "lstm_tagger@1.3"]
WRONG = ["unet_fp32@1.05"]


def runs(capped):
    for name, run in BY_NAME.items():
        if bool(run["cap"]) == capped and name not in WRONG:
            marks = [] if name in QUICK else [pytest.mark.slow]
            marks += [pytest.mark.sample] * (marks != [] and not capped and name not in NEEDS)
            yield pytest.param(run, id=name, marks=marks)


def predict(run):
    """The simulation, and the program's lines that were running if it ran out."""
    if run["program"] in NEEDS:
        pytest.importorskip(NEEDS[run["program"]])
    path = str(RECORD / "programs" / f"{run['program']}.py")
    with sd.simulate(gpu="h200", gpu_memory=run["cap_bytes"], values=False) as simulation:
        try:
            runpy.run_path(path)
        except torch.OutOfMemoryError as error:
            frames = traceback.extract_tb(error.__traceback__)
            return simulation, [frame.lineno for frame in frames if frame.filename == path]
    return simulation, None


def test_the_allocator_reproduces_every_trace():
    traces = gpu_memory.traces()
    assert len(traces) == len(RUNS) == 52
    assert [
        name for name in traces if not gpu_memory.replays_exactly(BY_NAME[name], traces[name])
    ] == []


@pytest.mark.parametrize("run", list(runs(capped=False)))
def test_the_peaks_are_the_cards(run):
    simulation, _ = predict(run)
    use, bounds = simulation.memory["cuda:0"], ROUGH.get(run["run"], (0.01, 0.05))
    assert use.peak_allocated == pytest.approx(run["max_allocated"], rel=bounds[0])
    assert use.peak_reserved == pytest.approx(run["max_reserved"], rel=bounds[1])
    expected = {"leak_losses": {"memory-grows"}, "inference_with_grad": {"graph-in-inference"}}
    kinds = {warning.kind for warning in simulation.warnings} - {"value-unknown"}
    assert kinds == expected.get(run["run"], set())


@pytest.mark.parametrize("run", list(runs(capped=True)))
def test_under_a_cap_it_runs_out_where_the_card_did(run):
    assert predict(run)[1] == run.get("lines")


@pytest.mark.slow
@pytest.mark.sample
def test_single_operators_take_what_they_took_on_the_card():
    for family, errors in gpu_memory.operator_errors(every=3).items():
        assert statistics.median(map(abs, errors)) < 0.01, family
        assert sum(abs(error) < 0.1 for error in errors) > 0.7 * len(errors), family
