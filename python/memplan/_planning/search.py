"""Makes a plan: surveys the program, searches, and turns to stronger measures until a plan fits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from memplan._base.allocator_settings import EXPANDABLE
from memplan._base.errors import DoesNotFit, ScriptFailed, Unsupported
from memplan._base.sizes import format_size
from memplan._formats.job import Program
from memplan._formats.plan import FALLBACKS, MeasureSummary, Outcome, PlanData, PlannedOutcome
from memplan._formats.survey import Survey, SurveyRequest
from memplan._native import _core
from memplan._planning.differences import check_same_work
from memplan._planning.finalists import Confirmed, Finalist, SurveySearch
from memplan._planning.limits import Limits
from memplan._planning.measures import Measure
from memplan._planning.proof import Prover, RuledOut, first_line
from memplan._planning.solutions import sections_for
from memplan._planning.summaries import summaries_of
from memplan._planning.validator import check_against_survey
from memplan._reports.scenarios import without_limit
from memplan._tracing.traced import Traced
from memplan._tracing.warm import WarmTracer

# Expandable segments can pass their cap by one page.
_PAGE = 20 << 20
_CURVE_POINTS = 6
_CURVE_EFFORT = 150
# One tile of logits gets the first of these shares of the budget, up to _MOST_LOGIT_BYTES.
_LOGIT_SHARES = (1 / 32, 1 / 8, 1 / 4)
_MOST_LOGIT_BYTES = 1 << 30
# While the chunked loss costs more than this share of a step, the next share is tried.
_COSTLY_LOSS = 0.05

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class _Surveyed:
    request: SurveyRequest
    trace: _core.Trace
    survey: Survey
    prover: Prover  # of the plans that are made from it


class _Planning:
    def __init__(self, plain: Traced, tracer: WarmTracer, program: Program, limits: Limits) -> None:
        self._plain, self._tracer, self._program, self._limits = plain, tracer, program, limits
        self._settings, self._gpu = tracer.settings, tracer.settings.gpu
        self._notes = [*self._settings.assumptions, *plain.trace.assumptions]
        self._plain_seconds = _core.seconds_per_step(plain.trace, self._gpu)
        own = plain.allocator if EXPANDABLE in plain.allocator else EXPANDABLE
        self._allocator = own if self._settings.allocator is None else self._settings.allocator
        self._plain_prover = Prover(plain, self._trace, self._trace)
        self._ruled_out: dict[Measure, str] = {}  # with the reason

    def _trace(self, plan: PlanData | None = None, survey: SurveyRequest | None = None) -> Traced:
        traced = self._tracer.trace(self._program, plan=plan, survey=survey)
        check_same_work(self._plain, traced)
        return traced

    def _plain_peaks(self, allocator: str) -> _core.Peaks:
        return _core.replay(self._plain.trace, without_limit(allocator))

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
        if survey.whole_logits:
            self._notes.append(
                f"The script reads the logits of {' and '.join(survey.whole_logits)} other than by cross_entropy, so "
                "they are computed whole."
            )
            return self._survey(replace(request, whole_logits=[*request.whole_logits, *survey.whole_logits]))
        prover = self._plain_prover
        if survey.chunked_losses or request.fallbacks:
            prover = Prover(traced, lambda: self._trace(survey=request), self._trace)
        return _Surveyed(request, traced.trace, survey, prover)

    def _blank(self, surveyed: _Surveyed, allocator: str) -> PlanData:
        """The plan that the survey ran under."""
        fallbacks: dict[str, Any] = surveyed.request.fallbacks
        return replace(
            PlanData.blank(),
            gpu=self._gpu.name,
            budget=self._settings.budget,
            cap=max(1, self._limits.device - (_PAGE if EXPANDABLE in allocator else 0)),
            allocator=allocator,
            models=surveyed.survey.models,
            inputs=surveyed.survey.inputs,
            chunked_losses=surveyed.survey.chunked_losses,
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
            measures.append(MeasureSummary(f"allocator {plan.allocator}", saving, 0.0))
        predicted = PlannedOutcome(
            peak_allocated=peaks["allocated"],
            peak_reserved=peaks["reserved"],
            host_bytes=host_bytes,
            seconds_per_step=seconds,
        )
        unplanned = Outcome(peak_reserved=before, seconds_per_step=self._plain_seconds)
        return replace(plan, predicted=predicted, unplanned=unplanned, measures=measures, assumptions=list(self._notes))

    def _curve(self, best: Confirmed) -> list[Outcome]:
        """The fastest step at each of a few budgets, from the leanest solution's peak to the unplanned one."""
        search, host = best.search, self._limits.host
        overhead = best.finalist.predicted["peaks"]["reserved"] - best.solution["peak"]
        low, high = search.leanest(host)["peak"], search.untouched()["peak"]
        budgets = [int(low * (high / low) ** (i / (_CURVE_POINTS - 1))) + 1 for i in range(_CURVE_POINTS)]
        found = filter(None, (search.fastest(budget, host, effort=_CURVE_EFFORT) for budget in budgets))
        return [Outcome(peak_reserved=each["peak"] + overhead, seconds_per_step=each["seconds"]) for each in found]

    def _finish(self, best: Confirmed) -> PlanData:
        solution = best.solution
        if solution["host_bytes"] and self._limits.host_budget is None:
            self._notes.append(
                "No host budget was given, so the host is taken to have room for what the plan puts there."
            )
        if solution["waits_for_host"]:
            self._notes.append(
                "Python limits this step's speed, and is taken to launch an op in "
                f"{self._gpu.host_microseconds_per_op:.0f} microseconds: `memplan calibrate` measures it."
            )
        self._notes += [each.assumption for each in FALLBACKS if each.assumption and each.rows_in(best.finalist.plan)]
        plan = self._with_figures(best.finalist, solution["seconds"], solution["host_bytes"])
        unplanned_peak = self._plain_peaks(self._plain.allocator)["allocated"]
        summaries = summaries_of(plan, solution, best.search.untouched(), unplanned_peak)
        return replace(plan, measures=[*plan.measures, *summaries], curve=self._curve(best))

    def run(self) -> tuple[PlanData, Traced]:
        least, *more = sorted({min(int(self._limits.device * share), _MOST_LOGIT_BYTES) for share in _LOGIT_SHARES})
        logit_bytes = 0 if self._limits.exact else least
        surveyed = self._survey(SurveyRequest(logit_bytes=logit_bytes, budget=self._limits.device))
        for allocator in dict.fromkeys((self._plain.allocator, self._allocator)):
            unchanged = replace(self._blank(surveyed, allocator), chunked_losses=[])
            as_it_is = Finalist.judge(unchanged, self._plain, self._gpu)
            if as_it_is.is_calm or (as_it_is.fits and allocator == self._allocator):
                return self._with_figures(as_it_is, self._plain_seconds), self._plain
        if not surveyed.survey.updates_separately:
            self._notes.append(
                "The optimizer is not one that can be stepped in parts, so the model's state stays on the GPU."
            )
        while not (best := self._confirm(surveyed)):
            if not (request := self._next_fallback(surveyed.request)):
                raise self._floor(surveyed)
            surveyed = self._survey(request)
        best, surveyed = self._with_larger_loss_tiles(best, surveyed, more)
        return self._with_proof(self._finish(best), surveyed.prover), best.finalist.traced

    def _with_larger_loss_tiles(
        self, best: Confirmed, surveyed: _Surveyed, rooms: list[int]
    ) -> tuple[Confirmed, _Surveyed]:
        """A small tile's kernels take longer to launch than to run, so larger tiles may give a faster plan."""
        for room in rooms if best.finalist.plan.chunked_losses else ():
            if best.search.untouched()["seconds"] - self._plain_seconds < _COSTLY_LOSS * best.solution["seconds"]:
                break
            larger = self._survey(replace(surveyed.request, logit_bytes=room))
            other = self._confirm(larger)
            if not (other and other.finalist.is_calm and other.solution["seconds"] < best.solution["seconds"]):
                break
            best, surveyed = other, larger
        return best, surveyed

    def _next_fallback(self, request: SurveyRequest) -> SurveyRequest | None:
        """The request with the latest fallback tightened, or with the next one added. None if none is left."""
        latest = max((i for i, each in enumerate(FALLBACKS) if each.field in request.fallbacks), default=0)
        for fallback in FALLBACKS[latest:]:
            is_spent = fallback.field in request.fallbacks and not fallback.repeats
            if self._limits.allows(fallback.effect) and not is_spent:
                # Scouting takes a survey of its own, since an op that a scout watches cannot be recomputed.
                proposal = self._survey(replace(request, scout=fallback.field)).survey.proposal
                if proposal:
                    return replace(request, fallbacks=request.fallbacks | {fallback.field: proposal})
        return None

    def follow(self, choices: Mapping[str, str]) -> tuple[PlanData, Traced]:
        """Checks and predicts what another planner chose."""
        surveyed = self._survey(SurveyRequest())
        plan = replace(self._blank(surveyed, self._allocator), sections=sections_for(choices, surveyed.survey))
        check_against_survey(plan, surveyed.survey, leaves_gradients_alone=False)
        try:
            chosen = Finalist.judge(plan, surveyed.prover.trace_proved(plan), self._gpu)
        except RuledOut as failure:
            raise Unsupported(f'{failure} Choose "keep" for that block') from None
        if not chosen.fits:
            needed = format_size(chosen.needed + _PAGE)
            raise DoesNotFit(f"These choices need {needed}, and the limit is {format_size(self._limits.device)}.")
        self._notes.append("The step time leaves out any wait for offloaded activations.")
        seconds = _core.seconds_per_step(chosen.traced.trace, self._gpu)
        plan = self._with_proof(self._with_figures(chosen, seconds), surveyed.prover)
        saving = self._plain_peaks(self._allocator)["reserved"] - chosen.unlimited
        summary = MeasureSummary(f"the choices given for {len(choices)} blocks", saving, seconds - self._plain_seconds)
        return replace(plan, measures=[*plan.measures, summary]), chosen.traced

    def _floor(self, surveyed: _Surveyed) -> DoesNotFit:
        """The error for when nothing fits. It says what the leanest plan needs, and what takes that."""

        def judge_leanest(search: SurveySearch) -> Finalist:
            leanest = search.leanest()
            return Finalist.judge(leanest, surveyed.prover.trace_proved(leanest), self._gpu)

        finalist = self._searching(surveyed, judge_leanest)
        site = finalist.traced.trace.site(finalist.predicted["peak"]["site"])
        parts = sorted(finalist.predicted["categories"].items(), key=lambda item: -item[1])
        held = ", ".join(f"{format_size(size)} of {name.replace('_', ' ')}" for name, size in parts[:3] if size)
        where = ", ".join(filter(None, (site["phase"], site["op"], site["module"], site["line"])))
        floor = finalist.needed + _PAGE
        return DoesNotFit(
            f"No plan fits {format_size(self._limits.device)}. The leanest needs {format_size(floor)} ({floor} bytes). "
            f"At its peak ({where}) it holds {held}. Lower the batch size or sequence length"
            + ("." if self._limits.host_budget is None else ", or raise --host-budget.")
            + "".join(f" {reason}" for reason in self._ruled_out.values())
        )


def make_plan(
    plain: Traced, tracer: WarmTracer, program: Program, limits: Limits, choices: Mapping[str, str] | None = None
) -> tuple[PlanData, Traced]:
    """Returns the plan, and the trace of `program` under it. `plain` is its trace with no plan."""
    if not any(plain.trace.op_counts.values()):
        raise Unsupported(f"{tracer.subject} put nothing on the GPU to plan for: have it select the cuda device")
    planning = _Planning(plain, tracer, program, limits)
    return planning.run() if choices is None else planning.follow(choices)
