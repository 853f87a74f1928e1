"""What each measure of a plan saves and costs, for the table that is printed with it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from memplan._formats.plan import FALLBACKS, MeasureSummary, PlanData
from memplan._native import _core


def _rewrites(plan: PlanData) -> list[str]:
    """The measures that the survey ran under already."""
    chunked = [
        fallback.summary.format(count=len(modules), rows=max(each.rows for each in modules))
        for fallback in FALLBACKS
        if (modules := fallback.rows_in(plan))
    ]
    chunked += [f"{each.module} with its loss, {each.rows} rows at a time" for each in plan.chunked_losses]
    losses = {each.module for each in plan.chunked_losses}
    compiled = [f"{count} layers"] if (count := len(set(plan.compiled) - losses)) else []
    compiled += ["the loss"] * (not losses.isdisjoint(plan.compiled))
    return [f"{verb} {' and '.join(parts)}" for verb, parts in (("compile", compiled), ("chunk", chunked)) if parts]


def _shares(whole: float, weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [whole * (weight / total if total else 1 / len(weights)) for weight in weights]


def _activations(sections: list[_core.SectionChoice], seconds: float) -> list[MeasureSummary]:
    rows = []
    if recomputing := [each for each in sections if each["recompute"]]:
        size = sum(each["recomputed_bytes"] for each in recomputing)
        cost = sum(each["recompute_seconds"] for each in recomputing)
        rows.append(MeasureSummary(f"recompute activations in {len(recomputing)} layers", size, cost))
    if offloading := [each for each in sections if each["offload"]]:
        size = sum(each["offloaded_bytes"] for each in offloading)
        cost = sum(each["stall_seconds"] for each in offloading)
        rows.append(MeasureSummary(f"offload activations in {len(offloading)} layers", size, cost))
    costs = _shares(seconds, [row.seconds for row in rows])
    return [replace(row, seconds=cost) for row, cost in zip(rows, costs, strict=True)]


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
    copying = max(seconds, 0) if total else 0
    yield MeasureSummary(f"update {len(chunks)} chunks one by one, {how}", freed, seconds - copying)
    # The copies overlap each other, so their time is shared out by size.
    yield from (MeasureSummary(what, size, copying * size / max(total, 1)) for what, size in moved)


def summaries_of(
    plan: PlanData, solution: _core.Solution, untouched: _core.Solution, unplanned_peak: int
) -> list[MeasureSummary]:
    """The plan's rows, and one for each of the solution's measures. They add up to what the plan saves and costs.

    `untouched` is the survey's own program, with nothing recomputed or moved. Measures free memory at different moments
    of the step, so the drop in the peak is shared out among them by the bytes that each frees.
    """
    before = plan.unplanned.seconds_per_step or 0
    recomputing = sum(each["recompute_seconds"] for each in solution["sections"])
    # Recomputation is charged its own time even where it hides copies, which are then charged the rest.
    with_state = min(solution["seconds_with_state_alone"], max(untouched["seconds"], solution["seconds"] - recomputing))
    rows = [
        *_activations(solution["sections"], solution["seconds"] - with_state),
        *_state(solution, with_state - untouched["seconds"]),
    ]
    if rewrites := _rewrites(plan):
        rows.insert(0, MeasureSummary(", and ".join(rewrites), unplanned_peak - untouched["peak"], 0))
    if not rows:
        return plan.measures
    after = plan.predicted.seconds_per_step or 0
    rows[0] = replace(rows[0], seconds=after - before - sum(row.seconds for row in rows[1:]))
    drop = plan.unplanned.peak_reserved - plan.predicted.peak_reserved - sum(row.saves for row in plan.measures)
    savings = list(map(int, _shares(drop, [max(0, row.saves) for row in rows])))
    savings[savings.index(max(savings, key=abs))] += drop - sum(savings)
    return [*plan.measures, *(replace(row, saves=saves) for row, saves in zip(rows, savings, strict=True))]


def uses_of(plan: PlanData, solution: _core.Solution) -> list[str]:
    """The kinds of measure that a point of the curve takes, in few words."""
    sections, chunks = solution["sections"], solution["chunks"]
    kinds = {
        "compiled": plan.compiled,
        "chunked loss": plan.chunked_losses,
        **{fallback.field.replace("_", " "): fallback.rows_in(plan) for fallback in FALLBACKS},
        "update in backward": chunks and solution["in_backward"],
        "recompute": any(each["recompute"] for each in sections),
        "offload": any(each["offload"] for each in sections),
        "state on host": any(each["state_on_host"] or each["gradients_on_host"] for each in chunks),
        "CPU update": any(each["update"] != "gpu" for each in chunks),
        "weights on host": any(each["weights_on_host"] for each in chunks),
    }
    return [name for name, is_used in kinds.items() if is_used]
