"""Reads PyTorch's out-of-memory message, in each of its wordings."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Iterator

from memplan._base.errors import BadInput
from memplan._base.sources import describe_recorded
from memplan._reports.causes import Shortage

_LONGEST_MESSAGE = 4000
_LONGEST_TRACEBACK = 50_000
_CONTEXT_ALLOWANCE = 1536 << 20
_UNITS = {"bytes": 0, "B": 0, "KiB": 10, "MiB": 20, "GiB": 30, "TiB": 40}
_SIZE = r"(\d{1,15}(?:\.\d{1,6})?)(bytes|[KMGT]iB|B)"
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}m|\\n")
_PREFIXES = (
    r"\[[^\]]{1,60}\]:?",  # torchrun
    r"\([^)]{0,60}pid=[^)]{1,60}\)",  # Ray
    r"\d{4}-\d\d-\d\d[T ][\d:.,]{8,20}Z?",
    r"\d{1,5}:(?= )",  # Slurm
    r"E(?=  )",  # pytest
)
_PREFIX = re.compile(rf"(?:[ >|\u2502]{{0,20}}(?:{'|'.join(_PREFIXES)})){{0,6}}[ >]{{0,20}}")
_RANK = re.compile(r"(?:rank|default|pid=) ?(\d+)|^ *(\d{1,5}): ")
# Lines may wrap anywhere, even inside a word, so messages are matched with no white space in them.
_SPACE = re.compile(r"[\s\u2502]+")
_START = re.compile(r"Triedtoallocate|Allocationondevice")
_FRAME = re.compile(r'File"([^"]{1,500})",line(\d{1,9})')
_FIELDS = {
    "requested": ("Triedtoallocate{}", "Requested:{}"),
    "total": ("totalcapaci?tyof{}", ";{}totalcapacity", "Devicelimit:{}"),
    "free": ("ofwhich{}isfree", ";{}free", r"Free\(accordingtoCUDA\):{}"),
    "allocated": ("allocatedmemory{}isallocated", ";{}alreadyallocated", "Currentlyallocated:{}"),
    "unallocated": ("and{}isreservedbyPyTorchbut", ";{}cached"),
    "reserved": (";{}reservedintotal",),
    "allowed": (r"[;.]{}allowed;", r"memoryfraction\):{}"),
    "process": ("thisprocesshas{}",),
}
_NO_FIGURES = {
    "DefaultCPUAllocator": "that is the host's memory, not the GPU's",
    "CUDAerror:outofmemory|_ALLOC_FAILED": "CUDA itself ran out, outside PyTorch's allocator, and gives no figures. "
    "Most often another process fills the GPU: look at nvidia-smi",
}


@dataclasses.dataclass(frozen=True)
class Message:
    shortage: Shortage
    line: str
    library_line: str
    assumptions: list[str]


def _streams(text: str) -> Iterator[tuple[str, str]]:
    """Each rank's own lines, joined. A line with no prefix continues the one before."""
    lines, rank = collections.defaultdict(list), ""
    for line in _COLOUR.sub("", text).splitlines():
        prefix = _PREFIX.match(line)
        assert prefix
        if named := _RANK.search(prefix[0]):
            rank = named[1] or named[2]
        lines[rank].append(line[prefix.end() :])
    return ((rank, _SPACE.sub("", "".join(own))) for rank, own in lines.items())


def _bytes(match: re.Match[str]) -> int:
    return int(float(match[1]) * (1 << _UNITS[match[2]]))


def _figures(message: str) -> dict[str, int]:
    found = {
        name: _bytes(match)
        for name, patterns in _FIELDS.items()
        for pattern in patterns
        if (match := re.search(pattern.format(_SIZE), message))
    }
    if missing := [name for name in ("requested", "total", "free", "allocated") if name not in found]:
        raise BadInput(f"the message is cut off, and lacks these figures: {', '.join(missing)}. Paste all of it")
    return found


def _shortage(message: str, notes: list[str]) -> Shortage:
    found = _figures(message)
    if "unallocated" not in found and "reserved" not in found:
        if not message.startswith("Allocationondevice"):
            raise BadInput("the message is cut off before it says how much is reserved. Paste all of it")
        notes.append("This backend does not say how much it has reserved, so fragmentation cannot be seen.")
    reserved = max(found["allocated"], found.get("reserved", found["allocated"] + found.get("unallocated", 0)))
    # In a container, the driver lists this process under a number that it does not know as its own.
    listed = [
        size for match in re.finditer(rf"Process\d+has{_SIZE}", message) if (size := _bytes(match)) >= reserved * 0.99
    ]
    own = found.get("process", min(listed, default=None))
    if own is None:
        own = reserved + _CONTEXT_ALLOWANCE
        notes.append("The message does not give this process's size, so up to 1.5 GiB is taken for its context.")
    elif own - reserved > max(2 * _CONTEXT_ALLOWANCE, found["total"] // 10):
        notes.append("Much of this process's memory is outside PyTorch: look for NCCL, JAX, TensorFlow or a decoder.")
    limit = reserved + found["free"]
    is_capped = found.get("allowed", limit) < limit
    others = 0 if is_capped else max(0, found["total"] - found["free"] - own)
    return Shortage(found["requested"], found["allocated"], reserved, found["allowed"] if is_capped else limit, others)


def _lines(traceback: str) -> tuple[str, str]:
    user = library = ""
    for file, number in _FRAME.findall(traceback.rpartition("Traceback(mostrecentcalllast)")[2]):
        shown, role = describe_recorded(file.encode(errors="replace"))
        if role == "user":
            user, library = f"{shown}:{number}", ""
        elif role == "library":
            library = f"{shown}:{number}"
    return user, library


def read_message(text: str) -> Message:
    """The first whole message, if there are several."""
    problem = None
    streams = list(_streams(text))
    for rank, stream in streams:
        starts = [match.start() for match, _ in zip(_START.finditer(stream), range(100), strict=False)]
        for start, end in zip(starts, [*starts[1:], len(stream)], strict=False):
            notes = ["One message cannot show a leak. If the run fails only after many steps, explain a snapshot."]
            try:
                shortage = _shortage(stream[start : min(end, start + _LONGEST_MESSAGE)], notes)
            except BadInput as error:
                problem = problem or error
                continue
            if sum(len(_START.findall(other)) for _, other in streams) > 1:
                notes.append(f"Of the messages in the text, this is the first{f', from rank {rank}' if rank else ''}.")
            return Message(shortage, *_lines(stream[max(0, start - _LONGEST_TRACEBACK) : start]), notes)
    for pattern, meaning in _NO_FIGURES.items():
        if not problem and any(re.search(pattern, stream) for _, stream in streams):
            raise BadInput(meaning)
    raise problem or BadInput('found no trace, snapshot or out-of-memory message ("Tried to allocate ...")')
