"""What a report and an explanation both look for in a trace: leaks, and better settings for the allocator."""

from __future__ import annotations

from memplan._formats.report import Growth, WhatIf
from memplan._native import _core


def find_growth(trace: _core.Trace, scenario: _core.Scenario, end: int | None = None) -> Growth | None:
    """Looks for a leak among the events before `end`, or among them all."""
    found = _core.find_growth(trace, scenario, end)
    if found is None:
        return None
    return Growth(
        bytes_per_step=found["bytes_per_step"],
        in_evaluation=found["in_evaluation"],
        leaked=found["leaked"],
        fails_by_step=found["fails_by_step"],
        **trace.site(found["site"]),
    )


def what_ifs_of(trace: _core.Trace, scenario: _core.Scenario) -> list[WhatIf]:
    """The run under each setting of the allocator. The current one comes first."""
    return [WhatIf(**row) for row in _core.what_ifs(trace, scenario)]
