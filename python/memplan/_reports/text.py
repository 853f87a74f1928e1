"""A report as plain text."""

from __future__ import annotations

import os
from collections.abc import Iterator

from memplan._base.allocator_settings import ARENA
from memplan._base.sizes import format_size
from memplan._base.text import bullets, join_lines
from memplan._formats.common import Place, Site
from memplan._formats.report import Failure, Growth, MaximumReport, Peak, ReportData, Sweep, WhatIf

_BAR_WIDTH = 30
_LARGEST_SHOWN = 5
_FILES_SHOWN = 12
_CATEGORY_ORDER = (
    "parameters", "gradients", "optimizer_state", "activations", "temporaries", "workspace", "other", "fragmentation",
)  # fmt: skip
_LEGEND = (
    "  Reserves: the peak with no limit. Needs: the least limit that the run survives. That is lower if emptying",
    "  the cache helps, and can be higher with expandable segments, which count a whole request as new memory.",
)


def line_of(site: Site) -> str:
    own = site.line.removeprefix(os.getcwd() + os.sep)
    return " via ".join(part for part in (own, site.library_line) if part)


def place_lines(place: Place | Peak) -> Iterator[str]:
    module = f" in {place.module}" if place.module else ""
    if place.step:
        yield f"  step {place.step}, {place.phase}: {place.op}{module}".removesuffix(": ")
    if line := line_of(place):
        yield f"  {line}"


def _share(report: ReportData) -> str:
    if report.total_steps:
        return f"{report.steps:,} of {report.total_steps:,} steps"
    return f"{'the first ' * bool(report.not_reached)}{report.steps:,} step{'s' * (report.steps > 1)}"


def _caveats(report: ReportData) -> Iterator[str]:
    """What the headline's verdict leaves out."""
    if report.eager_because:
        yield f"That is the eager figure, not torch.compile's: {report.eager_because}."
    if count := report.caught_out_of_memory:
        yield f"That is after {count:,} out-of-memory error{'s' * (count > 1)} that the script caught."
    if report.not_reached and not report.out_of_memory:
        others = " or ".join(report.not_reached[1:])
        yield f"Not reached: the later steps{f', and any {others}' * bool(others)}; --whole-run goes to the end."


def _headline(report: ReportData) -> str:
    gpu, limit = report.gpu, f"{format_size(report.limit)} ({report.limit:,} bytes)"
    if report.verdict == "fits":
        if not report.peak_reserved and not any(report.ops.values()):
            return f"NOTHING RAN ON THE GPU, so this says nothing of what fits on {gpu}."
        reserves = f"it reserves {format_size(report.peak_reserved)} of {limit}"
        if not report.steps:
            return f"NO TRAINING STEP WAS SEEN. What did run fits on {gpu}: {reserves}."
        return f"FITS on {gpu}: {reserves}, over {_share(report)}."
    needs = f"it needs {format_size(report.needed or report.peak.reserved)}, and the limit is {limit}"
    if report.verdict == "does_not_fit":
        return f"DOES NOT FIT on {gpu} ({(report.cause or 'too_big').replace('_', ' ')}): {needs}."
    return f"TOO CLOSE TO CALL on {gpu}: {needs}. It probably {'fails' if report.out_of_memory else 'fits'}."


def _ranks(report: ReportData) -> Iterator[str]:
    yield from ("", f"That is rank {report.rank}, the worst of {report.world_size}.")
    yield f"{'rank':>7}{'allocated':>13}{'reserved':>13}"
    for row in report.ranks:
        sizes = f"{format_size(row.peak_allocated):>13}{format_size(row.peak_reserved):>13}"
        yield f"{row.rank:7}{sizes}  {row.verdict.replace('_', ' ')}"


def _failure(failure: Failure) -> Iterator[str]:
    yield ""
    yield (
        f"It fails when it asks for {format_size(failure.requested)}, with {format_size(failure.allocated)} "
        f"allocated and {format_size(failure.reserved)} reserved:"
    )
    yield from place_lines(failure)


def _peaks(report: ReportData) -> Iterator[str]:
    yield ""
    yield "Peaks up to the failure" if report.out_of_memory else f"Peaks over {report.steps:,} steps"
    for label, size in (
        ("allocated", report.peak_allocated),
        ("reserved", report.peak_reserved),
        ("whole process", report.peak_process),
        ("pinned host", report.peak_pinned),
        *[("host tensors", report.peak_host)] * (report.peak_host > 0 and not report.not_reached),
        *[("paged", report.peak_paged)] * bool(report.peak_paged),
    ):
        yield f"  {label:16}{format_size(size):>11}"


def _phases(report: ReportData) -> Iterator[str]:
    if not any(phase.name in ("evaluation", "saving") for phase in report.phases):
        return
    yield ""
    after_failure = "  (with no limit after the failure)" * report.out_of_memory
    yield f"{'Phase':18}{'allocated':>11}{'reserved':>12}{after_failure}"
    for phase in report.phases:
        when = f"{'in' if phase.name == 'training' else 'after'} step {phase.step:,}" if phase.step else ""
        yield f"  {phase.name:16}{format_size(phase.allocated):>11}{format_size(phase.reserved):>12}  {when}".rstrip()


