"""HTML in which every plain string stays text."""

import html
from collections.abc import Iterable, Sequence
from typing import Any


class Markup(str):
    """Made only by `tag`, so it needs no further escaping."""


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """Children may be nested in lists. An attribute such as `class_` loses its underscore."""
    given = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{given}>{_joined(children)}</{name}>")


def _joined(child: Any) -> str:
    if isinstance(child, list | tuple):
        return "".join(map(_joined, child))
    return child if isinstance(child, Markup) else "" if child is None else html.escape(str(child))


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Markup:
    head = tag("thead", tag("tr", [tag("th", cell) for cell in header]))
    body = tag("tbody", [tag("tr", [tag("td", cell) for cell in row]) for row in rows])
    return tag("div", tag("table", head, body), class_="scrolls")


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
