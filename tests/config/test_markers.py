"""An option is declared once, and that holds for a user's own options too."""

from typing import Annotated

import pytest

import samedevice as sd
from samedevice.cli.flags import Parser
from samedevice.config import BY_ALGORITHM, Options, PPOOptions
from samedevice.config.markers import Code, Fixed, Needs, Setup, StoredApart, WholeRun
from samedevice.config.search import SearchOptions, parse_space
from samedevice.config.values import Folder, Scheduled, Widths
from samedevice.errors import OptionError
from samedevice.training.built_in import BUILT_IN


class Own(Options):
    n_envs: int = 4
    heads: Annotated[Widths, Fixed] = [4]
    cache: Folder | None = None
    scorer: Annotated[object, Code] = None
    noisy: bool = False
    noise: Annotated[Scheduled, Needs("noisy=True", lambda options: options.noisy)] = 0.5


def flags_for(kind, line):
    parser = Parser("train", "", "", "")
    parser.add_options(kind.model_fields)
    return parser.read(line.split())


def test_an_option_that_is_declared_again_keeps_its_markers_and_its_help():
    assert "n_envs" in Own.marked(Fixed) & Own.marked(WholeRun)
    assert Own.model_fields["n_envs"].description == Options.model_fields["n_envs"].description
    assert Own.marked(Code) < Own.marked(StoredApart) < Own.marked(Setup) < Own.marked(WholeRun)


def test_a_users_markers_count():
    options = Own.parse({"scorer": len, "noise": 0.1})
    assert "scorer" not in options.stored() and options.without_code().scorer is None
    with pytest.raises(OptionError, match="heads cannot change"):
        options.changed({"heads": [5]})
    with pytest.raises(OptionError, match="scorer cannot be searched"):
        parse_space({"scorer": "1,2"}, Own, {}, SearchOptions.parse({}))
    with pytest.raises(OptionError, match="noise has no effect in this run: it needs noisy=True"):
        options.require_effect(["noise"])
    assert flags_for(Own, "--heads 3 2 --cache 2024") == {"heads": "3 2", "cache": "2024"}


@pytest.mark.parametrize("written", ["3 2", "3,2", "[3, 2]", "3x2"])
@pytest.mark.parametrize("name", ["curiosity_arch", "discriminator_arch", "net_arch"])
def test_every_list_of_widths_is_written_alike(name, written):
    widths = getattr(PPOOptions.parse(flags_for(PPOOptions, f"--{name} {written}")), name)
    assert getattr(widths, "pi", widths) == [3, 2]


def test_other_lists_take_several_words():
    flags = flags_for(PPOOptions, "--critic-only a b --env-kwargs x=1 y=none --wrappers none")
    options = PPOOptions.parse(flags)
    assert (options.critic_only, options.wrappers) == (["a", "b"], [])
    assert options.env_kwargs == {"x": 1, "y": None}


@pytest.mark.parametrize("name", sd.ALGORITHMS)
def test_one_table_registers_an_algorithm(name):
    trainer = getattr(sd, name)
    assert name in sd.__all__ and BUILT_IN[trainer.algorithm.name] is trainer
    assert BY_ALGORITHM[name.lower()] is trainer.algorithm.options_type
