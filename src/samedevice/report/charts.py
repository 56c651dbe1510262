"""The page's elements: escaped HTML, tables, and line charts as inline SVG."""

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from samedevice.report.curves import Line, colour, is_in_sight
from samedevice.report.results import number

LEFT, RIGHT, TOP, BOTTOM = 58, 18, 10, 24


class Markup(str):
    """HTML that is already escaped. `tag` escapes every other string."""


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


def ticks(low: float, high: float) -> np.ndarray:
    """A few round numbers that span the range."""
    if high - low <= 1e-6 * max(abs(low), abs(high), 1e-24):
        low, high = low - (abs(low) or 10) / 10, high + (abs(high) or 10) / 10
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * n for n in (1, 2, 5, 10) if (high - low) / (unit * n) <= 5.5)
    return np.arange(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1) * step + 0.0


def plot(
    title: str,
    lines: Sequence[Line],
    *,
    level: tuple[str, float] | None = None,
    size: tuple[int, int] = (380, 200),
    is_log: bool = False,
    links: Sequence[Line] = (),
) -> Markup:
    """`level` is a named horizontal line. With `is_log` the lines hold logarithms."""
    (width, height), end = size, max(float(max(line.x.max() for line in lines)), 1.0)
    values = [part for line in lines for part in (line.y, *(line.band or ()))]
    spread = np.concatenate(
        [*values, level[1:] if level and is_in_sight(level[1], lines) else ()]
    ).clip(-1e150, 1e150)
    ys = ticks(float(spread.min()), float(spread.max()))

    def to_x(x: np.ndarray | float) -> Any:
        return np.interp(x, (0, end), (LEFT, width - RIGHT)).round(1)

    def to_y(y: np.ndarray | float) -> Any:
        return np.interp(y, ys[[0, -1]], (height - BOTTOM, TOP)).round(1)

    def points(x: np.ndarray, y: np.ndarray) -> str:
        return " ".join(f"{a:g},{b:g}" for a, b in zip(to_x(x), to_y(y), strict=True))

    def rule(y: float, kind: str) -> Markup:
        return tag("line", x1=LEFT, x2=width - RIGHT, y1=to_y(y), y2=to_y(y), class_=kind)

    parts = [rule(y, "grid") for y in ys]
    for y in ys:
        label = f"{10**y:.2g}" if is_log else number(y)
        parts.append(tag("text", label, x=LEFT - 6, y=to_y(y) + 4, text_anchor="end"))
    for x in (x for x in ticks(0, end) if x <= end):
        parts.append(tag("text", _count(x), x=to_x(x), y=height - 6, text_anchor="middle"))
    for line in lines:
        if line.band:
            (at, _), (low, high) = line.whole, line.band
            outline = f"{points(at, low)} {points(at[::-1], high[::-1])}"
            parts.append(tag("polygon", points=outline, fill=colour(line.hue), class_="band"))
    if level:
        parts += [rule(level[1], "level")] * is_in_sight(level[1], lines)
        where = {"x": width - RIGHT, "y": max(to_y(level[1]) - 5, TOP + 10), "text_anchor": "end"}
        parts.append(tag("text", f"{level[0]}: {number(level[1])}", **where))
    dashed = [*links, *(line for line in lines if line.is_whole is not None)]
    strokes = [("link", line, (line.x, line.y)) for line in dashed]
    strokes += [("curve", line, line.whole) for line in lines if len(line.whole[0])]
    for kind, line, curve in strokes:
        # A lone point is drawn twice, since a line needs two ends.
        path = points(*(np.resize(each, max(len(each), 2)) for each in curve))
        kind += " dot" * (len(curve[0]) == 1)
        hint = tag("title", line.name)
        parts.append(tag("polyline", hint, points=path, stroke=colour(line.hue), class_=kind))
    return tag("svg", parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=title)


def _count(steps: float) -> str:
    scale, suffix = next((pair for pair in ((1e6, "M"), (1e3, "k")) if steps >= pair[0]), (1, ""))
    return f"{steps / scale:g}{suffix}"


def figure(title: str, svg: Markup, *, is_wide: bool = False) -> Markup:
    return tag("figure", tag("figcaption", title), svg, class_="wide" if is_wide else None)


def legend(name: str, index: int) -> Markup:
    return tag("span", tag("i", style=f"background:{colour(index)}"), name, class_="key")
