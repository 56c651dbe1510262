"""Write what is made from the source: `python -m tools.reference`.

That is the constructors' stub for editors, the Python reference, the list of options, and the table
of defaults in docs/switching.md. A test fails while any of them is out of date.
"""

import ast
import inspect
import re
import textwrap
import types
import typing
from collections.abc import Callable
from pathlib import Path

import samedevice as sd
from samedevice import toolkit
from samedevice.config.common import Task
from samedevice.envs.base import Episode
from samedevice.evaluation.evaluate import Evaluation
from samedevice.integrations.sb3 import options as sb3
from samedevice.training.built_in import BUILT_IN
from samedevice.training.signatures import options_of

ROOT = Path(__file__).parents[1]
MADE = "Made from the source by `python -m tools.reference`."
TRAINERS = {kind.__name__: kind for kind in BUILT_IN.values()}
DEFAULTS = re.compile(r"(?<=<!-- defaults -->\n).*(?=<!-- /defaults -->)", re.DOTALL)
# Counts and rates may be written as text, such as "50k" or "lin_3e-4", and choices in any case.
TYPES = {int: "int | str", float: "float | str", bool: "bool", str: "str", type(None): "None"}
TYPES[Callable[[float], float]] = "Callable[[float], float]"
OTHER_TYPES = {"out": "Any", "init_from": "Any", "demos": "Any", "device": "Any", "config": "Any"}
OTHER_TYPES |= {"actor_device": "Any", "train_freq": "Any", "activation": "Any"}
OTHER_TYPES["replay_from"] = "Any"


def hint(annotation):
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return hint(parts[0])
    if origin is typing.Literal:
        return f"Literal[{', '.join(map(literal, parts))}]"
    if origin in (typing.Union, types.UnionType):
        names = dict.fromkeys(name for part in parts for name in hint(part).split(" | "))
        return "Any" if "Any" in names else " | ".join(names)
    return TYPES.get(annotation, "Any")


def literal(value):
    return repr(value).replace("'", '"')


def stub():
    text = f'"""The trainers\' options, for editors and type checkers.\n\n{MADE}\n"""\n\n'
    text += "from collections.abc import Callable\n"
    text += "from typing import Any, Literal\n\nfrom samedevice.training import built_in\n"
    for name, kind in TRAINERS.items():
        doc = textwrap.indent(inspect.getdoc(kind), "    ").lstrip()
        text += f'\nclass {name}(built_in.{name}):\n    """{doc}\n    """\n\n'
        text += "    def __init__(\n        self,\n        env: Any,\n        *,\n"
        for option, field in options_of(kind).items():
            annotation = OTHER_TYPES.get(option) or hint(field.annotation)
            text += f"        {option}: {annotation} = {literal(field.default)},\n"
        text += "    ) -> None: ...\n"
    return text


def cell(text):
    return str(text).replace("|", "\\|")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(cell, line))} |\n" for line in lines)


def shown(value):
    return f"`{literal(dict(value)['pi'] if hasattr(value, 'pi') else value)}`"


def options_page():
    """An option stands once for each meaning that it has, under the algorithms that share it."""
    entries = {}
    for name, kind in TRAINERS.items():
        for option, field in options_of(kind).items():
            entries.setdefault((option, field.description), {})[name] = shown(field.default)
    sections = {}
    for (option, description), defaults in entries.items():
        by_value = {}
        for name, value in defaults.items():
            by_value.setdefault(value, []).append(name)
        each = [f"{value} ({', '.join(names)})" for value, names in by_value.items()]
        default = "; ".join(each if len(each) > 1 else by_value)
        sections.setdefault(tuple(defaults), []).append([f"`{option}`", default, description])
    online = {name for name, kind in TRAINERS.items() if not kind.algorithm.is_offline}
    text = (
        f"# Options\n\n{MADE} Each is an argument of a trainer, a flag of\n"
        "`samedevice train` (`n_envs` is `--n-envs`), and a key of a "
        "[config file](runs.md#config-files).\n"
    )
    for names in sorted(sections, key=lambda names: -len(names)):
        title = "Every algorithm" if len(names) == len(TRAINERS) else ", ".join(names)
        title = "Every algorithm with an environment" if {*names} == online else title
        text += f"\n## {title}\n\n{table(['Option', 'Default', 'Meaning'], sections[names])}"
    return text


