"""The manual's examples run, page by page, as a reader would type them."""

import re
import shlex

import pytest

from samedevice.cli.main import main
from samedevice.options import BY_ALGORITHM
from samedevice.options.files import read_options
from tests.support.training import ROOT

TRAINING = [
    "environments",
    "networks",
    "your-algorithm",
    "devices",
    "runs",
    "checkpoints",
    "export",
]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", TRAINING)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    blocks, names = re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE), {}
    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(compile(code, f"{page}.md", "exec"), names)
        elif language == "yaml":
            (tmp_path / "example.yaml").write_text(code)
            BY_ALGORITHM["ppo"].parse(read_options(tmp_path / "example.yaml")[0])
        else:
            assert [line for line in code.splitlines() if main(shlex.split(line)[1:])] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "recipe", sorted(ROOT.glob("examples/recipes/*")), ids=lambda path: path.name
)
def test_recipes_are_valid(recipe):
    algorithm = recipe.name.partition("-")[0]
    assert BY_ALGORITHM[algorithm].parse(read_options(recipe)[0]).steps
