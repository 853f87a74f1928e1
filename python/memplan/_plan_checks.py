"""Checks a plan: its form, and that it is sound for the program. Nothing here is shared with the search."""

from __future__ import annotations

import collections
from typing import Any

from memplan import _core
from memplan._forms import NUMBER, SIZE, require_form
from memplan._plan_fields import FORMAT, Fields
from memplan.errors import BadInput, MemplanError

_PLACE = ("gpu", "host")
_ROWS = [{"module": str, "rows": range(1, 1 << 40)}]
_CHUNK = {
    "weights": _PLACE,
    "gradients": _PLACE,
    "state": _PLACE,
    "update": ("gpu", "cpu", "cpu_overlapped"),
    "parameters": [str],
}
_STATE = {
    "update_in_backward": bool,
    "fused": bool,
    "chunk_bytes": range(512, 1 << 44, 512),
    "slots": range(1 << 16),
    "prefetch": range(1 << 16),
    "chunks": [_CHUNK],
}
_FORM = {
    "gpu": str,
    "budget": (None, SIZE),
    "cap": (None, range(1, 1 << 60)),
    "allocator": str,
    "predicted": {str: NUMBER},
    "unplanned": {str: NUMBER},
    "measures": [{"what": str, "saves": int, "seconds": NUMBER}],
    "curve": [{"peak_reserved": int, "seconds_per_step": NUMBER}],
    "assumptions": [str],
    "models": [{"name": str, "signature": str}],
    "inputs": {str: {str: {str: [SIZE]}}},
    "chunked_losses": _ROWS,
    "token_chunks": _ROWS,
    "micro_batches": _ROWS,
    "segments": [{"module": str, "recompute": [str], "offload": [str]}],
    "state": (None, _STATE),
}


def check_form(plan: Any) -> None:
    if not isinstance(plan, dict) or "format" not in plan or "segments" not in plan:
        raise BadInput("it is not a memplan plan")
    if plan["format"] != FORMAT:
        raise BadInput("it has a format that this release does not know: upgrade memplan")
    require_form(plan, _FORM, "plan")
    _core.check_allocator(ascii(plan["allocator"])[1:-1])
    if state := plan["state"]:
        counts = collections.Counter(name for chunk in state["chunks"] for name in chunk["parameters"])
        if twice := [name for name, count in counts.items() if count > 1]:
            raise BadInput(f"the parameter {twice[0]!r} is in two chunks")
        if state["slots"] < 2 and any(chunk["weights"] == "host" for chunk in state["chunks"]):
            raise BadInput("weights on the host need two slots or more")
        overlapped = [chunk for chunk in state["chunks"] if chunk["update"] == "cpu_overlapped"]
        if any(state["update_in_backward"] or chunk["weights"] != "host" for chunk in overlapped):
            raise BadInput("an update can overlap the next forward pass only from step(), with weights on the host")


def _segment_faults(segment: Fields, runs: list[list[Any]]) -> list[str]:
    repeatable = {key for run in runs for key, _, _, can_repeat, *_ in run[5] if can_repeat}
    activations = {key for run in runs for key, allocation, *_ in run[6] if allocation >= 0}
    faults = [f"{key} cannot be recomputed" for key in segment["recompute"] if key not in repeatable]
    return faults + [f"{key} is no activation" for key in segment["offload"] if key not in activations]


def check_against_survey(plan: Fields, survey: Fields, leaves_gradients_alone: bool) -> None:
    check_form(plan)
    runs = collections.defaultdict(list)
    for run in survey["runs"]:
        runs[run[0]].append(run)
    faults = [
        f"{each['module']}: {fault}"
        for each in plan["segments"]
        for fault in _segment_faults(each, runs[each["module"]])
    ]
    if state := plan["state"]:
        separable, steady = survey["optimizers"][:2]
        paged_bytes = {
            name: -(-size // 512) * 512 * pageable for name, _, _, size, _, pageable, *_ in survey["parameters"]
        }
        if not separable:
            faults.append("the optimizer cannot be stepped in parts")
        if state["update_in_backward"] and not (steady and leaves_gradients_alone):
            faults.append("the script needs its gradients after the backward pass")
        if {name for chunk in state["chunks"] for name in chunk["parameters"]} != paged_bytes.keys():
            faults.append("the chunks do not hold exactly the model's parameters")
        elif any(
            c["weights"] == "host" and sum(map(paged_bytes.__getitem__, c["parameters"])) > state["chunk_bytes"]
            for c in state["chunks"]
        ):
            faults.append("a chunk is larger than a slot")
    if faults:
        raise MemplanError(f"the plan is not sound: {'; '.join(faults[:5])}")
