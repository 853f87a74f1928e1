"""Bounds a compiled program that a timing decides, by tracing it again with each timing decided the other way."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from msgspec.structs import replace

from memplan._base.sizes import format_size
from memplan._formats.job import Outcome, Settings
from memplan._formats.trace_properties import properties_of, update_properties
from memplan._reports.report import Report


def bound_outcomes(trace: Callable[[Settings], Report], settings: Settings) -> Report:
    """The report is of the likely program. If the others have another verdict, it is too close to call."""
    report = trace(settings)
    outcomes = properties_of(report._trace).other_outcomes.split()
    if not outcomes:
        return report
    every = [report._data, *(trace(replace(settings, outcome=cast(Outcome, each)))._data for each in outcomes)]
    least, most = (bound(each.peak.reserved for each in every) for bound in (min, max))
    note = (
        "The compiler times some matrix products to choose their kernels, or whether to pad them. This is the likely "
        f"choice; with the others, the run reserves from {format_size(least)} to {format_size(most)}."
    )
    # A replay of the saved trace then allows for the others too.
    update_properties(report._trace, unexplained=most - report._data.peak.reserved)
    report._trace.assumptions = [*report._trace.assumptions, note]
    verdicts = {each.verdict for each in every}
    return report._with(
        verdict="too_close" if len(verdicts) > 1 else report._data.verdict,
        needed=max((each.needed for each in every if each.needed), default=None),
        assumptions=[*report._data.assumptions, note],
    )
