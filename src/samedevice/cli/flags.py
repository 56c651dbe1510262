"""The commands' argument parsers, with flags made from an algorithm's options."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, get_origin

from pydantic.fields import FieldInfo

from samedevice.config import BY_ALGORITHM, Options
from samedevice.config.files import read_document
from samedevice.config.markers import Code, Verbatim, has_marker, parts_of
from samedevice.config.plain_yaml import as_option, read_value
from samedevice.config.validated import ELSEWHERE
from samedevice.config.values import ListOfWidths, parse_count
from samedevice.errors import OptionError, did_you_mean
from samedevice.integrations.unity.config import trainer_named_in

DEFAULT_STEPS = 100_000
ENV = "A Gymnasium id, file.py:Name, module:Name or unity:PATH. For iql and bc, a dataset."


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, and reads --n_envs as --n-envs."""

    def __init__(self, command: str, description: str, example: str, usage: str) -> None:
        super().__init__(
            prog=f"samedevice {command}",
            usage=f"samedevice {command} {usage}",
            description=description,
            epilog=f"examples:\n{example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that -1e-3 is no flag
        self._fields: dict[str, FieldInfo] = {}

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}. See `{self.prog} --help`.")

    def read(self, argv: list[str]) -> dict[str, Any]:
        """Return the arguments that were given, with options as a config file would give them."""
        parsed, rest = self.parse_known_args([_hyphenated(argument) for argument in argv])
        if rest and rest[0].startswith("--"):
            flag = rest[0].partition("=")[0]
            meant = ELSEWHERE.get(flag[2:].replace("-", "_"))
            hint = did_you_mean(flag, self._option_string_actions)
            hint = f" Here that is {' or '.join(map(_flag, meant))}." if meant else hint
            raise OptionError(f"unknown option {flag}.{hint} See `{self.prog} --help`.")
        if rest:
            self.error(f"unexpected argument {rest[0]!r}")
        given = vars(parsed)
        return given | {k: _value(k, self._fields[k], given[k]) for k in given if k in self._fields}

    def add_simulate(self) -> None:
        self.add_argument(
            "--simulate", action="store_true", help="Run on a simulated GPU, and report faults."
        )

    def add_jobs(self) -> None:
        text = "How many seeds train at once. [on the CPU, as many as its cores allow]"
        self.add_argument("--jobs", type=positive_count, metavar="N", help=text)

    def add_config(self) -> None:
        self.add_argument("--config", metavar="FILE", help="Options in YAML or TOML. Flags win.")

    def add_run(self) -> None:
        """The arguments that open a stored run."""
        self.add_argument("run", metavar="DIR", help="The run's folder, or an agent's file.")
        self.add_argument(
            "--trust-code", action="store_true", help="Import the code that the run names."
        )

    def add_common_options(self, *names: str) -> None:
        self.add_options({name: Options.model_fields[name] for name in names})

    def add_options(self, fields: Mapping[str, FieldInfo], *, show_defaults: bool = True) -> None:
        self._fields |= fields
        for name, field in fields.items():
            shown = show_defaults and field.default not in (None, [], {})
            text = f"{field.description} [{field.default}]" if shown else field.description
            if field.annotation in (bool, bool | None):
                self.add_argument(_flag(name), nargs="?", const="true", metavar="BOOL", help=text)
                self.add_argument(
                    _flag(f"no_{name}"),
                    dest=name,
                    action="store_const",
                    const="false",
                    help=argparse.SUPPRESS,
                )
            elif word := _repeated_word(field):
                self.add_argument(_flag(name), nargs="*", action="extend", metavar=word, help=text)
            else:
                self.add_argument(_flag(name), metavar="X", help=text)


class TrainingParser(Parser):
    """For the commands that begin a run."""

    def __init__(self, *texts: str) -> None:
        super().__init__(*texts)
        add = self.add_argument
        add("algorithm", metavar="ALGO", help=f"One of {', '.join(BY_ALGORITHM)}.")
        add("env", metavar="ENV", help=ENV)
        self.add_config()
        self.add_simulate()

    def read_for_algorithm(self, argv: list[str]) -> tuple[str, dict[str, Any]]:
        """The algorithm decides which other flags there are."""
        algorithm = next((word.lower() for word in argv if word.lower() in BY_ALGORITHM), None)
        if algorithm is None and (algorithm := _named_by_config(argv)):
            argv = [algorithm, *argv]
        if algorithm is not None:
            self.add_options(BY_ALGORITHM[algorithm].offered())
        elif argv and not argv[0].startswith("-"):
            raise OptionError(
                f"unknown algorithm {argv[0]!r}.{did_you_mean(argv[0], BY_ALGORITHM)} Write "
                f"`{self.prog} ALGO ENV`, where ALGO is one of {', '.join(BY_ALGORITHM)}."
            )
        flags = self.read(argv)
        if algorithm is None or flags.pop("algorithm").lower() != algorithm:
            self.error("the algorithm comes first, and then the environment")
        return algorithm, flags


def _named_by_config(argv: list[str]) -> str | None:
    """An ML-Agents file names its algorithm."""
    words = [part for word in argv for part in word.split("=", word.startswith("--"))]
    if "--config" not in words[:-1]:
        return None
    return trainer_named_in(read_document(Path(words[words.index("--config") + 1]).expanduser()))


def whole_number(text: str) -> int:
    return parse_count(text)


def positive_count(text: str) -> int:
    if (count := parse_count(text)) < 1:
        raise ValueError(text)
    return count


class PlayParser(Parser):
    """For the commands that play episodes."""

    def __init__(self, *texts: str) -> None:
        super().__init__(*texts)
        self.add_run()
        add, number = self.add_argument, whole_number
        add("--episodes", type=number, metavar="N", help="How many. [20]")
        add("--seed", type=number, default=0, metavar="S", help="The first episode's seed. [0]")
        add("--max-steps", type=number, metavar="N", help="Cut episodes. [100k, or the time limit]")
        add("--stochastic", action="store_true", help="Draw actions instead of taking the best.")
        add("--device", default="auto", metavar="D", help="auto, cpu, cuda, cuda:N or mps. [auto]")
        add("--env", help="The environment. By default, the one that the agent was trained on.")
        self.add_common_options("env_kwargs", "wrappers", "encoder")
        self.add_simulate()


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _hyphenated(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument


def _typed(text: str) -> Any:
    """After a flag, the word none is None unless it is quoted."""
    return None if as_option(text.strip()) is None else read_value(text)


def _repeated_word(field: FieldInfo) -> str | None:
    """What each word is, for a flag that takes several."""
    if has_marker(field, ListOfWidths):
        return "WIDTH"
    containers = (get_origin(part) or part for part in parts_of(field))
    outermost = next((kind for kind in containers if kind in (list, tuple, dict)), None)
    if outermost is dict:
        return "KEY=VALUE" if has_marker(field, Code) else None
    return "NAME" if outermost else None


def _value(name: str, field: FieldInfo, given: Any) -> Any:
    if not (word := _repeated_word(field)):
        return given if has_marker(field, Verbatim) else _typed(given)
    joined = " ".join(given)
    if joined.startswith("[") or (joined.startswith("{") and word != "NAME"):
        return read_value(joined)
    if word == "KEY=VALUE":
        if bad := [pair for pair in given if "=" not in pair]:
            raise OptionError(f"{_flag(name)} takes KEY=VALUE, not {bad[0]!r}.")
        pairs = (pair.partition("=") for pair in given)
        return {key: _typed(text) for key, _, text in pairs}
    if as_option(joined) is None:
        return None
    return joined if word == "WIDTH" else [*map(read_value, given)]
