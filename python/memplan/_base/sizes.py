"""Sizes and counts, as people type and read them."""

from __future__ import annotations

import re
from fractions import Fraction

from memplan._base.errors import BadInput

_LARGEST = 1 << 50
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(%|b|[kmgt]i?b?)?", re.ASCII | re.IGNORECASE)


def parse_size(size: str | int, whole: int) -> int:
    """GB is 10**9 bytes; GiB and G are 2**30. A percentage is of `whole`."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise BadInput(f"cannot read the size {size!r}: write a positive size such as 24GiB, 24576MiB or 90%")
    number, unit = Fraction(match[1]), (match[2] or "").lower()
    if not unit and number and (len(match[1]) < 7 or "." in match[1]):
        raise BadInput(f"the size {size!r} has no unit: did you mean {match[1]}GiB?")
    if unit == "%":
        number *= Fraction(whole, 100)
    elif unit not in ("", "b"):
        number *= (1000 if unit[1:] == "b" else 1024) ** ("kmgt".index(unit[0]) + 1)
    if not 1 <= number <= _LARGEST:
        raise BadInput(f"the size {size!r} is out of range: write one from 1B to 1024TiB, such as 24GiB")
    return int(number)


def parse_count(text: str | int, what: str) -> int:
    """Reads a positive count such as `8` or `4k`, which is 4096. `what` names it in the error."""
    match = re.fullmatch(r"([0-9]{1,9}) ?([km]?)", str(text).strip().lower())
    if not match or not int(match[1]):
        raise BadInput(f"{what} is {text!r}: give a whole number above 0, such as 8 or 4k")
    return int(match[1]) << {"": 0, "k": 10, "m": 20}[match[2]]


def format_size(size: int) -> str:
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.2f} {unit}"
    return f"{size} B"
