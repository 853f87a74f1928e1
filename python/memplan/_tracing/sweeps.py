"""Traces a config several times: on several GPUs, or at several sizes."""

from __future__ import annotations

from msgspec.structs import asdict, replace

from memplan._formats.common import VERDICTS, Verdict
from memplan._formats.job import ConfigModel, Settings
from memplan._formats.report import MaximumReport, ReportData, Sweep
from memplan._gpus.catalog import known_gpus
from memplan._native import _core
from memplan._reports.estimates import Estimate, Estimates
from memplan._reports.report import Report
from memplan._reports.scenarios import scenario_for
from memplan._tracing.configs import positions_of, trace_config
from memplan._tracing.largest import find_largest
from memplan._tracing.traced import Traced

_MOST_ROWS = 1 << 20
_MOST_TOKENS = 1 << 24


def gpu_names(text: str | None) -> list[str | None]:
    """Reads `--gpu`: one name, several with commas between them, or `all`. None stands for the default GPU."""
    if text is None:
        return [None]
    return [gpu.name for gpu in known_gpus()] if text.lower() == "all" else [name.strip() for name in text.split(",")]


def sweep_of(reports: list[ReportData]) -> Sweep:
    return Sweep(
        verdict=min((report.verdict for report in reports), key=VERDICTS.index),
        reports=reports,
        assumptions=list(dict.fromkeys(note for report in reports for note in report.assumptions)),
    )


def largest(model: ConfigModel, settings: Settings, batch: int | None, length: int | None, multiple: int) -> Report:
    """Searches the multiples of whichever size is None. The report is of the answer, or of the least if none fits."""
    positions = positions_of(model) if length is None else None
    most = (positions or (_MOST_TOKENS if length is None else _MOST_ROWS)) // multiple
    seen: dict[int, tuple[Traced, Verdict]] = {}

    def probe(count: int) -> tuple[bool, float]:
        traced = trace_config(model, settings, batch or count * multiple, length or count * multiple)
        predicted = _core.predict(traced.trace, scenario_for(settings.gpu, traced.allocator, settings.budget))
        seen[count] = traced, predicted["verdict"]
        # Activations and temporaries grow with the size, so the room that is left says how far it can go.
        whole = next(iter(Estimates(traced.trace, None).modules.values()), Estimate())
        growing = max(1, whole.saved_bytes + whole.temporary_bytes)
        held = predicted["needed"] or _core.lower_bound(traced.trace)
        return predicted["verdict"] == "fits", count * (1 + (predicted["limit"] - held) / growing)

    count = find_largest(probe, max(1, most))
    report, size = seen[max(1, count)][0].report(settings), count * multiple
    following = seen[count + 1][1] if count + 1 in seen else None
    notes = [] if following else [f"The search stops at {size:,}" + (", the config's positions." if positions else ".")]
    answer = MaximumReport(
        **asdict(replace(report._data, assumptions=[*notes, *report.assumptions])),
        maximum=size,
        batch=batch or size,
        seq=length or size,
        next=size + multiple,
        next_verdict=following,
    )
    return Report(report._trace, report._scenario, answer)
