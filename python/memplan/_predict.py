"""From a Trace to its Report."""

from __future__ import annotations

from typing import Any

from memplan import _core
from memplan._gpu_profile import GpuProfile
from memplan._gpus import built_in_gpus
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


def _growth(trace: _core.Trace, predicted: dict[str, Any]) -> dict[str, Any] | None:
    if (growth := predicted["growth"]) is None:
        return None
    headroom = max(0, predicted["limit"] - predicted["whole_run"]["allocated"])
    fails_by = predicted["steps"] + headroom // growth["bytes_per_step"] + 1
    return {"bytes_per_step": growth["bytes_per_step"], "fails_by_step": fails_by, **trace.site(growth["site"])}


def build_report(trace: _core.Trace, gpu: GpuProfile, allocator: str, budget: int | None, notes: list[str]) -> Report:
    predicted = _core.predict(trace, allocator, gpu.total_memory, gpu.context, gpu.context_margin, budget)
    peaks, whole_run, failure = predicted["peaks"], predicted["whole_run"], predicted["failure"]

    def located(entry: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entry.items() if key != "site"} | trace.site(entry["site"])

    assumptions = [*notes, *trace.assumptions, *_assumptions(gpu, predicted, budget)]
    if growth := _growth(trace, predicted):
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
        "peak_process": peaks["reserved"] + gpu.context,
        "peak_pinned": predicted["peak_pinned"],
        "retries": peaks["retries"],
        "failure": failure and located(failure.pop("moment") | failure),
        "needed": predicted["needed"],
        "peak": located(predicted["peak"]) | {"allocated": whole_run["allocated"], "reserved": whole_run["reserved"]},
        "breakdown": predicted["categories"] | {"fragmentation": whole_run["reserved"] - whole_run["allocated"]},
        "largest": [located(block) for block in predicted["largest"]],
        "growth": growth,
        "ops": trace.op_counts,
        "assumptions": assumptions,
    }
    return Report(trace, fields)
