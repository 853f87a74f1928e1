"""Builds the fields of an explanation."""

from __future__ import annotations

import dataclasses
from typing import Any

from memplan import _core
from memplan._explain.causes import Shortage, remedies
from memplan._explain.error_text import read_message
from memplan._gpu_profile import GpuProfile
from memplan._predict import find_growth, located
from memplan._scenarios import scenario_for
from memplan._sizes import format_size

Fields = dict[str, Any]
_FORMAT = 1
_BLOCKS_LISTED = 3
_CARD_GIB = (4, 6, 8, 10, 11, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 144, 180, 192, 288)


def _fields(shortage: Shortage, failed: bool, what_ifs: list[Fields] | None, **details: Any) -> Fields:
    cause = shortage.cause if failed else "leaking" if details.get("growth") else None
    figures = {key: value for key, value in dataclasses.asdict(shortage).items() if key not in ("leaked", "demand")}
    empty: Fields = {"largest_hole": None, "lines": [], "held_open": [], "growth": None, "lower_bound": None}
    head = {"format": _FORMAT, "out_of_memory": failed, "cause": cause}
    return head | figures | empty | details | {"what_ifs": what_ifs or [], "remedies": remedies(cause, what_ifs)}


def explain_text(text: str) -> Fields:
    message = read_message(text)
    place = {
        "step": None,
        "phase": "",
        "op": "",
        "module": "",
        "line": message.line,
        "library_line": message.library_line,
    }
    return _fields(message.shortage, True, None, place=place, assumptions=message.assumptions)


def recorded_limit(trace: _core.Trace) -> tuple[int, bool, list[str]] | None:
    """For a real run that failed: what it could reserve, whether the card set that, and what was assumed."""
    crisis = _core.recorded_crisis(trace)
    if not crisis["failed"] or not crisis["peak_reserved"]:
        return None
    written = trace.properties.get("device_free", "")
    free = int(written) if written.isdecimal() and len(written) < 16 else None
    if free is not None and free < crisis["requested"] + (20 << 20):
        return crisis["reserved"] + free, True, []
    low, high = crisis["peak_reserved"], max(crisis["peak_reserved"], crisis["reserved"] + crisis["requested"])
    note = (
        f"The run failed under a limit that the snapshot does not give, between {format_size(low)} and "
        f"{format_size(high)}. The middle is taken; --budget sets it."
    )
    return (low + high) // 2, False, [note]


def _other_processes(limit: int, gpu: GpuProfile | None, notes: list[str]) -> int:
    if gpu:
        return max(0, gpu.total_memory - gpu.context - gpu.context_margin - limit)
    card = next((size << 30 for size in _CARD_GIB if size << 30 >= limit), 0)
    notes.append(
        "A snapshot does not name its GPU, so other processes are counted against the smallest card that it could "
        "be; --gpu names it."
    )
    # CUDA sees as little as 90% of the size on the box, and the context takes up to 1 GiB.
    return max(0, card * 9 // 10 - (1 << 30) - limit)


def _held_open(trace: _core.Trace, segment: Fields) -> Fields:
    blocks = sorted(segment["blocks"], key=lambda block: -block["size"])
    return {
        "bytes": segment["bytes"],
        "free": segment["bytes"] - sum(block["size"] for block in blocks),
        "block_count": len(blocks),
        "blocks": [
            located(trace, {"bytes": block["bytes"], "site": block["site"]}) for block in blocks[:_BLOCKS_LISTED]
        ],
    }


def explain_trace(trace: _core.Trace, gpu: GpuProfile, gpu_is_known: bool, budget: int | None) -> Fields:
    allocator, notes, others = trace.properties.get("allocator", ""), list(trace.assumptions), 0
    scenario = scenario_for(gpu, allocator, budget)
    limit = min(budget or gpu.total_memory, gpu.total_memory - gpu.context)
    if placement := _core.recorded_placement(trace):
        crisis = _core.recorded_crisis(trace)
        event, failed, requested = crisis["event"], bool(crisis["failed"]), crisis["requested"]
        if budget is None and (found := recorded_limit(trace)):
            limit, card_is_full, assumed = found
            notes += assumed
            others = _other_processes(limit, gpu if gpu_is_known else None, notes) if card_is_full else 0
            scenario = _core.Scenario(allocator, limit, 0, 0, None)
        elif budget is None and not gpu_is_known:
            notes.append(f"A snapshot does not name its GPU, so the limit is that of {gpu.name}; --gpu names it.")
        if failed:
            notes.append("The history ends with the failure, so the rest of the run may need more than is shown.")
    else:
        predicted = _core.predict(trace, scenario)
        failure, limit = predicted["failure"], predicted["limit"]
        event, failed = (failure["moment"] if failure else predicted["peak"])["event"], failure is not None
        requested = failure["requested"] if failure else 0
        placement = _core.place(trace, scenario)[0]

    state = _core.diagnose(trace, placement, event if failed else event + 1)
    growth = find_growth(trace, scenario, event if failed else None)
    reserved = max(state["reserved"], state["allocated"])
    leaked, lower_bound = growth["leaked"] if growth else 0, _core.lower_bound(trace)
    demand = 0 if _core.recorded_placement(trace) else lower_bound
    shortage = Shortage(requested, state["allocated"], reserved, limit, others, leaked, demand)
    return _fields(
        shortage,
        failed,
        _core.what_ifs(trace, scenario),
        place=located(trace, _core.moment(trace, event)),
        largest_hole=state["largest_hole"],
        lines=[located(trace, line) for line in state["lines"]],
        held_open=[_held_open(trace, segment) for segment in state["held_open"]],
        growth=growth,
        lower_bound=lower_bound,
        assumptions=notes,
    )
