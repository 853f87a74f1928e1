"""Makes a plan for each kind of kernels that the program may run, and takes the fastest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from msgspec.structs import replace

from memplan._base.errors import DoesNotFit, ScriptFailed, Unsupported
from memplan._formats.job import Program
from memplan._formats.plan import FALLBACKS, PlanData
from memplan._formats.survey import SurveyRequest
from memplan._formats.trace_properties import properties_of
from memplan._planning.advice import fusion_note, refusal_for
from memplan._planning.finalists import Finalist
from memplan._planning.limits import Limits
from memplan._planning.proof import first_line
from memplan._planning.search import Planning
from memplan._tracing.traced import Traced
from memplan._tracing.warm import WarmTracer

_Result = TypeVar("_Result")
_AS_WRITTEN = SurveyRequest(script_compiles=True)
_KEEPING_GRAPHS = "Keeping the script's compiled graphs"
_EAGER_NOTE = "No plan fits with compiled kernels, so this one turns the script's torch.compile off."


class Planner:
    """`plain` is the program's trace with no plan."""

    def __init__(self, plain: Traced, tracer: WarmTracer, program: Program, limits: Limits) -> None:
        if not any(plain.trace.op_counts.values()):
            raise Unsupported(f"{tracer.subject} put nothing on the GPU to plan for: have it select the cuda device")
        self.plain, self._tracer, self._program, self._limits = plain, tracer, program, limits
        self._script_compiles = plain.findings.compiles
        self._notes: list[str] = []

    def _planning(self, request: SurveyRequest) -> Planning:
        plain = self.plain if request.script_compiles else self._plain_and_eager
        return Planning(plain, self.plain, self._tracer, self._program, self._limits, request)

    @functools.cached_property
    def _plain_and_eager(self) -> Traced:
        return self._tracer.eagerly().trace(self._program) if self._script_compiles else self.plain

    @functools.cached_property
    def _eager(self) -> Planning:
        return self._planning(SurveyRequest())

    @functools.cached_property
    def _as_written(self) -> Planning:
        return self._planning(_AS_WRITTEN) if self._script_compiles else self._eager

    def _attempt(self, request: SurveyRequest, what: str, use: Callable[[Planning], _Result]) -> _Result | None:
        """Compiling can fail in ways that say nothing of the script, so such a failure only ends this attempt."""
        try:
            return use(self._as_written if request.script_compiles else self._planning(request))
        except (Unsupported, ScriptFailed) as error:
            if request.script_compiles and self._limits.exact:
                raise
            if request.script_compiles or self._limits.compiles:
                self._notes.append(f"{what} is ruled out: {first_line(error)}.")
            return None

    def _results(self, use: Callable[[Planning], _Result | None]) -> Iterator[_Result | None]:
        """Of the script's own kernels, and then of those that the plan would compile."""
        if self._script_compiles:
            yield self._attempt(_AS_WRITTEN, _KEEPING_GRAPHS, use)
        else:
            yield use(self._eager)
        if self._limits.compiles or (self._script_compiles and not self._limits.exact):
            yield self._attempt(SurveyRequest(compiles=True), "Compiling the layers", use)

    @property
    def _may_turn_eager(self) -> bool:
        return self._script_compiles and not self._limits.exact

    def _noted(self, best: Finalist, *notes: str) -> tuple[PlanData, Traced]:
        assumptions = [*best.plan.assumptions, *dict.fromkeys(self._notes), *filter(None, notes)]
        return replace(best.plan, assumptions=assumptions), best.traced

    def fastest(self) -> tuple[PlanData, Traced]:
        """The plan, and the trace of the program under it."""
        found: list[Finalist] = []
        for each in filter(None, self._results(Planning.fastest)):
            found.append(each)
            if not self._limits.compiles and not each.plan.changes_the_run:
                break
        if not found and self._may_turn_eager and (eager := self._eager.fastest()):
            return self._noted(eager, _EAGER_NOTE)
        if not found:
            leanest = self.leanest()
            if not leanest.fits or (
                leanest.plan.script_compiles and properties_of(leanest.traced.trace).other_outcomes
            ):
                raise DoesNotFit(refusal_for(leanest, self._limits, list(dict.fromkeys(self._notes))))
            return self._noted(leanest, _EAGER_NOTE * (self._may_turn_eager and not leanest.plan.script_compiles))
        best = min(found, key=lambda each: each.plan.predicted.seconds_per_step or 0)
        could_compile = not (self._limits.compiles or self._script_compiles or self._limits.exact)
        return self._noted(best, fusion_note(best) if could_compile else "")

    def _leanest_of_all(self) -> Finalist:
        """Eager code can run in tiles, but some of it takes far more than when compiled, as flex_attention does."""
        if not self._may_turn_eager:
            return self._as_written.leanest()
        compiled = self._attempt(_AS_WRITTEN, _KEEPING_GRAPHS, Planning.leanest)
        return min(filter(None, (self._eager.leanest(), compiled)), key=lambda each: each.needed)

    def leanest(self, like: PlanData | None = None) -> Finalist:
        """The plan that needs the least memory, however slow.

        `like` is such a plan for another size. Starting from what that found out saves some surveys.
        """
        if like is None:
            return self._leanest_of_all()
        fallbacks = {each.field: rows for each in FALLBACKS if (rows := each.rows_in(like))}
        request = SurveyRequest(functions=like.functions, fallbacks=fallbacks, script_compiles=like.script_compiles)
        return self._planning(request).leanest()

    def follow(self, choices: Mapping[str, str]) -> tuple[PlanData, Traced]:
        """Checks and predicts what another planner chose."""
        return self._noted(self._eager.follow(choices))
