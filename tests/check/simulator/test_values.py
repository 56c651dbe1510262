"""On the simulated GPU, every deterministic operator gives the CPU's values and gradients."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves

import samedevice as sd
from tools.oracle import verdicts
from tools.oracle.families import families

SAMPLES = 3
TYPES = verdicts.load("dtypes")

pytestmark = pytest.mark.filterwarnings("ignore")


def results_of(call, device):
    return [v.cpu() if torch.is_tensor(v) else v for v in tree_leaves(call.on(device))]


def gradient_of(call, device):
    args, kwargs = call.placed([device] * len(call.positions))
    first = tree_leaves(args)[0].requires_grad_()
    tree_leaves(call.function(*args, **kwargs))[0].abs().sum().backward()
    assert first.grad.device == first.device
    return first.grad.cpu()


def runs_on_cuda(name):
    """What CUDA itself refuses, with every tensor on one GPU, is for test_oracle."""
    recorded = TYPES.get(name, {})
    return verdicts.is_accepted(recorded.get("torch.float32", "ok"))


def compare(step):
    """Compare every `step`th operator. Returns how many had values, and gradients, to compare."""
    families()
    from tools.oracle import operators

    compared = {results_of: set(), gradient_of: set()}
    for name, op in list(operators.OPERATORS.items())[::step]:
        is_arbitrary = getattr(op, "has_nondeterministic_output", False)
        if is_arbitrary or "empty" in name or not runs_on_cuda(name):
            continue
        calls = itertools.islice(operators.samples(op, operators.usual_dtype(op)), SAMPLES)
        for call, outcome in itertools.product(calls, compared):
            try:
                expected = outcome(call, "cpu")
            except Exception:
                continue  # nothing to differentiate, or the CPU cannot run it
            with sd.simulate():
                torch.cuda.init()
                actual = outcome(call, "cuda")
                has_drawn = torch.cuda.default_generators[0].get_offset() > 0
            if not has_drawn:
                exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
                torch.testing.assert_close({name: actual}, {name: expected}, **exactly)
                compared[outcome].add(name)
    return [len(names) for names in compared.values()]


def test_a_slice_of_the_operators():
    values, gradients = compare(step=20)
    assert values > 25
    assert gradients > 15


@pytest.mark.slow
@pytest.mark.sample
def test_every_operator():
    values, gradients = compare(step=1)
    print(f"equal values for {values} operators, and equal gradients for {gradients}")
    assert values > 600
    assert gradients > 450
