"""What each measure of a plan saves and costs, for the table that is printed with it.

A saving is of memory that is held at some time in the step, so the savings need not add up to the drop in the peak.
"""

from __future__ import annotations

from collections.abc import Iterator

from memplan._formats.plan import FALLBACKS, MeasureSummary, PlanData
from memplan._native import _core


def _tiling(plan: PlanData, untouched: _core.Solution, unplanned_peak: int) -> Iterator[MeasureSummary]:
    """The survey runs under these measures already, so together they get what it differs by from the plain trace."""
    parts = [
        fallback.summary.format(count=len(modules), rows=max(each.rows for each in modules))
        for fallback in FALLBACKS
        if (modules := fallback.rows_in(plan))
    ]
    parts += [f"{each.module} with its loss, {each.rows} rows at a time" for each in plan.chunked_losses]
    if parts:
        seconds = untouched["seconds"] - (plan.unplanned.seconds_per_step or 0)
        yield MeasureSummary(f"chunk {' and '.join(parts)}", unplanned_peak - untouched["peak"], seconds)


def _activations(sections: list[_core.SectionChoice]) -> Iterator[MeasureSummary]:
    if recomputing := [each for each in sections if each["recompute"]]:
        yield MeasureSummary(
            f"recompute activations in {len(recomputing)} blocks",
            sum(each["recomputed_bytes"] for each in recomputing),
            sum(each["recompute_seconds"] for each in recomputing),
        )
    if offloading := [each for each in sections if each["offload"]]:
        yield MeasureSummary(
            f"offload activations in {len(offloading)} blocks",
            sum(each["offloaded_bytes"] for each in offloading),
            sum(each["stall_seconds"] for each in offloading),
        )


def _moved_to_host(solution: _core.Solution) -> list[tuple[str, int]]:
    chunks, keeps_gradients = solution["chunks"], not solution["in_backward"]

    def state_updated_on(updater: str) -> list[int]:
        return [c["state_bytes"] for c in chunks if c["update"] == updater and (c["state_on_host"] or updater != "gpu")]

    kinds = (
        ("weights", "", [c["weight_bytes"] for c in chunks if c["weights_on_host"]]),
        ("gradients", "", [c["gradient_bytes"] for c in chunks if c["gradients_on_host"] and keeps_gradients]),
        ("optimizer state", "", state_updated_on("gpu")),
        ("optimizer state", ", and update there", state_updated_on("cpu")),
        ("optimizer state", ", and update there during the next forward pass", state_updated_on("cpu_overlapped")),
    )
    return [
        (f"keep the {what} of {len(sizes)} chunks on the host{note}", sum(sizes))
        for what, note, sizes in kinds
        if sizes
    ]


def _state(solution: _core.Solution, seconds: float) -> Iterator[MeasureSummary]:
    if not (chunks := solution["chunks"]):
        return
    when = "during the backward pass" if solution["in_backward"] else "in step()"
    freed = sum(chunk["gradient_bytes"] for chunk in chunks) if solution["in_backward"] else 0
    moved = _moved_to_host(solution)
    total = sum(size for _, size in moved)
    how = f"fused, {when}" if solution["fused"] else when
    yield MeasureSummary(f"update {len(chunks)} chunks one by one, {how}", freed, 0.0 if total else seconds)
    # The copies overlap each other, so their time is shared out by size.
    yield from (MeasureSummary(what, size, seconds * size / max(total, 1)) for what, size in moved)


def summaries_of(
    plan: PlanData, solution: _core.Solution, untouched: _core.Solution, unplanned_peak: int
) -> list[MeasureSummary]:
    """`untouched` is the survey's own program, with nothing recomputed or moved."""
    return [
        *_tiling(plan, untouched, unplanned_peak),
        *_activations(solution["sections"]),
        *_state(solution, solution["seconds_with_state_alone"] - untouched["seconds"]),
    ]
