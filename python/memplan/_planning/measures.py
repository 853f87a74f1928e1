"""The kinds of measure that a failed proof can rule out, one at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from memplan._formats.plan import PlanData
from memplan._formats.survey import Survey


@dataclasses.dataclass(frozen=True)
class Measure:
    name: str  # as the subject of a sentence
    remove_from: Callable[[PlanData], PlanData]
    forbid_in: Callable[[Survey], Survey]


def _with_state(plan: PlanData, **changes: Any) -> PlanData:
    return replace(plan, state=replace(plan.state, **changes)) if plan.state else plan


def _with_chunks(plan: PlanData, **changes: Any) -> PlanData:
    return _with_state(plan, chunks=[replace(each, **changes) for each in plan.state.chunks]) if plan.state else plan


def _with_sections(plan: PlanData, **changes: Any) -> PlanData:
    sections = [replace(each, **changes) for each in plan.sections]
    return replace(plan, sections=[each for each in sections if each.recompute or each.offload])


def _without_paging(survey: Survey) -> Survey:
    return replace(survey, parameters=[replace(each, pageable=False) for each in survey.parameters])


def _without_recomputation(survey: Survey) -> Survey:
    runs = [replace(run, ops=[replace(op, recomputable=False) for op in run.ops]) for run in survey.runs]
    return replace(survey, runs=runs)


# A plan stays valid as these are removed from it in this order.
MEASURES = (
    Measure(
        "Updating during the backward pass",
        functools.partial(_with_state, update_in_backward=False),
        lambda survey: replace(survey, steady_schedule=False),
    ),
    Measure(
        "Updating on the CPU",
        functools.partial(_with_chunks, update="gpu"),
        lambda survey: replace(survey, may_update_on_cpu=False),
    ),
    Measure(
        "Keeping gradients or optimizer state on the host",
        functools.partial(_with_chunks, gradients="gpu", state="gpu"),
        lambda survey: replace(survey, may_stream_state=False),
    ),
    Measure("Keeping weights on the host", functools.partial(_with_chunks, weights="gpu"), _without_paging),
    Measure(
        "Updating the model in parts",
        lambda plan: replace(plan, state=None),
        lambda survey: replace(survey, updates_separately=False),
    ),
    Measure(
        "Offloading activations",
        functools.partial(_with_sections, offload=[]),
        lambda survey: replace(survey, may_offload=False),
    ),
    Measure("Recomputing activations", functools.partial(_with_sections, recompute=[]), _without_recomputation),
)
