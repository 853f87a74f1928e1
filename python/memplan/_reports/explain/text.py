"""An explanation as plain text."""

from __future__ import annotations

from collections.abc import Iterator

from memplan._base.sizes import format_size
from memplan._base.text import bullets, join_lines
from memplan._formats.common import Site
from memplan._formats.explanation import Explanation
from memplan._reports.text import growth_lines, line_of, place_lines, what_if_lines

_SEGMENTS_SHOWN = 5


def _headline(found: Explanation) -> str:
    requested, allocated, reserved, limit, others = map(
        format_size, (found.requested, found.allocated, found.reserved, found.limit, found.other_processes)
    )
    if not found.out_of_memory or found.cause is None:
        state = "LEAKING, though it has not run out of memory yet" if found.cause else "NO OUT-OF-MEMORY ERROR"
        return f"{state}: at its peak it had {allocated} allocated and {reserved} reserved."
    unused = format_size(found.reserved - found.allocated)
    return {
        "too_big": f"TOO BIG: it asked for {requested} on top of {allocated}, and can have {limit}.",
        "fragmented": f"FRAGMENTED: {unused} is reserved and unused, but in no piece that holds {requested}.",
        "leaking": f"LEAKING: memory grew step by step, to {allocated} of the {limit} that it can have.",
        "another_process": f"ANOTHER PROCESS holds {others} or more of the GPU, leaving {limit}.",
        "capped": f"CAPPED: {found.reason}",
        "outside_allocator": f"OUTSIDE THE ALLOCATOR: {found.reason}",
        "unknown": f"CANNOT TELL: {found.reason}",
    }[found.cause]


def _origin(site: Site) -> str:
    return line_of(site) or site.op or ("the backward pass" if site.phase == "backward" else "no stack recorded")


def _figures(found: Explanation) -> Iterator[str]:
    if not (found.requested or found.allocated or found.reserved or line_of(found.place)):
        return
    yield ""
    yield "At the failure" if found.out_of_memory else "At the peak"
    yield from place_lines(found.place)
    for label, size in (
        ("requested", found.requested),
        ("allocated", found.allocated),
        ("reserved", found.reserved),
        ("largest hole", found.largest_hole),
        ("other processes", found.other_processes),
        ("limit", found.limit),
    ):
        if size:
            yield f"  {label:16}{format_size(size):>11}"


def _holders(found: Explanation) -> Iterator[str]:
    if found.lines:
        yield from ("", "Lines that hold the most")
    for line in found.lines:
        blocks = "blocks" if line.blocks > 1 else "block"
        yield f"  {format_size(line.bytes):>11} in {line.blocks:>5,} {blocks:8}{line.phase:10}{_origin(line)}"
    if found.held_open:
        yield from ("", "Segments that live blocks hold open")
    for segment in found.held_open[:_SEGMENTS_SHOWN]:
        yield f"  {format_size(segment.free)} free of {format_size(segment.bytes)}, held by {segment.block_count}:"
        yield from (f"    {format_size(block.bytes):>11}  {_origin(block)}" for block in segment.blocks)


def render(found: Explanation) -> str:
    lines = [_headline(found), *bullets("What to do", found.remedies), *_figures(found)]
    lines += growth_lines(found.growth)
    lines += _holders(found)
    lines += what_if_lines(found.what_ifs, found.lower_bound)
    lines += bullets("Assumptions", found.assumptions)
    return join_lines(lines)
