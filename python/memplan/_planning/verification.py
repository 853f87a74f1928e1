"""`memplan verify`: compares a few real steps under a plan with the same steps without it."""

from __future__ import annotations

import math
from collections.abc import Callable

from memplan._base.errors import ScriptFailed
from memplan._base.processes import Child, decode_message
from memplan._base.sizes import format_size
from memplan._formats.job import RunFailed, Samples, ScriptProgram, VerificationJob
from memplan._formats.job_folder import JobFolder
from memplan._formats.messages import Role
from memplan._formats.plan import PlanData, Verification
from memplan._tracing.changes import read_changes
from memplan._tracing.downloads import share_downloads

_SCALED_LAYERS = 2
# These allow for 16-bit rounding, and for kernels that add in any order. The updates get the most room: Adam divides
# each gradient by its own size, which magnifies the rounding of small ones.
_TOLERANCES = {"loss": 0.01, "gradients": 0.05, "updates": 0.35}


def _run(job: VerificationJob, tell: Callable[[str], None]) -> Samples | RunFailed:
    """A run that fails for any reason but memory raises."""
    with JobFolder.create(job) as folder, Child(Role.VERIFIER, str(folder.path), environment={}) as worker:
        status = worker.wait(None)
        share_downloads(folder, read_changes(folder), tell)
        if not folder.findings.exists():
            raise ScriptFailed(f"the script's process ended with status {status}")
        found: Samples | RunFailed = decode_message(folder.findings.read_bytes(), Samples | RunFailed)
    if isinstance(found, RunFailed) and not found.out_of_memory:
        raise ScriptFailed(f"the {'planned' if job.is_planned else 'unplanned'} run failed: {found.message}")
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


def _differences(planned: Samples, plain: Samples) -> dict[str, float]:
    found = {
        "loss": difference({"": planned.losses}, {"": plain.losses}),
        "gradients": difference(planned.gradients, plain.gradients),
        "updates": difference(planned.updates, plain.updates),
    }
    # JSON has no infinity.
    return {name: min(share, 1e30) for name, share in found.items()}


def verify(program: ScriptProgram, plan: PlanData, steps: int, tell: Callable[[str], None]) -> Verification:
    def run(is_planned: bool, layers: int | None = None) -> Samples | RunFailed:
        job = VerificationJob(program=program, plan=plan, is_planned=is_planned, steps=steps, layers=layers)
        return _run(job, tell)

    tell("running with the plan")
    whole, predicted = run(True), plan.predicted.peak_reserved
    if isinstance(whole, RunFailed):
        return Verification(
            passed=False,
            out_of_memory=True,
            peak_reserved=None,
            predicted_reserved=predicted,
            differences={},
            assumptions=[whole.message],
        )
    tell("running without it")
    planned: Samples | RunFailed = whole
    plain, notes = run(False), []
    if isinstance(plain, RunFailed):
        tell("that does not fit; scaling both down")
        notes.append(f"The unplanned run does not fit, so the runs that are compared have {_SCALED_LAYERS} layers.")
        planned, plain = run(True, _SCALED_LAYERS), run(False, _SCALED_LAYERS)
    if isinstance(planned, RunFailed) or isinstance(plain, RunFailed):
        raise ScriptFailed("the unplanned run does not fit even when scaled down: verify with a smaller batch")
    if not plain.gradients:
        raise ScriptFailed("the script made no gradient, so there is nothing to compare")
    differences = _differences(planned, plain)
    passed = all(differences[name] <= most for name, most in _TOLERANCES.items())
    if not passed:
        notes.append(
            "Both runs start from seed 0. A script that draws its own seed or data order differs for that reason."
        )
    return Verification(
        passed=passed,
        out_of_memory=False,
        peak_reserved=whole.peak_reserved,
        predicted_reserved=predicted,
        differences=differences,
        assumptions=notes,
    )


def render(found: Verification) -> str:
    if found.out_of_memory:
        return " ".join(["FAILED: the planned run ran out of memory.", *found.assumptions])
    lines = [
        "PASSED: the planned run trains as the unplanned one does." if found.passed else "FAILED: the runs differ."
    ]
    lines += [
        f"  {name:11}{f'differ by {share:.2g} of their size' if share else 'identical'}"
        for name, share in found.differences.items()
    ]
    measured, predicted = format_size(found.peak_reserved or 0), format_size(found.predicted_reserved)
    lines.append(f"  {'reserved':11}{measured}, predicted {predicted}")
    return "\n".join([*lines, *found.assumptions])
