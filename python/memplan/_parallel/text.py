"""Layouts as plain text."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from memplan._base.sizes import format_size
from memplan._base.text import bullets, join_lines
from memplan._formats.layouts import Degrees, LayoutData, LayoutsData, Rejection

_SHOWN = 10


def degrees_text(degrees: Degrees) -> str:
    named = degrees.by_name
    if isinstance(degrees, LayoutData):
        named |= {name: value for name, value in (("cp", degrees.cp), ("ep", degrees.ep)) if value > 1}
    return ", ".join(f"{name} {value}" for name, value in named.items())


def _measures(layout: LayoutData) -> str:
    recomputed = sum(stage.recomputed for stage in layout.stages)
    lightened = sum(stage.lightened for stage in layout.stages)
    offloaded = sum(stage.offloaded for stage in layout.stages)
    plans = [plan for stage in layout.stages for plan in stage.plans]
    planned = sum(len(plan.layers) for plan in plans)
    verbs = [verb for verb in ("recompute", "offload") if any(getattr(plan, verb) for plan in plans)]
    measures = (
        (layout.sp, "sequence parallel"),
        (layout.pp == 1 and layout.zero in (1, 2), f"ZeRO-{layout.zero}"),
        (layout.interleave > 1, f"{layout.interleave} chunks a stage"),
        (recomputed, f"recompute {recomputed} layer{'s' * (recomputed > 1)}"),
        (lightened, f"recompute the cheap ops of {lightened} layer{'s' * (lightened > 1)}"),
        (planned, f"{' and '.join(verbs)} parts of {planned} layer{'s' * (planned > 1)}"),
        (offloaded, f"offload {offloaded} input{'s' * (offloaded > 1)}"),
        (layout.output == "chunked", "chunk the loss"),
        (layout.offload_state, "state on the CPU"),
    )
    return ", ".join(text for holds, text in measures if holds)


def _basis(layout: LayoutData) -> str:
    return "traced" if layout.confirmed else "modelled"


def describe(layout: LayoutData) -> str:
    parts = [
        degrees_text(layout),
        f"micro-batches of {layout.micro_batch}",
        *filter(None, [_measures(layout)]),
        f"{format_size(layout.peak_reserved)} ({_basis(layout)})",
        f"{layout.seconds_per_step:.3f} s a step (modelled)",
    ]
    return "; ".join(parts)


def _table(layouts: list[LayoutData]) -> Iterator[str]:
    yield from (
        "",
        f"{'dp':>5}{'shard':>6}{'tp':>4}{'pp':>4}{'cp':>4}{'ep':>4}{'batches':>14}{'reserved':>12}{'':10}{'step':>10}",
    )
    for each in layouts[:_SHOWN]:
        batches = f"{each.micro_batch} x {each.micro_batches} x {each.accumulation}"
        yield (
            f"{each.dp:5}{each.shard:6}{each.tp:4}{each.pp:4}{each.cp:4}{each.ep:4}{batches:>14}"
            f"{format_size(each.peak_reserved):>12} {_basis(each):9}{each.seconds_per_step:8.3f} s  {_measures(each)}"
        ).rstrip()
    if len(layouts) > _SHOWN:
        yield f"  and {len(layouts) - _SHOWN} slower ones, which --json lists"
    yield "  Batches are rows in a micro-batch x micro-batches in the pipeline x accumulation."
    if largest := layouts[0].largest_imbalance:
        limit = "whatever the routing" if largest == layouts[0].ep else f"up to {largest:g} times"
        yield f"  In the first, a rank's experts get {layouts[0].imbalance:g} times an even share. It fits {limit}."
    if layouts[0].pp > 1:
        yield f"  The first has stages of {', '.join(str(stage.layers) for stage in layouts[0].stages)} layers."


def _rejections(rejected: list[Rejection]) -> list[str]:
    by_reason = collections.defaultdict(list)
    for each in rejected:
        by_reason[each.reason].append(each)
    lines = [
        f"{degrees_text(group[0])}{f' and {len(group) - 1} more' if group[1:] else ''}: {reason}."
        for reason, group in by_reason.items()
    ]
    return lines[:_SHOWN] + [f"{len(lines) - _SHOWN} more reasons, which --json lists."] * (len(lines) > _SHOWN)


def render(found: LayoutsData) -> str:
    where = f"{found.gpus} x {found.gpu}, with a batch of {found.batch}"
    if found.layouts:
        verdict = "TOO CLOSE TO CALL" if found.verdict == "too_close" else "FITS"
        lines = [f"{verdict} on {where}: {describe(found.layouts[0])}.", *_table(found.layouts)]
    else:
        lines = [f"NO LAYOUT WORKS on {where}."]
    if found.nearest:
        lines += ["", f"The nearest that works is on {found.nearest.gpus} GPUs: {describe(found.nearest)}."]
    lines += bullets("Why not the others" if found.layouts else "Why not", _rejections(found.rejected))
    return join_lines([*lines, *bullets("Assumptions", found.assumptions)])
