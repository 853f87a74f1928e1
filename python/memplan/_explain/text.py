"""An explanation as plain text."""

from __future__ import annotations

from collections.abc import Iterator

from memplan._files import printable
from memplan._report_text import Fields, bullets, growth_lines, line_of, place_lines, what_if_lines
from memplan._sizes import format_size


def _headline(found: Fields) -> str:
    requested, allocated, reserved, limit, others = (
        format_size(found[key]) for key in ("requested", "allocated", "reserved", "limit", "other_processes")
    )
    if not found["out_of_memory"]:
        state = "LEAKING, though it has not run out of memory yet" if found["cause"] else "NO OUT-OF-MEMORY ERROR"
        return f"{state}: at its peak it had {allocated} allocated and {reserved} reserved."
    unused = format_size(found["reserved"] - found["allocated"])
    return {
        "too_big": f"TOO BIG: it asked for {requested} on top of {allocated}, and can have {limit}.",
        "fragmented": f"FRAGMENTED: {unused} is reserved and unused, but in no piece that holds {requested}.",
        "leaking": f"LEAKING: memory grew step by step, to {allocated} of the {limit} that it can have.",
        "another_process": f"ANOTHER PROCESS holds {others} or more of the GPU, leaving {limit}.",
    }[found["cause"]]


def _origin(site: Fields) -> str:
    return line_of(site) or site["op"] or ("the backward pass" if site["phase"] == "backward" else "no stack recorded")


def _figures(found: Fields) -> Iterator[str]:
    yield ""
    yield "At the failure" if found["out_of_memory"] else "At the peak"
    yield from place_lines(found["place"])
    for key in ("requested", "allocated", "reserved", "largest_hole", "other_processes", "limit"):
        if found[key]:
            yield f"  {key.replace('_', ' '):16}{format_size(found[key]):>11}"


def _holders(found: Fields) -> Iterator[str]:
    if found["lines"]:
        yield from ("", "Lines that hold the most")
    for line in found["lines"]:
        yield f"  {format_size(line['bytes']):>11} in {line['blocks']:>5,} blocks  {line['phase']:10}{_origin(line)}"
    if found["held_open"]:
        yield from ("", "Segments that live blocks hold open")
    for segment in found["held_open"][:5]:
        free, size = format_size(segment["free"]), format_size(segment["bytes"])
        yield f"  {free} free of {size}, held by {segment['block_count']}:"
        yield from (f"    {format_size(block['bytes']):>11}  {_origin(block)}" for block in segment["blocks"])


def render(found: Fields) -> str:
    lines = [_headline(found), *bullets("What to do", found["remedies"]), *_figures(found)]
    lines += growth_lines(found["growth"])
    lines += _holders(found)
    lines += what_if_lines(found)
    lines += bullets("Assumptions", found["assumptions"])
    return "\n".join(map(printable, lines))
