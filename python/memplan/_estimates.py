"""What each module and op of a step costs, for planners other than ours."""

from __future__ import annotations

import dataclasses
import functools
import itertools

from memplan import _core


@dataclasses.dataclass(frozen=True)
class Estimate:
    """The fields are those of planner/estimates.h."""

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
        self._trace = trace
        self._ops, modules, update, order = _core.estimate(trace, step)
        self.modules: dict[str, Estimate] = {name: Estimate(*row) for name, row in modules}
        self.update = Estimate(*update)
        self.parameter_order: list[tuple[str, int]] = order

    @functools.cached_property
    def ops(self) -> list[OpEstimate]:
        rows = [(*row, *map(self._trace.site(site).get, ("op", "module", "phase"))) for site, row in self._ops]
        return list(itertools.starmap(OpEstimate, rows))
