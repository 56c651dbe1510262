"""The GitHub Action's one step, run as the runner would run it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text(encoding="utf-8"))
(STEP,) = ACTION["runs"]["steps"]

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")


@pytest.fixture
def action(tmp_path):
    def run(given):
        inputs = {name: spec.get("default", "") for name, spec in ACTION["inputs"].items()} | given
        values = {
            "${{ inputs.python }}": sys.executable,
            "${{ toJSON(inputs) }}": json.dumps(inputs),
        }
        variables = {name: values[expression] for name, expression in STEP["env"].items()}
        environment = os.environ | variables | {"GITHUB_ACTION_PATH": str(ROOT)}
        command = ["bash", "-e", "-c", STEP["run"]]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    (tmp_path / "my script.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    return run


@pytest.mark.slow
@pytest.mark.sample
def test_inputs_stay_text(action, tmp_path):
    assert "${{" not in STEP["run"]
    words = "'$(touch a)' `touch b` ; touch c $HOME *"
    done = action({"run": f"'my script.py' {words}", "json": "$(touch d).json", "strict": "false"})
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [
        "$(touch a)",
        "`touch",
        "b`",
        ";",
        "touch",
        "c",
        "$HOME",
        "*",
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["$(touch d).json", "my script.py"]


@pytest.mark.parametrize(
    ("inputs", "status", "complaint"),
    [
        ({"run": "'my script.py'"}, 75, "nothing ran on a GPU"),
        ({"run": ""}, 2, "run must name"),
        ({"run": "'my script.py"}, 2, "No closing quotation"),
        ({"run": "--help"}, 2, "can't open file '--help'"),
        ({"run": "x", "strict": "yes"}, 2, "strict must be true or false"),
    ],
)
@pytest.mark.slow
@pytest.mark.sample
def test_nothing_that_went_unchecked_is_green(action, inputs, status, complaint):
    done = action(inputs)
    assert (done.returncode, complaint in done.stderr) == (status, True), done.stderr
