"""Compares two saved reports."""

from __future__ import annotations

from pathlib import Path

from memplan._base.sizes import format_size, parse_size
from memplan._base.text import join_lines
from memplan._formats import codec
from memplan._formats.common import VERDICTS
from memplan._formats.report import Change, Comparison, ReportSummary


def _peaks(report: ReportSummary) -> dict[str, int]:
    # A run that fails stops short of its peak, so the peak with no limit is the one to compare.
    if report.out_of_memory:
        return {"peak_reserved": report.peak.reserved, "peak_allocated": report.peak.allocated}
    return {"peak_reserved": report.peak_reserved, "peak_allocated": report.peak_allocated}


def compare(before_path: Path, after_path: Path, tolerance: str) -> Comparison:
    before, after = codec.load(before_path, ReportSummary), codec.load(after_path, ReportSummary)
    old, new = _peaks(before) | before.breakdown, _peaks(after) | after.breakdown
    allowed = 0 if tolerance.strip() in ("0", "0%") else parse_size(tolerance, max(100, old["peak_reserved"]))
    reasons = [f"{name} grew" for name in _peaks(before) if new[name] - old[name] > allowed]
    if VERDICTS.index(after.verdict) > VERDICTS.index(before.verdict):
        reasons.append(f"the verdict is now {after.verdict}")
    settings = (("gpu", before.gpu, after.gpu), ("allocator", before.allocator, after.allocator))
    return Comparison(
        passed=not reasons,
        reasons=reasons,
        tolerance=allowed,
        changes={name: Change(before=old.get(name, 0), after=new.get(name, 0)) for name in old | new},
        assumptions=[f"The {name} differs: {then!r}, then {now!r}." for name, then, now in settings if then != now],
    )


def render(comparison: Comparison) -> str:
    verdict = "NO WORSE" if comparison.passed else f"WORSE ({', '.join(comparison.reasons)})"
    lines = [
        f"{verdict}, with a tolerance of {comparison.tolerance:,} bytes.",
        "",
        f"{'before':>30}{'after':>12}{'change':>13}",
    ]
    for name, sizes in comparison.changes.items():
        change = sizes.after - sizes.before
        signed = f"{'+' if change > 0 else '-'}{format_size(abs(change))}" if change else ""
        both = f"{format_size(sizes.before):>12}{format_size(sizes.after):>12}"
        lines.append(f"  {name.replace('_', ' '):16}{both}{signed:>13}".rstrip())
    return join_lines([*lines, *comparison.assumptions])
