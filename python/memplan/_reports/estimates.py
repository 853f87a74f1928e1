"""What each module and op of a step costs, for planners other than ours."""

from __future__ import annotations

import dataclasses
import functools

from memplan._native import _core


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What a module costs in one step. docs/api.md describes each field."""

    parameter_bytes: int = 0
    saved_bytes: int = 0
    temporary_bytes: int = 0
    workspace_bytes: int = 0
    flops: int = 0
    kernels: int = 0
    seconds: float = 0
    forward_seconds: float = 0


@dataclasses.dataclass(frozen=True)
class OpEstimate(Estimate):
    op: str = ""
    module: str = ""
    phase: str = ""


class Estimates:
    """What `Report.estimates` returns."""

    def __init__(self, trace: _core.Trace, step: int | None) -> None:
        self._trace, self._step = trace, step
        found = _core.estimate(trace, step)
        self.modules: dict[str, Estimate] = {name: Estimate(**each) for name, each in found["modules"].items()}
        self.update = Estimate(**found["update"])
        self.parameter_order: list[tuple[str, int]] = found["parameter_order"]

    @functools.cached_property
    def ops(self) -> list[OpEstimate]:
        located = ((self._trace.site(site), each) for site, each in _core.estimate_ops(self._trace, self._step))
        return [OpEstimate(**each, op=site["op"], module=site["module"], phase=site["phase"]) for site, each in located]
