"""Holds a planned run against the unplanned one, on a GPU."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from memplan._job import Job
from memplan._process import Worker
from memplan._settings import Settings
from memplan._sizes import format_size
from memplan.errors import ScriptFailed

Fields = dict[str, Any]
_SCALED_BLOCKS = 2
# Wide enough for 16-bit rounding and for kernels that add in any order. Adam divides by a gradient's own size, so
# rounding shows most in the updates.
_TOLERANCES = {"loss": 0.01, "gradients": 0.05, "updates": 0.35}


def _run(argv: Sequence[str], settings: Settings, plan: Fields, planned: bool, blocks: int = 0) -> Fields:
    with (
        Job.create(settings, argv=list(argv), plan=plan, planned=planned, blocks=blocks) as job,
        Worker("verification", str(job.folder), environment={}) as worker,
    ):
        status = worker.wait(None)
        if not job.findings.exists():
            raise ScriptFailed(f"the script's process ended with status {status}")
        found: Fields = json.loads(job.findings.read_text())
    if "error" in found and not found["out_of_memory"]:
        raise ScriptFailed(f"the {'planned' if planned else 'unplanned'} run failed: {found['error']}")
    return found


def difference(ours: dict[str, list[float]], theirs: dict[str, list[float]]) -> float:
    """The norm of the difference, as a share of the norm. What overflowed in both runs counts as equal."""
    if ours.keys() != theirs.keys() or any(len(ours[name]) != len(theirs[name]) for name in ours):
        return math.inf
    pairs = [
        (a, b)
        for name in ours
        for a, b in zip(ours[name], theirs[name], strict=True)
        if math.isfinite(a) or math.isfinite(b)
    ]
    apart, size = math.hypot(*(a - b for a, b in pairs)), math.hypot(*(b for _, b in pairs))
    return 0.0 if apart == 0 else apart / size if size and math.isfinite(apart) else math.inf


def verify(argv: Sequence[str], settings: Settings, plan: Fields, tell: Callable[[str], None]) -> Fields:
    tell("running with the plan")
    planned = _run(argv, settings, plan, True)
    head = {
        "format": 1,
        "out_of_memory": "error" in planned,
        "predicted_reserved": plan["predicted"].get("peak_reserved", 0),
    }
    if head["out_of_memory"]:
        return head | {"passed": False, "peak_reserved": None, "differences": {}, "assumptions": [planned["error"]]}
    tell("running without it")
    compared, plain, notes = planned, _run(argv, settings, plan, False), []
    if "error" in plain:
        tell("that does not fit; scaling both down")
        notes.append(f"The unplanned run does not fit, so the runs that are compared have {_SCALED_BLOCKS} layers.")
        compared, plain = (_run(argv, settings, plan, with_plan, _SCALED_BLOCKS) for with_plan in (True, False))
        if "error" in compared or "error" in plain:
            raise ScriptFailed("the unplanned run does not fit even when scaled down: verify with a smaller batch")
    if not plain["gradients"]:
        raise ScriptFailed("the script made no gradient, so there is nothing to compare")
    differences = {name: min(difference(compared[name], plain[name]), 1e30) for name in _TOLERANCES}
    passed = all(differences[name] <= most for name, most in _TOLERANCES.items())
    if not passed:
        notes.append(
            "Both runs start from seed 0. A script that draws its own seed or data order differs for that reason."
        )
    return head | {
        "passed": passed,
        "peak_reserved": planned["peak_reserved"],
        "differences": differences,
        "assumptions": notes,
    }


def render(found: Fields) -> str:
    if found["out_of_memory"]:
        return f"FAILED: the planned run ran out of memory. {found['assumptions'][0]}"
    lines = [
        "PASSED: the planned run trains as the unplanned one does." if found["passed"] else "FAILED: the runs differ."
    ]
    lines += [
        f"  {name:11}{f'differ by {share:.2g} of their size' if share else 'identical'}"
        for name, share in found["differences"].items()
    ]
    measured, predicted = (format_size(int(found[key])) for key in ("peak_reserved", "predicted_reserved"))
    lines.append(f"  {'reserved':11}{measured}, predicted {predicted}")
    return "\n".join([*lines, *found["assumptions"]])