def call(name, function):
    """From the source, whose defaults read the same in every version of Python."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function)))).body
    for argument in ast.walk(definition.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(definition.args))
    return f"{name}({arguments})"


def member_entry(owner, name, value):
    function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
    if name.startswith("_") or not inspect.isfunction(function):
        return None
    usage = f"{owner}.{name}" if isinstance(value, property) else call(f"{owner}.{name}", function)
    paragraphs = (inspect.getdoc(function) or "").split("\n\n")
    return [f"`{usage}`", " ".join(" ".join(paragraphs).split())]


def entry(name, value, *, members=True):
    if name in TRAINERS:
        summary = inspect.getdoc(value).partition("\n\n")[0]
        link = "A `Trainer`, with these [options](options.md)."
        first = "dataset" if value.algorithm.is_offline else "env"
        return f"\n### `{name}({first}, **options)`\n\n{summary} {link}\n"
    if typing.get_origin(value):
        return f"\n### `{name}`\n\nA type for an option.\n"
    if not inspect.isclass(value):
        return f"\n### `{call(name, value)}`\n\n{inspect.getdoc(value)}\n"
    doc = value.__doc__ if not (value.__doc__ or "(").startswith((f"{name}(", "(")) else ""
    owners = [k for k in reversed(value.__mro__) if k.__module__.startswith("samedevice")]
    found = {k: v for owner in owners if members for k, v in vars(owner).items()}
    rows = [row for each in found.items() if (row := member_entry(name, *each))]
    fields = [f"`{field}`" for field in getattr(value, "__dataclass_fields__", ())]
    parts = [inspect.cleandoc(doc) + "\n"] * bool(doc) + [f"Fields: {', '.join(fields)}.\n"] * bool(
        fields
    )
    parts += [table(["Member", "Does"], rows)] * bool(rows)
    return "\n".join([f"\n### `{name}`\n", *parts])


def reference_page():
    text = f"# Python reference\n\n{MADE}\n\n## `samedevice`\n"
    names = dict.fromkeys([*TRAINERS, "Trainer", "Agent", "TeamAgent", *sd.__all__])
    text += "".join(entry(name, getattr(sd, name)) for name in names)
    text += "\n## What they return\n"
    text += "".join(entry(kind.__name__, kind) for kind in (Evaluation, Episode))
    text += (
        "\n## `samedevice.toolkit`\n\n[Your own algorithm](your-algorithm.md) shows these in use.\n"
    )
    return text + "".join(entry(k, getattr(toolkit, k), members=False) for k in toolkit.__all__)


def defaults_table():
    """For vector observations, with discrete actions where the algorithm is usually given those."""
    columns = {}
    for name, theirs in sb3.DEFAULTS.items():
        algorithm = BUILT_IN[name].algorithm
        count, is_continuous = algorithm.default_n_envs, name not in ("ppo", "dqn")
        task = Task(False, is_continuous, int(not is_continuous), count)
        ours = algorithm.options_type.parse({"n_envs": count}).suited_to(task)
        parsed = algorithm.options_type.parse(theirs)
        pairs = {option: (getattr(parsed, option), getattr(ours, option)) for option in theirs}
        columns[name] = {k: " → ".join(map(shown, p)) for k, p in pairs.items() if p[0] != p[1]}
    options = dict.fromkeys(option for column in columns.values() for option in column)
    rows = [[f"`{k}`", *(column.get(k, "") for column in columns.values())] for k in options]
    return table(["Option", *map(str.upper, columns)], rows)


def generated():
    """Each file's text, as it should be."""
    switching = ROOT / "docs/switching.md"
    return {
        ROOT / "src/samedevice/training/constructors.pyi": stub(),
        ROOT / "docs/options.md": options_page(),
        ROOT / "docs/reference.md": reference_page(),
        switching: DEFAULTS.sub(lambda _: defaults_table(), switching.read_text("utf-8")),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, "utf-8", newline="\n")
