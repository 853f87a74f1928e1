"""From a Trace to its Report."""

from __future__ import annotations

import dataclasses
from typing import Any

from memplan import _core
from memplan._explain.causes import Shortage, remedies
from memplan._gpu_profile import GpuProfile
from memplan._gpus import built_in_gpus
from memplan._scenarios import scenario_for
from memplan._sizes import format_size
from memplan.report import Report

_FORMAT = 1


def _assumptions(gpu: GpuProfile, predicted: dict[str, Any], budget: int | None) -> list[str]:
    found = []
    if not gpu.measured:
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
    return found


def located(trace: _core.Trace, entry: dict[str, Any]) -> dict[str, Any]:
    """With the site's fields in place of its number."""
    return {key: value for key, value in entry.items() if key not in ("site", "event")} | trace.site(entry["site"])


def find_growth(trace: _core.Trace, scenario: _core.Scenario, end: int | None = None) -> dict[str, Any] | None:
    growth = _core.find_growth(trace, scenario, end)
    return growth and located(trace, growth)


def _cause(failure: dict[str, Any], limit: int, growth: dict[str, Any] | None, demand: int) -> str:
    figures = failure["requested"], failure["allocated"], failure["reserved"], limit
    return Shortage(*figures, leaked=growth["leaked"] if growth else 0, demand=demand).cause


def _bytes_in(trace: _core.Trace, name: str) -> int:
    written = trace.properties.get(name, "")
    return min(int(written), 1 << 59) if written.isdecimal() and len(written) < 20 else 0


def _beside_nccl(gpu: GpuProfile, trace: _core.Trace) -> GpuProfile:
    context = min(gpu.context + _bytes_in(trace, "nccl"), gpu.total_memory - 2)
    margin = min(gpu.context_margin + _bytes_in(trace, "nccl_margin"), gpu.total_memory - 1 - context)
    return dataclasses.replace(gpu, context=context, context_margin=margin)


def build_report(
    trace: _core.Trace,
    gpu: GpuProfile,
    allocator: str,
    budget: int | None,
    notes: list[str],
    planned: dict[str, Any] | None = None,
) -> Report:
    shared = _beside_nccl(gpu, trace)
    scenario = scenario_for(shared, allocator, budget)
    predicted = _core.predict(trace, scenario)
    peaks, whole_run, failure = predicted["peaks"], predicted["whole_run"], predicted["failure"]
    what_ifs, lower_bound = _core.what_ifs(trace, scenario), _core.lower_bound(trace)
    # A recorded run may have held more than its replay shows.
    if predicted["verdict"] == "fits" and _bytes_in(trace, "unexplained") > max(
        0, predicted["limit"] - peaks["reserved"]
    ):
        predicted |= {"verdict": "too_close", "needed": what_ifs[0]["needed"]}

    assumptions = [*notes, *trace.assumptions, *_assumptions(gpu, predicted, budget)]
    if "cudaMallocAsync" in allocator:
        assumptions.append(
            "The driver's pool is undocumented and depends on timing, so reserved memory is an estimate, seen within "
            "7%. Under this backend a budget caps allocated bytes."
        )
    growth = find_growth(trace, scenario)
    cause = failure and _cause(failure, predicted["limit"], growth, lower_bound)
    if growth and not growth["in_evaluation"]:
        assumptions.append(
            f"Memory still grew by {format_size(growth['bytes_per_step'])} a step when the trace ended, so a longer "
            "run needs more."
        )
    fields = {
        "format": _FORMAT,
        "gpu": gpu.name,
        "allocator": allocator,
        "verdict": predicted["verdict"],
        "out_of_memory": failure is not None,
        "limit": predicted["limit"],
        "steps": predicted["steps"],
        "peak_allocated": peaks["allocated"],
        "peak_reserved": peaks["reserved"],
        "peak_requested": peaks["requested"],
        "peak_process": peaks["reserved"] + shared.context,
        "peak_pinned": predicted["peak_pinned"] + int((planned or {}).get("host_bytes", 0)),
        "seconds_per_step": (planned or {}).get("seconds_per_step", _core.seconds_per_step(trace, gpu) or None),
        "retries": peaks["retries"],
        "failure": failure and located(trace, failure.pop("moment") | failure),
        "needed": predicted["needed"],
        "peak": located(trace, predicted["peak"])
        | {"allocated": whole_run["allocated"], "reserved": whole_run["reserved"]},
        "breakdown": predicted["categories"] | {"fragmentation": whole_run["reserved"] - whole_run["allocated"]},
        "largest": [located(trace, block) for block in predicted["largest"]],
        "growth": growth,
        "cause": cause,
        "lower_bound": lower_bound,
        "what_ifs": what_ifs,
        "remedies": remedies(cause or ("leaking" if growth else None), what_ifs),
        "world_size": 1,
        "rank": 0,
        "ranks": [],
        "ops": trace.op_counts,
        "assumptions": assumptions,
    }
    return Report(trace, scenario, fields)
