"""On the simulated GPU, every deterministic operator gives the CPU's values and gradients."""

import contextlib
import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves

import samedevice as sd
from tools.oracle import verdicts
from tools.oracle.families import families

SAMPLES = 3

pytestmark = pytest.mark.filterwarnings("ignore")


def outcome(call, device):
    """The results and the gradients, with the devices that they were on."""
    args, kwargs = call.placed([device] * len(call.positions))
    inputs = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
    results = tree_leaves(call.function(*args, **kwargs))
    gradients = []
    with contextlib.suppress(RuntimeError, NotImplementedError, TypeError, IndexError):
        first = inputs[0].requires_grad_()
        tree_leaves(call.function(*args, **kwargs))[0].abs().sum().backward()
        gradients = [first.grad]
        assert first.grad is None or first.grad.device == first.device
    return [v.detach().cpu() if torch.is_tensor(v) else v for v in results + gradients]


def is_deterministic(op, call):
    state = torch.get_rng_state()
    call.on("cpu")
    seeds_itself = op.op.__name__ == "<lambda>" and "wrapper_set_seed" in op.op.__code__.co_names
    draws = not torch.equal(state, torch.get_rng_state())
    return not (draws or op.has_nondeterministic_output or (seeds_itself and _draws(op, call)))


def _draws(op, call):
    with sd.simulate():
        torch.cuda.init()
        call.on("cuda")
        return torch.cuda.default_generators[0].get_offset() > 0


def compare(names):
    families()
    from tools.oracle import operators

    compared, record = set(), verdicts.load("operators")
    for name in names:
        op = operators.OPERATORS.get(name)
        refused = not all(
            v.startswith("ok") for k, v in record[name].items() if k.endswith(") on cuda:0")
        )
        if op is None or refused or name.startswith("histogram"):
            continue  # CUDA itself refuses it, which test_oracle covers
        for call in itertools.islice(operators.samples(op, operators.usual_dtype(op)), SAMPLES):
            if call.works_on("cpu") and is_deterministic(op, call):
                expected = outcome(call, "cpu")
                with sd.simulate():
                    actual = outcome(call, "cuda")
                exact = {"rtol": 0, "atol": 0, "equal_nan": True}
                torch.testing.assert_close(
                    actual, expected, **exact, msg=lambda m, n=name: f"{n}: {m}"
                )
                compared.add(name)
    return compared


def test_a_slice_of_the_operators():
    assert len(compare(sorted(verdicts.load("operators"))[::20])) > 25


@pytest.mark.slow
@pytest.mark.sample
def test_every_operator():
    compared = compare(verdicts.load("operators"))
    print(f"{len(compared)} operators compared")
    assert len(compared) > 600
