"""One run, replayed for a picture."""

from __future__ import annotations

import dataclasses
from typing import Any

from memplan import _core


@dataclasses.dataclass(frozen=True)
class Run:
    trace: _core.Trace
    scenario: _core.Scenario  # with no limit if it fails, so that all of it is shown
    limit: int

    def chronicle(self) -> dict[str, Any]:
        """`blocks` has rows of begin, end, size, category, site, shape and name; `ops` of event, site and time."""
        return _core.chronicle(self.trace, self.scenario)

    def segments_at_peak(self) -> list[dict[str, Any]]:
        peak = _core.predict(self.trace, self.scenario)["peak"]["event"]
        return _core.segments_at(self.trace, _core.place(self.trace, self.scenario)[0], peak + 1)
