"""Helpers for text that is printed on a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence

_WIDTH = 110


def printable(text: str) -> str:
    """Escapes what a terminal would act on or could not encode, such as control codes in a module's name."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def join_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))


def bullets(title: str, sentences: Sequence[str]) -> Iterator[str]:
    """The lines of a titled list, or none if the list is empty."""
    if sentences:
        yield from ("", title)
    for sentence in sentences:
        yield from textwrap.wrap(
            sentence,
            _WIDTH,
            initial_indent="  - ",
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        )
