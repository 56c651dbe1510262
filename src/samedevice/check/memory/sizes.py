"""Amounts of memory, as people type and read them."""

from __future__ import annotations

import re
from fractions import Fraction

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d{1,2})?|\.\d+)\s*(?:([kmgt])(ib|i|b)?|b|bytes)?")
_SMALLEST = 4 * KIB


def parse_size(size: int | float | str) -> int:
    """`GB` is 10⁹ bytes. `GiB`, and `g` as in Docker, are 2³⁰."""
    match = _SIZE.fullmatch(str(size).strip().lower().replace("_", ""))
    if match is None:
        raise ValueError(f"{size!r} is not a size; write it as 24GB, 24GiB, 24g or in bytes")
    number, prefix, suffix = match.groups()
    unit = (1000 if suffix == "b" else 1024) ** (" kmgt".index(prefix) if prefix else 0)
    count = int(Fraction(number) * unit)
    if count < _SMALLEST:
        hint = f"; did you mean {number}GiB?" if not prefix and float(number) else ""
        raise ValueError(f"{size!r} is {count} bytes, which is too little for a GPU{hint}")
    return count


def format_size(count: int) -> str:
    """In the units and digits of PyTorch's own messages."""
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if count >= unit:
            return f"{count / unit:.2f} {name}"
    return f"{count} bytes"


def divide_up(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple
