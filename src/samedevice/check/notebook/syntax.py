"""IPython's syntax, translated to Python line for line, so that line numbers hold."""

from __future__ import annotations

import ast
import keyword
import re
import tokenize
from contextlib import suppress

TIMERS = ("time", "timeit", "prun", "lprun", "memit", "mprun")
"""Magics that run Python code in order to measure it. Here it is run once."""
_TIMER_OPTIONS = {
    "time": re.compile(r"(--no-raise-error\s*)?"),
    "timeit": re.compile(r"(-[tcqo]*[nrp]\s*\d+\s*|-v\s*\w+\s*|-[tcqo]+(\s+|$))*"),
    "prun": re.compile(r"(-[lsTD]\s*\S+\s*|-[rq]+(\s+|$))*"),
    "memit": re.compile(r"(-[rti]\s*[\d.]+\s*|-[coq]+(\s+|$))*"),
    **dict.fromkeys(("lprun", "mprun"), re.compile(r"(-[fmTDu]\s*\S+\s*|-[rsc]+(\s+|$))*")),
}
_ESCAPE = re.compile(
    r"(?P<indent>[ \t]*)(?P<target>(?:[\w.,:*()\[\] ]|\[(?:'[^']*'|\"[^\"]*\")\])+=\s*)?"
    r"(?P<mark>!!|!(?!=)|%(?= *[A-Za-z]))(?P<text>.*)"
)
_HELP = re.compile(r"(?P<indent>[ \t]*)(\?\??[%\w.*]*|[%\w.*\[\]]+\?\??)\s*")
_AUTOMAGIC = re.compile(r"(pip|conda|cd|ls|mkdir|cat|cp|mv|rm) +(?![=(,]|\S= )\S.*|ls|pwd")
_WORDS_ALONE = re.compile(r"[a-z_]+ +[\w.~/-].*")
_AUTOCALL = re.compile(r"(?P<indent>[ \t]*)(?P<mark>[/,;])(?P<name>[\w.]+) *(?P<text>.*)")
_PROMPTS = (
    re.compile(r"(>>>|\.\.\.)( |$)"),
    re.compile(r"(In \[\d+\]:| *\.{3,}:)( |$)"),
)
_CELL_MAGIC = re.compile(r"%%(\w+|!)\s*(.*)")


def to_python(source: str) -> str:
    lines = _dedented(source.split("\n"))
    first = next((i for i, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), None)
    if first is None:
        return source
    for prompt in _PROMPTS:  # of pasted code
        if prompt.match(lines[first]) and not lines[first].startswith("..."):
            lines = [
                line[found.end() :] if (found := prompt.match(line)) else line for line in lines
            ]
    if magic := _CELL_MAGIC.fullmatch(lines[first].strip()):
        return "\n".join([*lines[:first], _cell_magic(magic[1], magic[2], lines[first + 1 :])])
    if _is_magic_without_mark("\n".join(lines).strip()):
        lines[first] = "%" + lines[first]
    return "\n".join(_translated(lines))


def _is_magic_without_mark(cell: str) -> bool:
    if _AUTOMAGIC.fullmatch(cell):
        return True
    is_python = keyword.iskeyword(word := cell.partition(" ")[0]) or word in ("print", "match")
    if is_python or not _WORDS_ALONE.fullmatch(cell):
        return False
    try:
        ast.parse(cell)
    except SyntaxError:
        return True
    return False


def _dedented(lines: list[str]) -> list[str]:
    first = next((line for line in lines if line.strip()[:1] not in ("", "#")), "")
    indent = first[: len(first) - len(first.lstrip())]
    return [line.removeprefix(indent) for line in lines]


def _cell_magic(name: str, arguments: str, lines: list[str]) -> str:
    body = "\n".join(lines)
    if name in TIMERS:
        setup = _without_options(name, arguments)
        if name != "timeit":
            return f"{setup}\n{to_python(body)}"
        result = _timing(arguments, "")
        return f"get_ipython().keep_names(); {setup}\n{to_python(body)}\n{result or 'None'}"
    if name == "capture":
        return f"get_ipython().capture({arguments!r})\n{to_python(body)}"
    return f"get_ipython().run_cell_magic({name!r}, {arguments!r}, {body!r})"


def _translated(lines: list[str]) -> list[str]:
    result: list[str] = []
    while (start := len(result)) < len(lines):
        if asked := _HELP.fullmatch(lines[start]):
            result.append(f"{asked['indent']}pass")
        elif escape := _ESCAPE.fullmatch(lines[start]):
            text, end = escape["text"], start + 1
            while text.endswith("\\") and end < len(lines):
                text, end = f"{text[:-1]} {lines[end]}", end + 1
            code = _call(escape["mark"], text, is_assigned=bool(escape["target"]))
            result += [f"{escape['indent']}{escape['target'] or ''}{code}"]
            result += [""] * (end - start - 1)
        elif call := _AUTOCALL.fullmatch(lines[start]):
            words = [call["text"]] if call["mark"] == ";" else call["text"].split()
            arguments = ", ".join(words if call["mark"] == "/" else map(repr, words))
            result.append(f"{call['indent']}{call['name']}({arguments})")
        else:  # a `%` or `!` further into a statement is Python's own
            result += lines[start : start + _statement_length(lines, start)]
    return result


def _call(mark: str, text: str, is_assigned: bool) -> str:
    if mark != "%":
        return f"get_ipython().{'getoutput' if is_assigned or mark == '!!' else 'system'}({text!r})"
    name, arguments = [*text.split(maxsplit=1), ""][:2]
    if name in TIMERS:
        code = _translated([_without_options(name, arguments) or "None"])[0]
        return (_timing(arguments, code) if name == "timeit" else None) or code
    return f"get_ipython().run_line_magic({name!r}, {arguments.strip()!r})"


def _timing(arguments: str, code: str) -> str | None:
    """The call that gives `%timeit`'s result, if its options ask for one."""
    options = arguments.removesuffix(_without_options("timeit", arguments))
    call = f"get_ipython().timeit({code!r})"
    if variable := re.search(r"-v\s*(\w+)", options):
        return f"({variable[1]} := {call})"
    return call if "o" in options else None


def _without_options(timer: str, arguments: str) -> str:
    return _TIMER_OPTIONS[timer].sub("", arguments, count=1)


def _statement_length(lines: list[str], start: int) -> int:
    if lines[start].strip()[:1] in ("", "#"):
        return 1
    rest = (line + "\n" for line in lines[start:])
    with suppress(tokenize.TokenError, SyntaxError):  # the compiler will say what is wrong
        for token in tokenize.generate_tokens(lambda: next(rest, "")):
            if token.type == tokenize.NEWLINE:
                return token.start[0]
    return len(lines) - start
