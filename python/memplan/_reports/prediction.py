"""Replays a trace, and builds its Report."""

from __future__ import annotations

import statistics

from memplan._base.sizes import format_size
from memplan._formats.gpu_profile import GpuProfile
from memplan._formats.plan import PlannedOutcome
from memplan._formats.report import Cause, Failure, Growth, LiveTensor, Peak, ReportData
from memplan._formats.trace_properties import RunSummary, properties_of
from memplan._gpus.catalog import built_in_gpus
from memplan._gpus.derived import is_derived
from memplan._native import _core
from memplan._reports.causes import Shortage, remedies
from memplan._reports.findings import find_growth, what_ifs_of
from memplan._reports.report import Report
from memplan._reports.scenarios import beside_nccl, scenario_for
from memplan._reports.whole_run import correct, not_reached


def _assumptions(
    gpu: GpuProfile, predicted: _core.Prediction, allocator: str, budget: int | None, growth: Growth | None
) -> list[str]:
    found = []
    if is_derived(gpu):
        found.append(
            f"The {gpu.name} profile is derived from its compute capability and size, with the context and the rates "
            "of a similar card; `memplan calibrate` measures the card itself."
        )
    elif not gpu.measured:
        found.append(
            f"The {gpu.name} profile is unmeasured: its memory is from published figures and its context is an "
            f"estimate, together within {format_size(gpu.context_margin)}."
        )
    elif gpu not in built_in_gpus():
        found.append(f"The {gpu.name} profile is the one that `memplan calibrate` left in the cache.")
    if budget is not None and budget > gpu.total_memory - gpu.context:
        found.append(f"The budget is more than {gpu.name} can give, so the card sets the limit.")
    if predicted["workspaces_declined"]:
        found.append(
            f"{predicted['workspaces_declined']} cuDNN workspaces did not fit; those calls are taken to fall back "
            "to slower algorithms that need none."
        )
    if "cudaMallocAsync" in allocator:
        found.append(
            "The driver's pool is undocumented and depends on timing, so reserved memory is an estimate, seen within "
            "7%. Under this backend a budget caps allocated bytes."
        )
    if growth and not growth.in_evaluation:
        found.append(
            f"Memory still grew by {format_size(growth.bytes_per_step)} a step when the trace ended, so a longer "
            "run needs more."
        )
    return found


def _failure(trace: _core.Trace, predicted: _core.Prediction) -> Failure | None:
    if (failed := predicted["failure"]) is None:
        return None
    return Failure(
        step=failed["step"],
        requested=failed["requested"],
        tried_to_allocate=failed["tried_to_allocate"],
        allocated=failed["allocated"],
        reserved=failed["reserved"],
        **trace.site(failed["site"]),
    )


def _largest(trace: _core.Trace, predicted: _core.Prediction) -> list[LiveTensor]:
    return [
        LiveTensor(
            bytes=row["bytes"],
            category=row["category"],
            shape=row["shape"],
            name=row["name"],
            **trace.site(row["site"]),
        )
        for row in predicted["largest"]
    ]


def _cause(failure: Failure, limit: int, growth: Growth | None, demand: int) -> Cause:
    leaked = growth.leaked if growth else 0
    return Shortage(failure.requested, failure.allocated, failure.reserved, limit, leaked=leaked, demand=demand).cause


def build_report(
    trace: _core.Trace,
    gpu: GpuProfile,
    allocator: str,
    budget: int | None,
    notes: list[str],
    planned: PlannedOutcome | None = None,
) -> Report:
    """`planned` adds what a plan's trace cannot show: its memory on the host, and its step time."""
    properties, planned = properties_of(trace), planned or PlannedOutcome()
    shared = beside_nccl(gpu, properties)
    scenario = scenario_for(shared, allocator, budget)
    predicted = _core.predict(trace, scenario)
    run = properties.run or RunSummary()
    is_same_scenario = (run.gpu, run.budget, run.allocator) == (gpu.name, budget, allocator)
    notes = [*notes, *correct(predicted, run, is_same_scenario)]
    peaks, whole_run, peak = predicted["peaks"], predicted["whole_run"], predicted["peak"]
    what_ifs, lower_bound = what_ifs_of(trace, scenario), _core.lower_bound(trace)
    verdict, needed = predicted["verdict"], predicted["needed"]
    # A recorded run may have held more than its replay shows.
    if verdict == "fits" and properties.unexplained > max(0, predicted["limit"] - peaks["reserved"]):
        verdict, needed = "too_close", what_ifs[0].needed
    failure, growth = _failure(trace, predicted), find_growth(trace, scenario)
    cause = _cause(failure, predicted["limit"], growth, lower_bound) if failure else None
    data = ReportData(
        gpu=gpu.name,
        allocator=allocator,
        verdict=verdict,
        out_of_memory=failure is not None,
        limit=predicted["limit"],
        steps=predicted["steps"],
        peak_allocated=peaks["allocated"],
        peak_reserved=peaks["reserved"],
        peak_requested=peaks["requested"],
        peak_process=peaks["reserved"] + shared.context,
        peak_pinned=predicted["peak_pinned"] + planned.host_bytes,
        peak_paged=properties.paged,
        peak_host=run.peak_host,
        total_steps=run.total_steps,
        not_reached=not_reached(run),
        phases=run.phases if is_same_scenario and not planned.seconds_per_step else [],
        caught_out_of_memory=run.caught_shortages,
        seconds_per_step=planned.seconds_per_step
        or (None if run.has_repeats else statistics.fmean(_core.step_seconds(trace, gpu) or [0]) or None),
        retries=peaks["retries"],
        failure=failure,
        needed=needed,
        peak=Peak(
            step=peak["step"],
            allocated=whole_run["allocated"],
            reserved=whole_run["reserved"],
            **trace.site(peak["site"]),
        ),
        breakdown=predicted["categories"] | {"fragmentation": whole_run["reserved"] - whole_run["allocated"]},
        largest=_largest(trace, predicted),
        growth=growth,
        cause=cause,
        lower_bound=lower_bound,
        what_ifs=what_ifs,
        remedies=remedies(cause or ("leaking" if growth else None), what_ifs),
        ops=trace.op_counts,
        eager_because=properties.eager_because,
        adapters=properties.adapters,
        assumptions=[*notes, *trace.assumptions, *_assumptions(gpu, predicted, allocator, budget, growth)],
    )
    return Report(trace, scenario, data)
