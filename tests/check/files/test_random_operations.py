"""Whatever a program does to the tree, it sees its own changes, and none of them stands.

For a longer search, set EXAMPLES to the number of sequences.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from samedevice.check.files import hooks
from samedevice.check.files.guard import Guard
from samedevice.check.files.log import Log
from samedevice.check.files.protection import Protection, recover
from samedevice.check.patching import Patches
from samedevice.cli.main import main
from tests.support import file_operations
from tests.support.file_operations import COMMANDS, NAMES, OPERATIONS, contents, perform, populate

EXAMPLES = int(os.environ.get("EXAMPLES", "0"))
PROGRAM = file_operations.__file__


def sequences(kinds=OPERATIONS):
    names = st.sampled_from(NAMES)
    return st.lists(st.tuples(st.sampled_from(list(kinds)), names, names), min_size=4, max_size=14)


def examples(count):
    return settings(max_examples=EXAMPLES or count, suppress_health_check=list(HealthCheck))


@pytest.fixture
def tree(tmp_path, monkeypatch, state_folder):
    """Makes a new folder of originals, and enters it."""

    def make():
        populate(folder := Path(tempfile.mkdtemp(dir=tmp_path)))
        for name in file_operations.FILES:
            os.utime(folder / name, (1e9, 1e9))
        monkeypatch.chdir(folder)
        return folder

    yield make
    assert os.listdir(state_folder) == ["lock"]


def guarded(protection, operations):
    with Patches() as patches:
        hooks.install(patches, Guard(protection.folder))
        return [perform(operations), contents(Path.cwd())]


@examples(150)
@given(sequences(), st.booleans())
def test_the_program_sees_its_writes_and_the_tree_is_unchanged(tree, operations, keeps_new):
    plain = tree()
    expected = [perform(operations), contents(plain)]
    before = contents(folder := tree(), exactly=True)
    protection = Protection(keeps_new)
    seen = guarded(protection, operations)
    changes, after = protection.end(), contents(folder, exactly=True)
    assert seen == expected
    assert {name: after.get(name) for name in (before if keeps_new else before | after)} == before
    assert not changes.displaced


@examples(60)
@given(sequences(), st.integers(0, 30))
def test_an_undo_that_is_cut_short_is_taken_up_again(tree, operations, entries):
    before = contents(folder := tree(), exactly=True)
    guarded(protection := Protection(keeps_new=False), operations)
    append, count = Log.append, itertools.count()

    def dying(log, *entry):
        if next(count) == entries:
            raise KeyboardInterrupt
        append(log, *entry)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Log, "append", dying)
        try:
            protection.end()
        except KeyboardInterrupt:
            recover()
    assert contents(folder, exactly=True) == before


@examples(12)
@given(sequences(), st.integers(0, 400))
def test_after_a_kill_at_any_point_the_next_command_puts_all_back(tree, operations, calls):
    before = contents(folder := tree(), exactly=True)
    arguments = ["check", "--no-values", PROGRAM, json.dumps(operations), str(calls)]
    done = subprocess.run([sys.executable, "-m", "samedevice", *arguments], capture_output=True)
    assert done.returncode != 0 and not done.stdout, done.stderr
    main(["--version"])
    assert contents(folder, exactly=True) == before


@pytest.mark.skipif(not shutil.which("sh") or os.name != "posix", reason="needs a POSIX shell")
@examples(8)
@given(sequences([*COMMANDS, "wb", "rename"]))
def test_the_usual_commands_are_undone_too(tree, capfd, operations):
    plain = tree()
    expected = [perform(operations), contents(plain)]
    before = contents(folder := tree(), exactly=True)
    capfd.readouterr()
    assert main(["check", "--no-values", PROGRAM, json.dumps(operations)]) == 0
    assert json.loads(capfd.readouterr().out) == expected
    assert contents(folder, exactly=True) == before