def _breakdown(report: ReportData) -> Iterator[str]:
    total = report.peak.reserved
    yield ""
    yield f"With no limit, it would reserve {format_size(total)}. At that peak" if report.failure else "At the peak"
    yield from place_lines(report.peak)
    yield ""
    for category in _CATEGORY_ORDER:
        size = report.breakdown[category]
        bar = "#" * round(_BAR_WIDTH * size / total)
        if size or category != "other":
            yield f"  {category.replace('_', ' '):16}{format_size(size):>11} {size / total:4.0%} {bar}".rstrip()
    yield ""
    yield "Largest live tensors"
    for tensor in report.largest[:_LARGEST_SHOWN]:
        # Under a trainer, the user's line is the same for all, and the model's own line tells them apart.
        line = os.path.basename(tensor.library_line or tensor.line) if tensor.module else line_of(tensor)
        origin = tensor.name or ", ".join(filter(None, (tensor.op, tensor.module, line or tensor.phase)))
        yield f"  {format_size(tensor.bytes):>11}  {tensor.category.replace('_', ' '):16}{tensor.shape}  {origin}"


def growth_lines(growth: Growth | None) -> Iterator[str]:
    if growth is None:
        return
    unit = "evaluation batch" if growth.in_evaluation else "step"
    yield ""
    yield (
        f"WARNING: live memory grows by {format_size(growth.bytes_per_step)} each {unit}. At that rate the run "
        f"fails by {unit} {growth.fails_by_step:,}."
    )
    yield "  Most of it comes from " + ", ".join(filter(None, (growth.op, line_of(growth) or growth.module)))


def what_if_lines(what_ifs: list[WhatIf], lower_bound: int | None) -> Iterator[str]:
    if not what_ifs or not lower_bound:
        return
    yield ""
    yield f"{'Allocator':34}{'reserves':>11}{'needs':>12}"
    for row in what_ifs:
        name = {"": "default", ARENA: "an arena that compacts"}.get(row.allocator, row.allocator)
        marks = [mark for mark, holds in (("current", row.current), ("fails", not row.survives)) if holds]
        sizes = f"{format_size(row.peak_reserved):>11}{format_size(row.needed):>12}"
        yield f"  {name:32}{sizes}  {', '.join(marks)}".rstrip()
    yield f"  {'no fragmentation at all':43}{format_size(lower_bound):>12}"
    yield from _LEGEND


def _files(report: ReportData) -> Iterator[str]:
    for is_kept, title in (
        (True, "Files that were kept"),
        (False, "Files that the script wrote in its private view; the real ones are as they were"),
    ):
        if files := [file for file in report.files if file.kept == is_kept]:
            yield from ("", title)
        for file in files[:_FILES_SHOWN]:
            yield f"  {file.change:10}{file.path.removeprefix(os.getcwd() + os.sep)}"
        if len(files) > _FILES_SHOWN:
            yield f"  and {len(files) - _FILES_SHOWN:,} more, which --json lists"


def _basis(report: ReportData) -> Iterator[str]:
    if total := sum(report.ops.values()):
        yield ""
        yield f"{total:,} op calls: " + ", ".join(f"{count / total:.1%} {how}" for how, count in report.ops.items())
    if report.adapters:
        yield "Adapters: " + ", ".join(f"{name} {version}".strip() for name, version in report.adapters.items())
    yield from bullets("Assumptions", report.assumptions)


def render(report: ReportData) -> str:
    lines = [" ".join((_headline(report), *_caveats(report)))]
    if report.ranks:
        lines += _ranks(report)
    if report.failure:
        lines += _failure(report.failure)
    lines += _peaks(report)
    lines += _phases(report)
    if report.peak.reserved:
        lines += _breakdown(report)
    lines += growth_lines(report.growth)
    lines += what_if_lines(report.what_ifs, report.lower_bound)
    lines += bullets("What to do", report.remedies)
    lines += _files(report)
    lines += _basis(report)
    return join_lines(lines)


def describe_maximum(report: MaximumReport, what: str) -> str:
    """`what` is the size that was searched: "batch" or "sequence"."""
    beyond = {"does_not_fit": "does not fit", "too_close": "is too close to call", None: "was not tried"}
    found = f"The largest {what} is {report.maximum:,}" if report.maximum else f"No {what} fits"
    return f"{found} on {report.gpu}; {report.next:,} {beyond[report.next_verdict]}."


def render_sweep(sweep: Sweep) -> str:
    width = max(16, *(len(each.gpu) for each in sweep.reports))
    lines = [f"{'gpu':{width}}{'limit':>12}{'needs':>12}{'reserves':>12}"]
    for each in sweep.reports:
        maximum = each.maximum if isinstance(each, MaximumReport) else 0
        outcome = f"at most {maximum:,}" if maximum else each.verdict.replace("_", " ")
        needed = each.needed or next((row.needed for row in each.what_ifs if row.current), each.peak_reserved)
        sizes = "".join(f"{format_size(size):>12}" for size in (each.limit, needed, each.peak.reserved))
        lines.append(f"{each.gpu:{width}}{sizes}  {outcome}")
    return join_lines([*lines, *_LEGEND, *bullets("Assumptions", sweep.assumptions)])
