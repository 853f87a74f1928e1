"""Turns the search's solution, or another planner's choices, into a plan's measures."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from memplan._base.errors import BadInput
from memplan._formats.plan import ChunkPlacement, Location, PlanData, Section, StatePlacement
from memplan._formats.survey import Survey
from memplan._native import _core


def _location(is_on_host: bool) -> Location:
    return "host" if is_on_host else "gpu"


def _state(solution: _core.Solution) -> StatePlacement | None:
    chunks = [
        ChunkPlacement(
            weights=_location(chunk["weights_on_host"]),
            gradients=_location(chunk["gradients_on_host"]),
            state=_location(chunk["state_on_host"]),
            update=chunk["update"],
            parameters=chunk["parameters"],
        )
        for chunk in solution["chunks"]
    ]
    if not chunks:
        return None
    slots = solution["slots"] if any(chunk.weights == "host" for chunk in chunks) else 0
    return StatePlacement(
        update_in_backward=solution["in_backward"],
        fused=solution["fused"],
        chunk_bytes=solution["chunk_bytes"],
        slots=slots,
        prefetch=solution["prefetch"] if slots else 1,
        chunks=chunks,
    )


def with_solution(blank: PlanData, solution: _core.Solution) -> PlanData:
    sections = [
        Section(each["module"], sorted(each["recompute"]), sorted(each["offload"]))
        for each in solution["sections"]
        if each["recompute"] or each["offload"]
    ]
    return replace(blank, sections=sections, state=_state(solution))


def sections_for(choices: Mapping[str, str], survey: Survey) -> list[Section]:
    """`choices` says "keep", "recompute" or "offload" for whole sections, by the module at which each starts."""
    known = list(dict.fromkeys(run.name for run in survey.runs))
    sections = []
    for module, choice in choices.items():
        if module not in known:
            raise BadInput(f"{module!r} is not one of the model's blocks, which are {', '.join(known)}")
        if choice not in ("keep", "recompute", "offload"):
            raise BadInput(f"the choice for {module} is {choice!r}: give 'keep', 'recompute' or 'offload'")
        runs = [run for run in survey.runs if run.name == module]
        ops = {op.key for run in runs for op in run.ops if op.recomputable and choice == "recompute"}
        saved = {value.key for run in runs for value in run.values if value.allocation >= 0 and value.saved}
        sections.append(Section(module, sorted(ops), sorted(saved) if choice == "offload" else []))
    return sections
