"""Makes a plan for one kind of kernels: it surveys, searches, and turns to stronger measures until a plan fits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from memplan._base.allocator_settings import EXPANDABLE
from memplan._base.errors import DoesNotFit, ScriptFailed, Unsupported
from memplan._base.sizes import format_size
from memplan._formats.job import Program
from memplan._formats.plan import FALLBACKS, CurvePoint, MeasureSummary, Outcome, PlanData, PlannedOutcome
from memplan._formats.survey import Survey, SurveyRequest
from memplan._formats.trace_properties import properties_of
from memplan._native import _core
from memplan._planning.differences import check_same_work
from memplan._planning.finalists import PAGE, Confirmed, Finalist, SurveySearch
from memplan._planning.limits import Limits
from memplan._planning.measures import Measure
from memplan._planning.proof import Prover, RuledOut, first_line
from memplan._planning.solutions import sections_for
from memplan._planning.summaries import summaries_of, uses_of
from memplan._planning.validator import check_against_survey
from memplan._reports.scenarios import without_limit
from memplan._tracing.traced import Traced
from memplan._tracing.warm import WarmTracer

_CURVE_POINTS = 6
_CURVE_EFFORT = 150
# One tile of logits gets the first of these shares of the budget, up to _MOST_LOGIT_BYTES.
_LOGIT_SHARES = (1 / 32, 1 / 8, 1 / 4)
_MOST_LOGIT_BYTES = 1 << 30
# While the chunked loss costs more than this share of a step, the next share is tried.
_COSTLY_LOSS = 0.05
_FREQUENT_RETRIES = 0.5  # a step
_RETRY_NOTE = (
    "The allocator keeps emptying its cache to stay within the budget. That takes time, which a slightly larger "
    "budget or `--allocator compacting` may save."
)

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class _Surveyed:
    request: SurveyRequest
    trace: _core.Trace
    survey: Survey
    prover: Prover  # of the plans that are made from it


class Planning:
    def __init__(
        self, plain: Traced, own: Traced, tracer: WarmTracer, program: Program, limits: Limits, kernels: SurveyRequest
    ) -> None:
        """`own` is the program as it is. So is `plain`, but with torch.compile off unless `kernels` keeps that on."""
        self._plain, self._own, self._tracer, self._program, self._limits = plain, own, tracer, program, limits
        self._kernels = kernels
        self._settings, self._gpu = tracer.settings, tracer.settings.gpu
        self._notes = [*self._settings.assumptions, *own.trace.assumptions]
        self._plain_seconds = self._slowest_step(own)
        expandable = plain.allocator if EXPANDABLE in plain.allocator else EXPANDABLE
        self._allocator = expandable if self._settings.allocator is None else self._settings.allocator
        self._plain_prover = Prover(plain, self._trace, self._trace)
        self._ruled_out: dict[Measure, str] = {}  # with the reason
        self._next: dict[int, _Surveyed | None] = {}  # the survey that follows each, by its id

    def _trace(self, plan: PlanData | None = None, survey: SurveyRequest | None = None) -> Traced:
        is_as_written = plan or survey or self._kernels.script_compiles
        tracer = self._tracer if is_as_written else self._tracer.eagerly()
        traced = tracer.trace(self._program, plan=plan, survey=survey)
        check_same_work(self._plain, traced)
        return traced

    def _slowest_step(self, traced: Traced) -> float:
        """A plan's time is that of its heaviest step, so this is the one to compare it with."""
        return max(_core.step_seconds(traced.trace, self._gpu), default=0)

    def _plain_peaks(self, allocator: str) -> _core.Peaks:
        return _core.replay(self._own.trace, without_limit(allocator))

    def _survey(self, request: SurveyRequest) -> _Surveyed:
        try:
            traced = self._trace(survey=request)
        except (Unsupported, ScriptFailed) as error:
            if not request.logit_bytes:
                raise
            surveyed = self._survey(replace(request, logit_bytes=0))
            self._notes.append(f"Chunking the loss is ruled out: {first_line(error)}.")
            return surveyed
        survey = traced.findings.survey
        assert survey is not None
        if request.compiles and (obstacle := properties_of(traced.trace).eager_because):
            raise Unsupported(obstacle)
        if survey.functions != request.functions and not request.scout:
            return self._survey(replace(request, functions=survey.functions))
        if survey.whole_logits:
            self._notes.append(
                f"The script reads the logits of {' and '.join(survey.whole_logits)} other than for a loss, so "
                "they are computed whole."
            )
            return self._survey(replace(request, whole_logits=[*request.whole_logits, *survey.whole_logits]))
        prover = self._plain_prover
        if survey.chunked_losses or survey.compiled or request.fallbacks:
            prover = Prover(traced, lambda: self._trace(survey=request), self._trace)
        return _Surveyed(request, traced.trace, survey, prover)

    def _without_measures(self, allocator: str) -> PlanData:
        return replace(
            PlanData.blank(),
            gpu=self._gpu.name,
            budget=self._settings.budget,
            cap=max(1, self._limits.device - (PAGE if EXPANDABLE in allocator else 0)),
            allocator=allocator,
            script_compiles=self._kernels.script_compiles,
            world_size=self._tracer.world.size if self._tracer.world else 1,
        )

    def _blank(self, surveyed: _Surveyed, allocator: str) -> PlanData:
        """The plan that the survey ran under."""
        fallbacks: dict[str, Any] = surveyed.request.fallbacks
        return replace(
            self._without_measures(allocator),
            models=surveyed.survey.models,
            inputs=surveyed.survey.inputs,
            chunked_losses=surveyed.survey.chunked_losses,
            functions=surveyed.request.functions,
            compiled=surveyed.survey.compiled,
            **fallbacks,
        )

    def _searching(self, surveyed: _Surveyed, use: Callable[[SurveySearch], _Result]) -> _Result:
        """Calls `use` again, with a search that has one measure fewer, each time a plan fails its proof."""
        blank = self._blank(surveyed, self._allocator)
        while True:
            survey = functools.reduce(lambda survey, each: each.forbid_in(survey), self._ruled_out, surveyed.survey)
            try:
                return use(SurveySearch(surveyed.trace, survey, blank, self._gpu, self._limits))
            except RuledOut as failure:
                if failure.measure in self._ruled_out:
                    raise Unsupported(str(failure)) from None
                self._ruled_out[failure.measure] = str(failure)

    def _confirm(self, surveyed: _Surveyed) -> Confirmed | None:
        return self._searching(surveyed, lambda search: search.confirm(surveyed.prover.trace_proved))

    def _with_proof(self, plan: PlanData, prover: Prover) -> PlanData:
        notes = [*plan.assumptions, *self._ruled_out.values(), *prover.assumptions()]
        return replace(plan, proof=prover.proof(), assumptions=notes)

    def _with_figures(self, best: Finalist, seconds: float, host_bytes: int = 0) -> PlanData:
        """Adds the figures that every plan reports, and what changing the allocator's settings saves."""
        plan, peaks, before = best.plan, best.predicted["peaks"], self._plain_peaks(self._plain.allocator)["reserved"]
        measures = []
        if plan.allocator != self._plain.allocator:
            saving = before - self._plain_peaks(plan.allocator)["reserved"]
            saving = saving if plan.changes_the_run else before - peaks["reserved"]
            measures.append(MeasureSummary(f"allocator {plan.allocator}", saving, 0.0))
        predicted = PlannedOutcome(
            peak_allocated=peaks["allocated"],
            peak_reserved=peaks["reserved"],
            host_bytes=host_bytes,
            seconds_per_step=seconds + best.retry_seconds,
        )
        retrying = [_RETRY_NOTE] if best.retries_per_step >= _FREQUENT_RETRIES else []
        unplanned = Outcome(peak_reserved=before, seconds_per_step=self._plain_seconds)
        return replace(
            plan,
            predicted=predicted,
            unplanned=unplanned,
            measures=measures,
            assumptions=[*dict.fromkeys(self._notes), *retrying],
        )

    def _curve(self, best: Confirmed) -> list[CurvePoint]:
        """The fastest step at each of a few budgets, from the leanest solution's peak to the unplanned one."""
        search, host = best.search, self._limits.host
        overhead = best.finalist.predicted["peaks"]["reserved"] - best.solution["peak"]
        low, high = search.leanest(host)["peak"], search.untouched()["peak"]
        budgets = [int(low * (high / low) ** (i / (_CURVE_POINTS - 1))) + 1 for i in range(_CURVE_POINTS)]
        found = filter(None, (search.fastest(budget, host, effort=_CURVE_EFFORT) for budget in budgets))
        plan = best.finalist.plan
        return [
            CurvePoint(
                peak_reserved=each["peak"] + overhead, seconds_per_step=each["seconds"], uses=uses_of(plan, each)
            )
            for each in found
        ]

    def _finish(self, best: Confirmed, surveyed: _Surveyed, has_curve: bool = True) -> Finalist:
        solution = best.solution
        if solution["host_bytes"] and self._limits.host_budget is None:
            self._notes.append(
                "No host budget was given, so the host is taken to have room for what the plan puts there."
            )
        if solution["waits_for_host"] or solution["may_wait_for_host"]:
            limits = "limits" if solution["waits_for_host"] else "comes close to limiting"
            self._notes.append(
                f"Python {limits} this step's speed, and is taken to launch an op in "
                f"{self._gpu.host_microseconds_per_op:.0f} microseconds: `memplan calibrate` measures it."
            )
        self._notes += [each.assumption for each in FALLBACKS if each.assumption and each.rows_in(best.finalist.plan)]
        plan = self._with_figures(best.finalist, solution["seconds"], solution["host_bytes"])
        unplanned_peak = self._plain_peaks(self._plain.allocator)["allocated"]
        measures = summaries_of(plan, solution, best.search.untouched(), unplanned_peak)
        plan = replace(plan, measures=measures, curve=self._curve(best) if has_curve else [])
        return dataclasses.replace(best.finalist, plan=self._with_proof(plan, surveyed.prover), survey=surveyed.survey)

    @functools.cached_property
    def _rooms(self) -> list[int]:
        """For one tile of logits, the smallest first."""
        return sorted({min(int(self._limits.device * share), _MOST_LOGIT_BYTES) for share in _LOGIT_SHARES})

    @functools.cached_property
    def _first_survey(self) -> _Surveyed:
        logit_bytes = 0 if self._limits.exact else self._rooms[0]
        return self._survey(replace(self._kernels, logit_bytes=logit_bytes, budget=self._limits.device))

    def _surveys(self) -> Iterator[_Surveyed]:
        """Each has stronger fallbacks than the one before."""
        surveyed: _Surveyed | None = self._first_survey
        while surveyed:
            yield surveyed
            if id(surveyed) not in self._next:
                request = self._next_fallback(surveyed.request)
                self._next[id(surveyed)] = self._survey(request) if request else None
            surveyed = self._next[id(surveyed)]

    def _with_models(self, plan: PlanData) -> PlanData:
        """An eager survey finds the models of compiled code, since a survey can break the script's graphs."""
        if not plan.script_compiles:
            return replace(plan, models=self._first_survey.survey.models, inputs=self._first_survey.survey.inputs)
        survey = self._tracer.trace(self._program, survey=SurveyRequest()).findings.survey
        assert survey is not None
        return replace(plan, models=survey.models)

    def _unchanged(self) -> Finalist | None:
        """The program as it is, if that fits."""
        for allocator in dict.fromkeys((self._plain.allocator, self._allocator)):
            as_it_is = Finalist.judge(self._without_measures(allocator), self._plain, self._gpu)
            if as_it_is.is_calm or (as_it_is.fits and allocator == self._allocator):
                as_it_is = dataclasses.replace(as_it_is, plan=self._with_models(as_it_is.plan))
                seconds = self._slowest_step(self._plain)
                return dataclasses.replace(as_it_is, plan=self._with_figures(as_it_is, seconds))
        return None

    def _fits_whatever_is_timed(self, finalist: Finalist) -> bool:
        """Where a timing decides what the compiler makes, the plan has to fit each outcome."""
        for outcome in properties_of(finalist.traced.trace).other_outcomes.split():
            tracer = dataclasses.replace(self._tracer, settings=replace(self._settings, outcome=outcome))
            if not Finalist.judge(finalist.plan, tracer.trace(self._program, plan=finalist.plan), self._gpu).fits:
                return False
        return True

    def fastest(self) -> Finalist | None:
        found = (None if self._kernels.compiles else self._unchanged()) or self._search()
        return found if found and self._fits_whatever_is_timed(found) else None

    def _search(self) -> Finalist | None:
        if self._kernels.compiles and not self._first_survey.survey.compiled:
            raise Unsupported("the model has no layer without hooks, and no loss that can be chunked")
        if not self._first_survey.survey.updates_separately:
            self._notes.append(
                "The optimizer is not one that can be stepped in parts, so the model's state stays on the GPU."
            )
        for surveyed in self._surveys():
            if best := self._confirm(surveyed):
                return self._finish(*self._with_larger_loss_tiles(best, surveyed, self._rooms[1:]))
        return None

    def leanest(self) -> Finalist:
        """The plan that needs the least memory, however slow. It need not fit."""
        *_, surveyed = self._surveys()
        found = self._searching(surveyed, lambda search: search.leanest(surveyed.prover.trace_proved))
        return self._finish(found, surveyed, has_curve=False)

    def _with_larger_loss_tiles(
        self, best: Confirmed, surveyed: _Surveyed, rooms: list[int]
    ) -> tuple[Confirmed, _Surveyed]:
        """A small tile's kernels take longer to launch than to run, so larger tiles may give a faster plan."""
        for room in rooms if best.finalist.plan.chunked_losses else ():
            cost = best.search.untouched()["seconds"] - self._plain_seconds
            # Compiling the layers hides what the loss costs.
            if not self._kernels.compiles and cost < _COSTLY_LOSS * best.solution["seconds"]:
                break
            larger = self._survey(replace(surveyed.request, logit_bytes=room))
            other = self._confirm(larger)
            if not (other and other.ranked_seconds < best.ranked_seconds):
                break
            best, surveyed = other, larger
        return best, surveyed

    def _next_fallback(self, request: SurveyRequest) -> SurveyRequest | None:
        """The request with the latest fallback tightened, or with the next one added. None if none is left."""
        # A compiled graph does not call its inner modules, so they could not run in tiles.
        if request.compiles or request.script_compiles:
            return None
        latest = max((i for i, each in enumerate(FALLBACKS) if each.field in request.fallbacks), default=0)
        for fallback in FALLBACKS[latest:]:
            is_spent = fallback.field in request.fallbacks and not fallback.repeats
            if self._limits.allows(fallback.effect) and not is_spent:
                # Scouting takes a survey of its own, since an op that a scout watches cannot be recomputed.
                proposal = self._survey(replace(request, scout=fallback.field)).survey.proposal
                if proposal:
                    return replace(request, fallbacks=request.fallbacks | {fallback.field: proposal})
        return None

    def follow(self, choices: Mapping[str, str]) -> Finalist:
        """Checks and predicts what another planner chose."""
        surveyed = self._survey(SurveyRequest())
        plan = replace(self._blank(surveyed, self._allocator), sections=sections_for(choices, surveyed.survey))
        check_against_survey(plan, surveyed.survey, leaves_gradients_alone=False)
        try:
            chosen = Finalist.judge(plan, surveyed.prover.trace_proved(plan), self._gpu)
        except RuledOut as failure:
            raise Unsupported(f'{failure} Choose "keep" for that block') from None
        if not chosen.fits:
            needed = format_size(chosen.needed + PAGE)
            raise DoesNotFit(f"These choices need {needed}, and the limit is {format_size(self._limits.device)}.")
        keys = {each.module: (set(each.recompute), set(each.offload)) for each in plan.sections}
        seconds = _core.seconds_with(surveyed.trace, surveyed.survey, self._gpu, keys)
        plan = self._with_proof(self._with_figures(chosen, seconds), surveyed.prover)
        drop = plan.unplanned.peak_reserved - plan.predicted.peak_reserved - sum(row.saves for row in plan.measures)
        cost = seconds + chosen.retry_seconds - self._plain_seconds
        summary = MeasureSummary(f"the choices given for {len(choices)} blocks", drop, cost)
        return dataclasses.replace(chosen, plan=replace(plan, measures=[*plan.measures, summary]))
