"""What `get_ipython()` gives a checked notebook: the magics that affect what its code does."""

from __future__ import annotations

import os
import re
import runpy
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from samedevice.check.findings.causes import Cause, explain
from samedevice.check.findings.frames import current_stack, locations
from samedevice.check.simulator.recording.journal import Level
from samedevice.check.simulator.state import machine

_FOR_THE_READER = re.compile(
    r"matplotlib|(re|un)?load_ext|autoreload|aimport|config|tensorboard|tensorflow_version|pdb|"
    r"debug|xmode|precision|pprint|who(s|_ls)?|history|lsmagic|pinfo2?|pdoc|psource|pycat|"
    r"autosave|watermark|html|HTML|markdown|latex|svg|SVG|javascript|js"
)
"""Magics that change only what is displayed."""
_SHELL_ALIASES = frozenset({"ls", "ll", "cat", "cp", "mv", "rm", "mkdir", "rmdir"})
_INSTALLERS = r"(pip[\d.]*|conda|mamba|micromamba|uv|apt|apt-get)"
_INSTALLS = re.compile(
    rf"(^|[\s;&|(/\\]){_INSTALLERS}\s+(-\S+\s+)*(install|uninstall|add|remove|update|upgrade|sync)\b"
)
_VARIABLE = re.compile(r"\{\{|\}\}|\$\$|\$([A-Za-z_]\w*)|(?<!\$)\{([^{}]+)\}")


class Lines(list[str]):
    """The output of `lines = !command`."""

    @property
    def s(self) -> str:
        return " ".join(self)

    @property
    def n(self) -> str:
        return "\n".join(self)


class Shell:
    no_output = SimpleNamespace(stdout="", stderr="", outputs=(), show=lambda: None)
    """What `%%capture name` binds. Output is not captured: it goes to the terminal."""

    def __init__(self, namespace: dict[str, Any], run_notebook: Callable[[str], None]) -> None:
        self.user_ns = namespace
        self._run_notebook = run_notebook

    def system(self, command: str) -> None:
        self._shell(self._expand(command))

    def getoutput(self, command: str) -> Lines:
        output = self._shell(
            self._expand(command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        return Lines(output.splitlines())

    def run_line_magic(self, name: str, line: str) -> Any:
        if name in ("sx", "system"):
            return self.getoutput(line)
        if name in _SHELL_ALIASES or re.fullmatch(_INSTALLERS, name):
            return self.system(f"{name} {line}")
        if name in ("env", "set_env"):
            return _environment(self._expand(line))
        if name == "pwd":
            return os.getcwd()
        if name == "cd":
            _change_folder(self._expand(line))
        elif name == "run":
            self._run(_words(self._expand(line)))
        elif not _FOR_THE_READER.fullmatch(name):
            _skip(f"the magic %{name} was skipped", "warning")
        return None

    def run_cell_magic(self, name: str, line: str, cell: str) -> None:
        cell = cell if cell.endswith("\n") else cell + "\n"
        if name in ("writefile", "file"):
            *options, file = _words(self._expand(line))
            mode = "a" if {"-a", "--append"} & set(options) else "w"
            with open(os.path.expanduser(file), mode, encoding="utf-8") as stream:
                stream.write(cell)
        elif name in ("bash", "sh", "shell", "python", "python3"):
            _run_script(["bash" if name == "shell" else name], cell)
        elif name == "script":
            program, *arguments = _words(self._expand(line))
            if program not in ("false", "true", "echo"):  # the usual ways to turn a cell off
                _run_script([program, *arguments], cell)
        elif not _FOR_THE_READER.fullmatch(name):
            _skip(f"a cell with the magic %%{name} was not run", "finding")

    def _run(self, words: list[str]) -> None:
        shares_names = False
        while words[0].startswith("-") and words[0] != "-m":
            shares_names |= words.pop(0) == "-i"
        if words[0].endswith(".ipynb"):
            self._run_notebook(words[0])
            return
        before = sys.argv, sys.path[:]
        try:
            if words[0] == "-m":
                sys.argv = words[1:]
                names = runpy.run_module(words[1], run_name="__main__", alter_sys=True)
            else:
                script = words[0] if os.path.exists(words[0]) else f"{words[0]}.py"
                sys.argv, script = [script, *words[1:]], os.path.abspath(script)
                sys.path.insert(0, os.path.dirname(script))
                names = runpy.run_path(script, self.user_ns if shares_names else None, "__main__")
            self.user_ns.update({key: names[key] for key in names if not key.startswith("__")})
        except SystemExit as stop:
            if stop.code:
                raise
        finally:
            sys.argv, sys.path[:] = before

    def _expand(self, text: str) -> str:
        """Fill in `{expression}` and `$name`. What Python does not know is left to the shell."""
        names = self.user_ns | current_stack()[-1][0].f_locals

        def value(match: re.Match[str]) -> str:
            expression = match[1] or match[2]
            try:
                return str(eval(expression, names)) if expression else match[0][0]
            except Exception:
                return match[0]

        return _VARIABLE.sub(value, text)

    @staticmethod
    def _shell(command: str, **streams: Any) -> str:
        """As in Jupyter, a command that fails does not stop the notebook."""
        script = _without_installs(command)
        sys.stdout.flush()
        done = subprocess.run(script, shell=True, text=True, errors="replace", **streams)
        return done.stdout or ""


def _without_installs(script: str) -> str:
    """A check leaves the environment as it found it: an install could even replace torch."""
    kept = []
    for line in re.split(r"(?<!\\)\n", script):
        if _INSTALLS.search(line) and not line.lstrip().startswith("#"):
            print(f"samedevice: not installing anything: {line.strip()}", file=sys.stderr)
            line = "rem" if os.name == "nt" else ":"
        kept.append(line)
    return "\n".join(kept)


def _run_script(command: list[str], cell: str) -> None:
    if command[0] in ("bash", "sh"):
        cell = _without_installs(cell)
    sys.stdout.flush()
    subprocess.run(command, input=cell, encoding="utf-8", check=True)


def _words(line: str) -> list[str]:
    return shlex.split(line.replace("\\", "\\\\") if os.name == "nt" else line, comments=True)


def _change_folder(line: str) -> None:
    folder = Path(" ".join(word for word in _words(line) if word != "-q") or "~").expanduser()
    try:
        os.chdir(folder)
    except OSError as error:  # IPython goes on, too
        print(error, file=sys.stderr)


def _environment(line: str) -> Any:
    name, *value = re.split(r"\s*=\s*|\s+", line, maxsplit=1)
    if value:
        os.environ[name] = value[0]
    return os.environ.get(name) if name else dict(os.environ)


def _skip(message: str, level: Level) -> None:
    stack = locations(current_stack())
    machine.journal.add(explain(Cause.UNKNOWN_MAGIC, message, stack=stack), level)
