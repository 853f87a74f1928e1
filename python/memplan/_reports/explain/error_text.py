"""Reads the figures of an out-of-memory message, in each wording of PyTorch's and of the libraries under it."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Iterator

from memplan._base.errors import BadInput
from memplan._reports.explain.tracebacks import Traceback, as_plain_frames, read_traceback

_LONGEST_MESSAGE = 4000
_LONGEST_TRACEBACK = 50_000
_MOST_MESSAGES = 100
_UNITS = {"bytes": 0, "B": 0, "KiB": 10, "MiB": 20, "GiB": 30, "TiB": 40, "EB": 60}
_SIZE = r"(\d{1,15}(?:\.\d{1,6})?)(bytes|[KMGT]iB|EB|B)"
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
_FIELDS = {
    "requested": ("Triedtoallocate(?:morethan)?{}", "Requested:{}"),
    "total": ("totalcapaci?tyof{}", ";{}totalcapacity", "Devicelimit:{}"),
    "free": ("ofwhich{}isfree", ";{}free", r"Free\(accordingtoCUDA\):{}"),
    "allocated": ("allocatedmemory{}isallocated", ";{}alreadyallocated", "Currentlyallocated:{}"),
    "unallocated": ("and{}isreservedbyPyTorchbut", ";{}cached"),
    "reserved": (";{}reservedintotal",),
    "allowed": (r"[;.]{}allowed;", r"memoryfraction\):{}"),
    "process": ("thisprocesshas{}",),
}
# On device 0, torch 2.3 ends its message at the device's number. A request of over 1 EB has no figures either.
_ENDS_BY_ITSELF = re.compile(
    rf"Triedtoallocate(?:morethan1EB|{_SIZE}\.GPU(?!.{{0,4}}has))|Allocationondevice(?!.{{0,4}}would)"
)
_OTHER_ALLOCATORS = {
    "NCCL": r"NCCLWARN.{0,60}outofmemory|Cudafailure\d?'outofmemory'|FailedtoCUDAc?m?alloc",
    "cuBLAS": r"(?:CU|HIP)BLAS_STATUS_ALLOC_FAILED",
    "cuDNN": r"CUDNN_STATUS_(?:ALLOC|INTERNAL_ERROR_DEVICE_ALLOCATION)_FAILED",
    "A CUDA library": r"(?:CUSOLVER_STATUS|CUSPARSE_STATUS|CUFFT)_ALLOC_FAILED|CURAND_STATUS_ALLOCATION_FAILED",
    "The driver": r"(?:CUDA|HIP)(?:driver|runtime)?error:outofmemory|cudaruntimeerror\(2\)|\[CUDA\]:outofmemory"
    r"|CUDA_ERROR_OUT_OF_MEMORY|(?:cuda|hip)Error(?:MemoryAllocation|OutOfMemory)",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Figures:
    """What the allocator says of a request that it could not meet. None is for what this wording leaves out."""

    requested: int
    total: int
    free: int
    allocated: int
    reserved: int | None
    allowed: int | None  # by the memory fraction
    process: int | None  # this one's size
    processes: list[int]  # the sizes of those that the message does not call its own


@dataclasses.dataclass(frozen=True, kw_only=True)
class Message:
    requested: int = 0
    figures: Figures | None = None
    other_allocator: str = ""  # who ran out, if it was not PyTorch's allocator
    traceback: Traceback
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
    return ((rank, _SPACE.sub("", "".join(as_plain_frames(own)))) for rank, own in lines.items())


def _bytes(match: re.Match[str]) -> int:
    return int(float(match[1]) * (1 << _UNITS[match[2]]))


def _figures(message: str) -> tuple[int, Figures | None]:
    """The request, and the other figures if this wording has them."""
    found = {
        name: _bytes(match)
        for name, patterns in _FIELDS.items()
        for pattern in patterns
        if (match := re.search(pattern.format(_SIZE), message))
    }
    if missing := [name for name in ("requested", "total", "free", "allocated") if name not in found]:
        if _ENDS_BY_ITSELF.match(message):
            return found.get("requested", 0), None
        raise BadInput(f"the message is cut off, and lacks these figures: {', '.join(missing)}. Paste all of it")
    reserved = found["allocated"] + found["unallocated"] if "unallocated" in found else found.get("reserved")
    if reserved is None and not message.startswith("Allocationondevice"):
        raise BadInput("the message is cut off before it says how much is reserved. Paste all of it")
    return found["requested"], Figures(
        requested=found["requested"],
        total=found["total"],
        free=found["free"],
        allocated=found["allocated"],
        reserved=None if reserved is None else max(reserved, found["allocated"]),
        allowed=found.get("allowed"),
        process=found.get("process"),
        processes=[_bytes(match) for match in re.finditer(rf"Process\d+has{_SIZE}", message)],
    )


def _traceback_before(stream: str, start: int) -> Traceback:
    return read_traceback(stream[max(0, start - _LONGEST_TRACEBACK) : start])


def _from_other_allocator(streams: list[tuple[str, str]]) -> Message | None:
    for name, pattern in _OTHER_ALLOCATORS.items():
        for _, stream in streams:
            if match := re.search(pattern, stream):
                size = re.search(rf"FailedtoCUDAc?m?alloc(?:async)?{_SIZE}", stream)
                traceback = _traceback_before(stream, match.start())
                return Message(
                    requested=_bytes(size) if size else 0, other_allocator=name, traceback=traceback, assumptions=[]
                )
    return None


def read_message(text: str) -> Message:
    """The first message that has all its figures, or else the first that has any."""
    problem = brief = None
    streams = list(_streams(text))
    has_several = sum(len(_START.findall(stream)) for _, stream in streams) > 1
    for rank, stream in streams:
        starts = [match.start() for match, _ in zip(_START.finditer(stream), range(_MOST_MESSAGES), strict=False)]
        for start, end in zip(starts, [*starts[1:], len(stream)], strict=False):
            try:
                requested, figures = _figures(stream[start : min(end, start + _LONGEST_MESSAGE)])
            except BadInput as error:
                problem = problem or error
                continue
            which = f"Of the messages in the text, this is the first{f', from rank {rank}' if rank else ''}."
            traceback = _traceback_before(stream, start)
            found = Message(
                requested=requested, figures=figures, traceback=traceback, assumptions=[which] * has_several
            )
            if figures:
                return found
            brief = brief or found
    if message := brief or (None if problem else _from_other_allocator(streams)):
        return message
    if not problem and any("DefaultCPUAllocator" in stream for _, stream in streams):
        raise BadInput("that is the host's memory, not the GPU's")
    raise problem or BadInput('found no trace, snapshot or out-of-memory message ("Tried to allocate ...")')
