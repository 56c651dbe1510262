"""What is made from the source is current, and a trainer shows its options."""

import inspect
import pydoc

import pytest

import samedevice as sd
from samedevice.training.built_in import BUILT_IN
from tools.reference import generated


def test_the_generated_files_are_current():
    stale = [path.name for path, text in generated().items() if path.read_text("utf-8") != text]
    assert stale == [], "run `python -m tools.reference`"


@pytest.mark.parametrize("kind", BUILT_IN.values())
def test_help_shows_every_option(kind):
    fields, text = kind.algorithm.options_type.offered(), pydoc.plain(pydoc.render_doc(kind))
    parameters = inspect.signature(kind).parameters
    assert [*parameters] == ["env", "config", *fields]
    assert parameters["learning_rate"].default == fields["learning_rate"].default
    assert "optimizer: adam, adamw" in text and "seed=None" in text


def test_a_subclass_keeps_a_signature_of_its_own():
    class Own(sd.PPO):
        def __init__(self, size):
            super().__init__("CartPole-v1", net_arch=[size])

    assert [*inspect.signature(Own).parameters] == ["size"]
