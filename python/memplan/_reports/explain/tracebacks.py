"""Finds where a pasted traceback ends, as Python, IPython and Rich print it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

from memplan._base.sources import describe_recorded

_LONGEST_FRAME = 600
_FRAME = re.compile(r'File"([^"]{1,500})",line(\d{1,9})')
_OTHER_FRAMES = (
    re.compile(r"(?:Cell|Input) (In ?\[\d+\]), line (\d+)"),  # IPython 8
    re.compile(r"File (\S+):(\d+), in "),  # IPython 8
    re.compile(r"\u2502 (\S+):(\d+) in "),  # Rich
)
# Older IPython gives the file, and then marks the line with an arrow.
_FILE_ALONE = re.compile(r"(\S+\.py|<ipython-input-\S+>) in \S")
_ARROW = re.compile(r"-+> *(\d+)")
_NOTEBOOK_CELL = re.compile(r"^(?=In\[\d+\]$)")


@dataclasses.dataclass(frozen=True)
class Traceback:
    line: str  # the last in the user's code
    library_line: str  # the last after that in a library other than torch
    in_foreach_optimizer: bool


def as_plain_frames(lines: list[str]) -> Iterator[str]:
    """The same lines, with each frame written as Python itself writes it."""
    file = ""
    for line in lines:
        start = line[:_LONGEST_FRAME]
        if frame := next(filter(None, (each.match(start) for each in _OTHER_FRAMES)), None):
            file, line = "", f'File "{frame[1]}", line {frame[2]}, {line[frame.end() :]}'
        elif alone := _FILE_ALONE.match(start):
            file = alone[1]
        elif file and (arrow := _ARROW.match(start)):
            file, line = "", f'File "{file}", line {arrow[1]}, {line[arrow.end() :]}'
        yield line


def read_traceback(text: str) -> Traceback:
    """`text` has plain frames and no white space."""
    last = text.rpartition("Traceback(mostrecentcalllast)")[2]
    user = library = ""
    for file, number in _FRAME.findall(last):
        shown, role = describe_recorded(file.encode(errors="replace"))
        if role == "user":
            user, library = f"{_NOTEBOOK_CELL.sub('Cell ', shown)}:{number}", ""
        elif role == "library":
            library = f"{shown}:{number}"
    return Traceback(user, library, "_multi_tensor_" in last)
