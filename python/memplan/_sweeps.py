"""A config traced several times: on several GPUs, or at several sizes."""

from __future__ import annotations

from typing import Any

from memplan import _core
from memplan._estimates import Estimate, Estimates
from memplan._gpus import known_gpus
from memplan._largest import find_largest
from memplan._model_config import ConfigJob
from memplan._scenarios import scenario_for
from memplan._settings import Settings
from memplan._sizes import format_size
from memplan._trace_script import Traced
from memplan.report import Report

_MOST_ROWS = 1 << 20
_MOST_TOKENS = 1 << 24


def gpu_names(text: str | None) -> list[str | None]:
    """From one name, several with commas between them, or `all`."""
    if text is None:
        return [None]
    return [gpu.name for gpu in known_gpus()] if text.lower() == "all" else [name.strip() for name in text.split(",")]


def largest(job: ConfigJob, settings: Settings, batch: int | None, length: int | None, multiple: int) -> Report:
    """Of whichever is None, in multiples. The report is of that size, or of the least if none fits."""
    positions = job.positions if length is None else None
    most = (positions or (_MOST_TOKENS if length is None else _MOST_ROWS)) // multiple
    seen: dict[int, tuple[Traced, str]] = {}

    def probe(count: int) -> tuple[bool, float]:
        traced = job.trace(settings, batch or count * multiple, length or count * multiple)
        trace = traced.trace
        predicted = _core.predict(trace, scenario_for(settings.gpu, trace.properties["allocator"], settings.budget))
        seen[count] = traced, predicted["verdict"]
        whole = next(iter(Estimates(trace, None).modules.values()), Estimate())
        growing = max(1, whole.saved_bytes + whole.temporary_bytes)
        held = predicted["needed"] or _core.lower_bound(trace)
        return predicted["verdict"] == "fits", count * (1 + (predicted["limit"] - held) / growing)

    count = find_largest(probe, max(1, most))
    report, size = seen[max(1, count)][0].report(settings), count * multiple
    following = seen[count + 1][1] if count + 1 in seen else None
    notes = [] if following else [f"The search stops at {size:,}" + (", the config's positions." if positions else ".")]
    answer = {
        "maximum": size,
        "batch": batch or size,
        "seq": length or size,
        "next": size + multiple,
        "next_verdict": following,
    }
    return report._with(**answer, assumptions=[*notes, *report.assumptions])


def boundary_text(report: dict[str, Any], what: str) -> str:
    beyond = {"does_not_fit": "does not fit", "too_close": "is too close to call", None: "was not tried"}
    found = f"The largest {what} is {report['maximum']:,}" if report["maximum"] else f"No {what} fits"
    return f"{found} on {report['gpu']}; {report['next']:,} {beyond[report['next_verdict']]}."


def sweep_text(reports: list[dict[str, Any]]) -> str:
    lines = [f"{'gpu':16}{'limit':>12}{'needs':>12}"]
    for each in reports:
        outcome = f"at most {each['maximum']:,}" if each.get("maximum") else each["verdict"].replace("_", " ")
        sizes = f"{format_size(each['limit']):>12}{format_size(each['needed'] or each['peak_reserved']):>12}"
        lines.append(f"{each['gpu']:16}{sizes}  {outcome}")
    return "\n".join(lines)
