"""One run, replayed for a picture."""

from __future__ import annotations

import dataclasses

from memplan._native import _core


@dataclasses.dataclass(frozen=True)
class Run:
    trace: _core.Trace
    scenario: _core.Scenario  # with no limit if it fails, so that all of it is shown
    limit: int

    def chronicle(self) -> _core.Chronicle:
        return _core.chronicle(self.trace, self.scenario)

    def segments_at_peak(self) -> list[_core.Segment]:
        peak = _core.predict(self.trace, self.scenario)["peak"]["event"]
        return _core.segments_at(self.trace, _core.place(self.trace, self.scenario)[0], peak + 1)
