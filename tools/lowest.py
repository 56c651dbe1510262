"""Print a pip constraint for the lowest version of each dependency that the project declares."""

import re
from pathlib import Path

text = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
project = text[text.index("\ndependencies") : text.index("\nall =")]
for name, version in re.findall(r'"([\w.-]+)(?:\[\w+])?>=([\d.]+)', project):
    print(f"{name}=={version}")
