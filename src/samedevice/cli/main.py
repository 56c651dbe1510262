"""`samedevice COMMAND ...`: hands the arguments to the command's module."""

import io
import sys
import warnings
from importlib import import_module

from samedevice import __version__
from samedevice.check.files.places import logs_in, state_folder
from samedevice.errors import SamedeviceError, did_you_mean, show_warnings_plainly
from samedevice.installation import naming_missing_packages

# command: (module, summary). A module is imported only when its command runs.
COMMANDS = {
    "train": ("train", "train an agent"),
    "resume": ("resume", "continue a run from its last checkpoint"),
    "eval": ("evaluate", "measure a trained agent"),
    "diagnose": ("diagnose", "say why a run fails"),
    "tune": ("tune", "search for options with a population of trials"),
    "record": ("record", "write an agent's episodes as demonstrations"),
    "report": ("report", "compare runs, as a web page, a figure or a table"),
    "export": ("export", "write an agent as ONNX"),
    "import-sb3": ("import_sb3", "turn a model of Stable-Baselines3 into an agent"),
    "check": ("check", "run any PyTorch program on a simulated GPU"),
    "fit": ("fit", "list the cards that a program fits, or find its largest batch size"),
}

EXAMPLES = """\
examples:
  samedevice train ppo CartPole-v1 --out runs/pole
  samedevice eval runs/pole
  samedevice check my_program.py

`samedevice COMMAND --help` describes a command."""

BAD_INPUT = 2
INTERRUPTED = 130


def main(argv: list[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        # Redirected on Windows, a stream is in a code page that lacks most of the world's letters.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if logs_in(state_folder()):  # of a check that is running, or was killed
        from samedevice.check.files.protection import recover

        recover()
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(_usage())
        return 0
    if command == "--version":
        print(f"samedevice {__version__}")
        return 0
    try:
        if command not in COMMANDS:
            raise SamedeviceError(
                f"unknown command {command!r}.{did_you_mean(command, COMMANDS)} "
                f"The commands are {', '.join(COMMANDS)}."
            )
        with naming_missing_packages(f"`samedevice {command}`"):
            module = import_module(f"samedevice.cli.{COMMANDS[command][0]}")
            with warnings.catch_warnings():
                show_warnings_plainly()
                return module.main(arguments)
    except SamedeviceError as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED


def _usage() -> str:
    commands = "\n".join(f"  {name:12}{summary}" for name, (_, summary) in COMMANDS.items())
    return f"usage: samedevice COMMAND ...\n\ncommands:\n{commands}\n\n{EXAMPLES}"
