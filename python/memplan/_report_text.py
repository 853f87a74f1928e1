"""A report as plain text."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator
from typing import Any

from memplan._files import printable
from memplan._sizes import format_size

Fields = dict[str, Any]
_BAR_WIDTH = 30
_LARGEST_SHOWN = 5
_CATEGORY_ORDER = (
    "parameters", "gradients", "optimizer_state", "activations", "temporaries", "workspace", "other", "fragmentation",
)  # fmt: skip


def _line(site: Fields) -> str:
    own = site["line"].removeprefix(os.getcwd() + os.sep)
    return " via ".join(part for part in (own, site["library_line"]) if part)


def _place(site: Fields) -> Iterator[str]:
    module = f" in {site['module']}" if site["module"] else ""
    yield f"  step {site['step']}, {site['phase']}: {site['op']}{module}"
    if line := _line(site):
        yield f"  {line}"


def _headline(report: Fields) -> str:
    gpu, limit = report["gpu"], f"{format_size(report['limit'])} ({report['limit']:,} bytes)"
    if report["verdict"] == "fits":
        return f"FITS on {gpu}: it reserves {format_size(report['peak_reserved'])} of {limit}."
    needs = f"it needs {format_size(report['needed'])}, and the limit is {limit}"
    if report["verdict"] == "does_not_fit":
        return f"DOES NOT FIT on {gpu}: {needs}."
    return f"TOO CLOSE TO CALL on {gpu}: {needs}. It probably {'fails' if report['out_of_memory'] else 'fits'}."


def _failure(failure: Fields) -> Iterator[str]:
    yield ""
    yield (
        f"It fails when it asks for {format_size(failure['requested'])}, with {format_size(failure['allocated'])} "
        f"allocated and {format_size(failure['reserved'])} reserved:"
    )
    yield from _place(failure)


def _peaks(report: Fields) -> Iterator[str]:
    yield ""
    yield "Peaks up to the failure" if report["out_of_memory"] else f"Peaks over {report['steps']} steps"
    for label, key in (
        ("allocated", "peak_allocated"),
        ("reserved", "peak_reserved"),
        ("whole process", "peak_process"),
        ("pinned host", "peak_pinned"),
    ):
        yield f"  {label:16}{format_size(report[key]):>11}"


def _breakdown(report: Fields) -> Iterator[str]:
    total = report["peak"]["reserved"]
    yield ""
    yield f"With no limit, it would reserve {format_size(total)}. At that peak" if report["failure"] else "At the peak"
    yield from _place(report["peak"])
    yield ""
    for category in _CATEGORY_ORDER:
        size = report["breakdown"][category]
        bar = "#" * round(_BAR_WIDTH * size / total)
        if size or category != "other":
            yield f"  {category.replace('_', ' '):16}{format_size(size):>11} {size / total:4.0%} {bar}".rstrip()
    yield ""
    yield "Largest live tensors"
    for block in report["largest"][:_LARGEST_SHOWN]:
        origin = block["name"] or f"{block['op']}, {block['module'] or _line(block) or block['phase']}"
        yield f"  {format_size(block['bytes']):>11}  {block['category'].replace('_', ' '):16}{block['shape']}  {origin}"


def _growth(growth: Fields) -> Iterator[str]:
    yield ""
    yield (
        f"WARNING: live memory grows by {format_size(growth['bytes_per_step'])} a step. At that rate the run fails "
        f"by step {growth['fails_by_step']:,}."
    )
    yield f"  Most of it comes from {growth['op']}, {_line(growth) or growth['module']}"


def _basis(report: Fields) -> Iterator[str]:
    if total := sum(report["ops"].values()):
        yield ""
        yield f"{total:,} op calls: " + ", ".join(f"{count / total:.1%} {how}" for how, count in report["ops"].items())
    if report["assumptions"]:
        yield ""
        yield "Assumptions"
    for assumption in report["assumptions"]:
        yield from textwrap.wrap(
            assumption,
            110,
            initial_indent="  - ",
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        )


def render(report: Fields) -> str:
    lines = [_headline(report)]
    if report["failure"]:
        lines += _failure(report["failure"])
    lines += _peaks(report)
    if report["peak"]["reserved"]:
        lines += _breakdown(report)
    if report["growth"]:
        lines += _growth(report["growth"])
    lines += _basis(report)
    return "\n".join(map(printable, lines))
