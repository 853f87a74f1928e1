"""Layouts as plain text."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from memplan._files import printable
from memplan._report_text import Fields, bullets
from memplan._sizes import format_size

_SHOWN = 10


def degrees_text(layout: Fields) -> str:
    return f"dp {layout['dp']}, shard {layout['shard']}, tp {layout['tp']}, pp {layout['pp']}"


def _measures(layout: Fields) -> str:
    keys = ("recomputed", "offloaded", "lightened")
    recomputed, offloaded, lightened = (sum(stage[key] for stage in layout["stages"]) for key in keys)
    measures = {
        f"recompute {recomputed} layers": recomputed,
        f"recompute the cheap ops of {lightened} layers": lightened,
        f"offload {offloaded} inputs": offloaded,
        "chunk the loss": layout["output"] == "chunked",
        "state on the CPU": layout["offload_state"],
    }
    return ", ".join(text for text, holds in measures.items() if holds)


def _batches(layout: Fields) -> str:
    return f"{layout['micro_batch']} x {layout['micro_batches']} x {layout['accumulation']}"


def describe(layout: Fields) -> str:
    parts = [
        degrees_text(layout),
        f"micro-batches of {layout['micro_batch']}",
        *filter(None, [_measures(layout)]),
        f"{format_size(layout['peak_reserved'])} ({'traced' if layout['confirmed'] else 'modelled'})",
        f"{layout['seconds_per_step']:.3f} s a step (modelled)",
    ]
    return "; ".join(parts)


def _table(layouts: list[Fields]) -> Iterator[str]:
    yield from ("", f"{'dp':>5}{'shard':>6}{'tp':>4}{'pp':>4}{'batches':>14}{'reserved':>12}{'':10}{'step':>10}")
    for each in layouts[:_SHOWN]:
        yield (
            f"{each['dp']:5}{each['shard']:6}{each['tp']:4}{each['pp']:4}{_batches(each):>14}"
            f"{format_size(each['peak_reserved']):>12} {'traced' if each['confirmed'] else 'modelled':9}"
            f"{each['seconds_per_step']:8.3f} s  {_measures(each)}"
        ).rstrip()
    if len(layouts) > _SHOWN:
        yield f"  and {len(layouts) - _SHOWN} slower ones, which --json lists"
    yield "  Batches are rows in a micro-batch x micro-batches in the pipeline x accumulation."
    if layouts[0]["pp"] > 1:
        yield f"  The first has stages of {', '.join(str(stage['layers']) for stage in layouts[0]['stages'])} layers."


def _rejections(rejected: list[Fields]) -> list[str]:
    by_reason = collections.defaultdict(list)
    for each in rejected:
        by_reason[each["reason"]].append(each)
    lines = [
        f"{degrees_text(group[0])}{f' and {len(group) - 1} more' if group[1:] else ''}: {reason}."
        for reason, group in by_reason.items()
    ]
    return lines[:_SHOWN] + [f"{len(lines) - _SHOWN} more reasons, which --json lists."] * (len(lines) > _SHOWN)


def render(found: Fields) -> str:
    where = f"{found['gpus']} x {found['gpu']}, with a batch of {found['batch']}"
    if found["layouts"]:
        verdict = "TOO CLOSE TO CALL" if found.get("verdict") == "too_close" else "FITS"
        lines = [f"{verdict} on {where}: {describe(found['layouts'][0])}.", *_table(found["layouts"])]
    else:
        lines = [f"NO LAYOUT WORKS on {where}."]
    if nearest := found["nearest"]:
        gpus = nearest["dp"] * nearest["shard"] * nearest["tp"] * nearest["pp"]
        lines += ["", f"The nearest that works is on {gpus} GPUs: {describe(nearest)}."]
    lines += bullets("Why not" if not found["layouts"] else "Why not the others", _rejections(found["rejected"]))
    return "\n".join(map(printable, [*lines, *bullets("Assumptions", found["assumptions"])]))
