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


def line_of(site: Fields) -> str:
    own = site["line"].removeprefix(os.getcwd() + os.sep)
    return " via ".join(part for part in (own, site["library_line"]) if part)


def place_lines(site: Fields) -> Iterator[str]:
    module = f" in {site['module']}" if site["module"] else ""
    if site["step"]:
        yield f"  step {site['step']}, {site['phase']}: {site['op']}{module}".removesuffix(": ")
    if line := line_of(site):
        yield f"  {line}"


def _headline(report: Fields) -> str:
    gpu, limit = report["gpu"], f"{format_size(report['limit'])} ({report['limit']:,} bytes)"
    if report["verdict"] == "fits":
        return f"FITS on {gpu}: it reserves {format_size(report['peak_reserved'])} of {limit}."
    needs = f"it needs {format_size(report['needed'])}, and the limit is {limit}"
    if report["verdict"] == "does_not_fit":
        return f"DOES NOT FIT on {gpu} ({report['cause'].replace('_', ' ')}): {needs}."
    return f"TOO CLOSE TO CALL on {gpu}: {needs}. It probably {'fails' if report['out_of_memory'] else 'fits'}."


def _ranks(report: Fields) -> Iterator[str]:
    yield from ("", f"That is rank {report['rank']}, the worst of {report['world_size']}.")
    yield f"{'rank':>7}{'allocated':>13}{'reserved':>13}"
    for row in report["ranks"]:
        sizes = f"{format_size(row['peak_allocated']):>13}{format_size(row['peak_reserved']):>13}"
        yield f"{row['rank']:7}{sizes}  {row['verdict'].replace('_', ' ')}"


def _failure(failure: Fields) -> Iterator[str]:
    yield ""
    yield (
        f"It fails when it asks for {format_size(failure['requested'])}, with {format_size(failure['allocated'])} "
        f"allocated and {format_size(failure['reserved'])} reserved:"
    )
    yield from place_lines(failure)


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
    yield from place_lines(report["peak"])
    yield ""
    for category in _CATEGORY_ORDER:
        size = report["breakdown"][category]
        bar = "#" * round(_BAR_WIDTH * size / total)
        if size or category != "other":
            yield f"  {category.replace('_', ' '):16}{format_size(size):>11} {size / total:4.0%} {bar}".rstrip()
    yield ""
    yield "Largest live tensors"
    for block in report["largest"][:_LARGEST_SHOWN]:
        origin = block["name"] or ", ".join(
            filter(None, (block["op"], block["module"] or line_of(block) or block["phase"]))
        )
        yield f"  {format_size(block['bytes']):>11}  {block['category'].replace('_', ' '):16}{block['shape']}  {origin}"


def growth_lines(growth: Fields | None) -> Iterator[str]:
    if growth is None:
        return
    unit = "evaluation batch" if growth["in_evaluation"] else "step"
    yield ""
    yield (
        f"WARNING: live memory grows by {format_size(growth['bytes_per_step'])} each {unit}. At that rate the run "
        f"fails by {unit} {growth['fails_by_step']:,}."
    )
    yield "  Most of it comes from " + ", ".join(filter(None, (growth["op"], line_of(growth) or growth["module"])))


def what_if_lines(report: Fields) -> Iterator[str]:
    if not report["what_ifs"] or not report["lower_bound"]:
        return
    yield ""
    yield f"{'Allocator':34}{'reserves':>11}{'needs':>12}"
    for row in report["what_ifs"]:
        name = {"": "default", "compacting": "an arena that compacts"}.get(row["allocator"], row["allocator"])
        marks = [mark for mark, holds in (("current", row["current"]), ("fails", not row["survives"])) if holds]
        sizes = f"{format_size(row['peak_reserved']):>11}{format_size(row['needed']):>12}"
        yield f"  {name:32}{sizes}  {', '.join(marks)}".rstrip()
    yield f"  {'no fragmentation at all':43}{format_size(report['lower_bound']):>12}"


def bullets(title: str, sentences: list[str]) -> Iterator[str]:
    if sentences:
        yield from ("", title)
    for sentence in sentences:
        yield from textwrap.wrap(
            sentence,
            110,
            initial_indent="  - ",
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        )


def _basis(report: Fields) -> Iterator[str]:
    if total := sum(report["ops"].values()):
        yield ""
        yield f"{total:,} op calls: " + ", ".join(f"{count / total:.1%} {how}" for how, count in report["ops"].items())
    yield from bullets("Assumptions", report["assumptions"])


def render(report: Fields) -> str:
    lines = [_headline(report)]
    if report["ranks"]:
        lines += _ranks(report)
    if report["failure"]:
        lines += _failure(report["failure"])
    lines += _peaks(report)
    if report["peak"]["reserved"]:
        lines += _breakdown(report)
    lines += growth_lines(report["growth"])
    lines += what_if_lines(report)
    lines += bullets("What to do", report["remedies"])
    lines += _basis(report)
    return "\n".join(map(printable, lines))
