"""Showing a trainer's options to `help()` and to a notebook. Editors read constructors.pyi."""

import inspect
import textwrap
from inspect import Parameter
from typing import Any

from pydantic.fields import FieldInfo

CONFIG = FieldInfo(
    default=None,
    description="A file of options: ours, RL Zoo's or ML-Agents'. Those that are given here win.",
)
ENV = "env: A Gymnasium id, a class, function or instance, or its name as file.py:Name."
DATASET = "env: In an environment's place, a Minari dataset's folder or id."
WIDTH = 96


def options_of(trainer: Any) -> dict[str, FieldInfo]:
    return {"config": CONFIG, **trainer.algorithm.options_type.offered()}


def show_options(trainer: Any) -> None:
    """Give a trainer's class the signature and the docstring that its options imply."""
    if "__init__" in vars(trainer):
        trainer.__signature__ = None  # so that its own is found, and not its parent's
    if "algorithm" not in vars(trainer) or "__init__" in vars(trainer):
        return
    options = options_of(trainer)
    keywords = [Parameter(k, Parameter.KEYWORD_ONLY, default=f.default) for k, f in options.items()]
    env = Parameter("env", Parameter.POSITIONAL_OR_KEYWORD)
    trainer.__signature__ = inspect.Signature([env, *keywords])
    entries = [
        DATASET if trainer.algorithm.is_offline else ENV,
        *(f"{name}: {field.description or ''}" for name, field in options.items()),
    ]
    lines = [
        textwrap.fill(entry, WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)
        if len(entry) > WIDTH - 4
        else f"    {entry}"
        for entry in entries
    ]
    trainer.__doc__ = "\n".join([inspect.cleandoc(trainer.__doc__ or ""), "", "Args:", *lines])
