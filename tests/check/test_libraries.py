"""Other people's training code, unmodified, on the simulated GPU."""

import functools
from importlib.util import find_spec
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")

pytestmark = pytest.mark.slow


MODES = {"plain": [], "card": ["--gpu", "a100"], "no-values": ["--gpu", "a100", "--no-values"]}


@pytest.fixture(params=MODES.values(), ids=MODES)
def check(check, request):
    """Every program runs in every mode, so that the modes cannot drift apart."""
    return functools.partial(check, *request.param)


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}, in `compat`")


def assert_trained_on_gpu(result, warnings=()):
    assert (result.status, result.kinds()) == (0, []), result.stderr
    assert result.kinds("warnings") == list(warnings), result.stderr
    assert result.report["operators"]["cuda:0"] > 10


@pytest.mark.sample
@pytest.mark.parametrize("algorithm", ["PPO", "DQN", "SAC", "MaskablePPO", "RecurrentPPO"])
def test_stable_baselines3(check, algorithm):
    assert_trained_on_gpu(check(PROGRAMS / "sb3.py", algorithm))


@needs("lightning")
@pytest.mark.parametrize(
    "precision", ["32", pytest.param("16-mixed", marks=pytest.mark.sample), "bf16-mixed"]
)
def test_lightning(check, precision):
    assert_trained_on_gpu(check(PROGRAMS / "lightning_trainer.py", precision))


@needs("transformers")
@pytest.mark.parametrize(
    "precision", ["fp32", pytest.param("fp16", marks=pytest.mark.sample), "bf16"]
)
def test_transformers(check, precision):
    assert_trained_on_gpu(check(PROGRAMS / "transformers_trainer.py", precision))


@pytest.mark.sample
def test_distributed_data_parallel(check, loopback):
    result = check("--gpus", "2", PROGRAMS / "distributed.py", env=loopback)
    assert_trained_on_gpu(result, warnings=["not-simulated"])


def test_two_ranks_on_one_gpu(check, loopback):
    result = check(PROGRAMS / "distributed.py", "0", env=loopback)
    assert result.kinds() == ["ranks-share-a-gpu"], result.stderr


def test_fsdp2(check, loopback):
    result = check("--gpus", "2", PROGRAMS / "fsdp.py", env=loopback)
    assert_trained_on_gpu(result, warnings=["not-simulated"])


@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float16", marks=pytest.mark.sample), "bfloat16"]
)
def test_a_small_gpt(check, dtype):
    assert_trained_on_gpu(check(PROGRAMS / "nanogpt.py", dtype))


@needs("ray")
def test_rllib_with_a_local_learner(check, loopback):
    assert_trained_on_gpu(check(PROGRAMS / "rllib_ppo.py", "local", env=loopback))


@needs("ray")
def test_rllib_with_a_remote_learner_on_half_a_gpu_and_remote_runners(check, loopback):
    result = check(PROGRAMS / "rllib_ppo.py", "remote", env=loopback)
    assert_trained_on_gpu(result, warnings=["not-simulated"])  # its learners ask for NCCL


@needs("ray")
@pytest.mark.sample
def test_rllib_whose_model_moves_only_a_copy_is_traced_to_the_batch(check, loopback):
    result = check(PROGRAMS / "rllib_ppo.py", "copy-moved", env=loopback)
    assert result.kinds() == ["only-copy-moved"], result.stderr
    stray = result.report["findings"][0]["tensors"][0]
    assert stray["device"] == "cpu"
    assert stray["name"].endswith("policy_batches['default_policy']['actions']")


@needs("ray")
def test_ray_workers_on_quarter_gpus(check, loopback, marked_line):
    program = PROGRAMS / "ray_fractions.py"
    assert check("--gpus", "2", program, env=loopback).status == 0
    (finding,) = check("--gpus", "2", program, "faulty", env=loopback).report["findings"]
    assert finding["at"]["line"] == marked_line(program, "FAILS")
    assert finding["tensors"][0]["origin"]["line"] == marked_line(program, "ORIGIN")


@needs("ray")
def test_a_fault_that_kills_a_tune_trial_is_a_finding(check, loopback, marked_line):
    program = PROGRAMS / "ray_tune.py"
    result = check(program, env=loopback)
    assert (result.status, result.kinds()) == (1, ["optimizer-option-on-wrong-device"]), (
        result.stderr
    )
    (finding,) = result.report["findings"]
    assert finding["at"]["line"] == marked_line(program, "FAILS")
    assert finding["tensors"][0]["origin"]["line"] == marked_line(program, "ORIGIN")


@needs("transformers")
def test_transformers_with_weights_too_large_to_compute(check):
    assert_trained_on_gpu(check(PROGRAMS / "transformers_large.py"))


@needs("accelerate")
def test_accelerates_offloading(check):
    assert_trained_on_gpu(check(PROGRAMS / "offloading.py"))


@pytest.mark.sample
def test_tensor_parallelism(check, loopback):
    result = check(PROGRAMS / "tensor_parallel.py", env=loopback)
    assert_trained_on_gpu(result, warnings=["not-simulated"])
