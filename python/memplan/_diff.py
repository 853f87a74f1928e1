"""Compares two saved reports."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from memplan._files import printable, read_json
from memplan._forms import SIZE, require_form
from memplan._sizes import format_size, parse_size
from memplan.errors import BadInput
from memplan.report import VERDICTS

Fields = dict[str, Any]
_MAX_BYTES = 64 << 20
_PEAKS = ("peak_reserved", "peak_allocated", "peak_requested")
_FORM = dict.fromkeys(_PEAKS, SIZE) | {"verdict": VERDICTS, "gpu": str, "allocator": str, "breakdown": {str: SIZE}}


def _read(path: Path) -> Fields:
    report = read_json(path, _MAX_BYTES)
    if not isinstance(report, dict) or "peak_reserved" not in report:
        raise BadInput(f"{path} is not one report, as `memplan trace --json` writes it")
    if report.get("format") != 1:
        raise BadInput(f"{path} has a format that this release does not know: upgrade memplan")
    require_form(report, _FORM | {"out_of_memory": bool, "peak": {"allocated": SIZE, "reserved": SIZE}}, str(path))
    # A run that fails stops short of its peak.
    whole = {f"peak_{name}": report["peak"][name] for name in ("allocated", "reserved") if report["out_of_memory"]}
    return report | whole


def compare(before_path: Path, after_path: Path, tolerance: str) -> Fields:
    before, after = _read(before_path), _read(after_path)
    allowed = 0 if tolerance.strip() in ("0", "0%") else parse_size(tolerance, max(100, before["peak_reserved"]))
    sizes = [{key: each[key] for key in _PEAKS[:2]} | each["breakdown"] for each in (before, after)]
    changes = {key: {"before": sizes[0].get(key, 0), "after": sizes[1].get(key, 0)} for key in sizes[0] | sizes[1]}
    reasons = [f"{key} grew" for key in _PEAKS[:2] if after[key] - before[key] > allowed]
    if VERDICTS.index(after["verdict"]) > VERDICTS.index(before["verdict"]):
        reasons.append(f"the verdict is now {after['verdict']}")
    notes = [
        f"The {key} differs: {before[key]!r}, then {after[key]!r}."
        for key in ("gpu", "allocator")
        if before[key] != after[key]
    ]
    return {
        "format": 1,
        "passed": not reasons,
        "reasons": reasons,
        "tolerance": allowed,
        "changes": changes,
        "assumptions": notes,
    }


def render(found: Fields) -> str:
    verdict = "NO WORSE" if found["passed"] else f"WORSE ({', '.join(found['reasons'])})"
    lines = [
        f"{verdict}, with a tolerance of {found['tolerance']:,} bytes.",
        "",
        f"{'before':>30}{'after':>12}{'change':>13}",
    ]
    for name, sizes in found["changes"].items():
        change = sizes["after"] - sizes["before"]
        signed = f"{'+' if change > 0 else '-'}{format_size(abs(change))}" if change else ""
        both = f"{format_size(sizes['before']):>12}{format_size(sizes['after']):>12}"
        lines.append(f"  {name.replace('_', ' '):16}{both}{signed:>13}".rstrip())
    return "\n".join(map(printable, [*lines, *found["assumptions"]]))
