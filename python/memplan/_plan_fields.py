"""From the search's solution to a plan's fields, as docs/formats.md lists them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from memplan._settings import Settings
from memplan.errors import BadInput

Fields = dict[str, Any]
FORMAT = 1


def blank_plan(settings: Settings, survey: Fields, allocator: str, cap: int) -> Fields:
    return {
        "format": FORMAT,
        "gpu": settings.gpu.name,
        "budget": settings.budget,
        "cap": cap,
        "allocator": allocator,
        "predicted": {},
        "unplanned": {},
        "measures": [],
        "curve": [],
        "assumptions": [],
        "models": survey["models"],
        "inputs": survey["inputs"],
        "chunked_losses": survey["chunked_losses"],
        "token_chunks": survey["token_chunks"],
        "micro_batches": survey["micro_batches"],
        "segments": [],
        "state": None,
    }


def _chunk(solved: Fields) -> Fields:
    places = {key: "host" if solved[key] else "gpu" for key in ("weights", "gradients", "state")}
    return places | {"update": solved["update"], "parameters": solved["parameters"]}


def with_solution(blank: Fields, solution: Fields) -> Fields:
    segments = [
        {"module": each["module"], "recompute": sorted(each["recompute"]), "offload": sorted(each["offload"])}
        for each in solution["segments"]
        if each["recompute"] or each["offload"]
    ]
    slots = solution["slots"] if any(chunk["weights"] for chunk in solution["chunks"]) else 0
    state = {
        "update_in_backward": solution["in_backward"],
        "fused": solution["fused"],
        "chunk_bytes": solution["chunk_bytes"],
        "slots": slots,
        "prefetch": max(1, slots - 2),
        "chunks": list(map(_chunk, solution["chunks"])),
    }
    return blank | {"segments": segments, "state": state if solution["chunks"] else None}


def segments_for(choices: Mapping[str, str], survey: Fields) -> list[Fields]:
    """From "keep", "recompute" or "offload" for whole blocks."""
    blocks = list(dict.fromkeys(run[0] for run in survey["runs"]))
    segments = []
    for block, choice in choices.items():
        if block not in blocks:
            raise BadInput(f"{block!r} is not one of the model's blocks, which are {', '.join(blocks)}")
        if choice not in ("keep", "recompute", "offload"):
            raise BadInput(f"the choice for {block} is {choice!r}: give 'keep', 'recompute' or 'offload'")
        runs = [run for run in survey["runs"] if run[0] == block]
        ops = {key for run in runs for key, _, _, can_repeat, *_ in run[5] if can_repeat and choice == "recompute"}
        saved = {key for run in runs for key, allocation, _, is_saved, *_ in run[6] if allocation >= 0 and is_saved}
        segments.append(
            {"module": block, "recompute": sorted(ops), "offload": sorted(saved) if choice == "offload" else []}
        )
    return segments


def curve_point(solution: Fields, overhead: int) -> Fields:
    return {"peak_reserved": solution["peak"] + overhead, "seconds_per_step": solution["seconds"]}


def measures_of(
    plan: Fields, allocator_saving: int | None, unplanned_peak: int, solution: Fields | None, untouched: Fields | None
) -> list[Fields]:
    """Savings are of what is held at some time in the step, so they need not add up to the drop in the peak."""
    rows = [] if allocator_saving is None else [(f"allocator {plan['allocator']}", allocator_saving, 0.0)]
    if solution and untouched:
        chunked = [f"{len(plan['token_chunks'])} token-wise blocks"] if plan["token_chunks"] else []
        if split := plan["micro_batches"]:
            chunked.append(f"the batch of {len(split)} blocks, {max(each['rows'] for each in split)} rows at a time")
        chunked += [f"{each['module']} with its loss, {each['rows']} rows at a time" for each in plan["chunked_losses"]]
        if chunked:
            rows.append(
                (
                    f"chunk {' and '.join(chunked)}",
                    unplanned_peak - untouched["peak"],
                    untouched["seconds"] - plan["unplanned"]["seconds_per_step"],
                )
            )
        for verb, size, time in (
            ("recompute", "recomputed_bytes", "recompute_seconds"),
            ("offload", "offloaded_bytes", "stall_seconds"),
        ):
            if using := [each for each in solution["segments"] if each[verb]]:
                rows.append(
                    (
                        f"{verb} activations in {len(using)} blocks",
                        sum(each[size] for each in using),
                        sum(each[time] for each in using),
                    )
                )
        rows += _state_measures(solution, solution["seconds_with_state_alone"] - untouched["seconds"])
    return [{"what": what, "saves": saves, "seconds": seconds} for what, saves, seconds in rows]


def _state_measures(solution: Fields, seconds: float) -> list[tuple[str, int, float]]:
    chunks = solution["chunks"]
    if not chunks:
        return []
    how = ("fused, " if solution["fused"] else "") + (
        "during the backward pass" if solution["in_backward"] else "in step()"
    )
    freed = sum(chunk["gradient_bytes"] for chunk in chunks) if solution["in_backward"] else 0
    moved = [
        (f"keep the {what} of {len(using)} chunks on the host{note}", sum(chunk[size] for chunk in using))
        for what, note, size, using in (
            ("weights", "", "weight_bytes", [c for c in chunks if c["weights"]]),
            ("gradients", "", "gradient_bytes", [c for c in chunks if c["gradients"] and not solution["in_backward"]]),
            ("optimizer state", "", "state_bytes", [c for c in chunks if c["state"] and c["update"] == "gpu"]),
            ("optimizer state", ", and update there", "state_bytes", [c for c in chunks if c["update"] == "cpu"]),
            (
                "optimizer state",
                ", and update there during the next forward pass",
                "state_bytes",
                [c for c in chunks if c["update"] == "cpu_overlapped"],
            ),
        )
        if using
    ]
    # Copies overlap, so their time is shared out by size.
    total = sum(size for _, size in moved)
    rows = [(what, size, seconds * size / max(total, 1)) for what, size in moved]
    return [(f"update {len(chunks)} chunks one by one, {how}", freed, 0.0 if total else seconds), *rows]
