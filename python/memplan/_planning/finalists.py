"""Confirms the search's solutions, by tracing the real executor and replaying that under the cap."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from memplan._formats.gpu_profile import GpuProfile
from memplan._formats.plan import PlanData
from memplan._formats.survey import Survey
from memplan._native import _core
from memplan._planning.limits import Limits
from memplan._planning.saved_survey import save_if_asked
from memplan._planning.solutions import with_solution
from memplan._planning.validator import check_against_survey
from memplan._reports.scenarios import scenario_for, without_limit
from memplan._tracing.traced import Traced

# Expandable segments can pass their cap by one page.
PAGE = 20 << 20
_MOST_FINALISTS = 7
# A retry is the allocator emptying its cache to make room. A few cost nothing; more of them stall every step.
_HARMLESS_RETRIES = 2
# What one retry costs a step, since pages are unmapped and mapped again. It was timed on an H200 for caps of up to
# _RETRY_CAP, and is taken to grow with the cap from there.
_RETRY_SECONDS, _RETRY_CAP = 0.0035, 3 << 30
# That time is rough, so it counts this many times when plans are ranked.
_RETRY_RISK = 2
_REPEATED_STEPS = 2
# A solution whose live bytes pass the cap by this factor is not worth a trace.
_HOPELESS = 1.15
# A second finalist is traced only if it may take less than this share of the first one's time.
_WORTH_ANOTHER_TRACE = 0.985
_WORTH_A_LATER_TRACE = 0.95
# After an attempt that did not fit, more are made between it and the best while they may take less than this share.
_WORTH_A_GAMBLE = 0.9
_QUICK_EFFORT = 500


@dataclasses.dataclass(frozen=True)
class Finalist:
    """A plan, with the trace of the program under it."""

    plan: PlanData
    traced: Traced
    predicted: _core.Prediction  # under the plan's cap
    unlimited: int  # what it would reserve with no cap
    retries_per_step: float  # once its steps repeat
    survey: Survey | None = None  # that it came from, if it is the leanest

    @staticmethod
    def judge(plan: PlanData, traced: Traced, gpu: GpuProfile) -> Finalist:
        capped = scenario_for(gpu, plan.allocator, plan.cap)
        predicted, recurring = _core.predict(traced.trace, capped), 0.0
        if retries := predicted["peaks"]["retries"]:
            later = _core.replay(traced.trace.with_last_step_repeated(_REPEATED_STEPS), capped)["retries"]
            # Where the steps' shapes vary, the last one's repeats may need none.
            traced_share = max(0, retries - _HARMLESS_RETRIES) / max(1, predicted["steps"])
            recurring = max((later - retries) / _REPEATED_STEPS, traced_share)
        unlimited = _core.replay(traced.trace, without_limit(plan.allocator))["reserved"]
        return Finalist(plan, traced, predicted, unlimited, recurring)

    @property
    def retry_seconds(self) -> float:
        return self.retries_per_step * _RETRY_SECONDS * max(1, (self.plan.cap or 0) / _RETRY_CAP)

    @property
    def fits(self) -> bool:
        return self.predicted["verdict"] == "fits"

    @property
    def is_calm(self) -> bool:
        """Whether it fits without the allocator emptying its cache again and again."""
        return self.fits and not self.retries_per_step

    @property
    def needed(self) -> int:
        return self.predicted["needed"] or self.predicted["peaks"]["reserved"]


@dataclasses.dataclass(frozen=True)
class Confirmed:
    """A finalist, with the solution and the search that it came from."""

    finalist: Finalist
    solution: _core.Solution
    search: _core.Planner

    @property
    def ranked_seconds(self) -> float:
        return self.solution["seconds"] + _RETRY_RISK * self.finalist.retry_seconds


class SurveySearch:
    """The search over one survey. `blank` is the plan that the survey ran under, to which solutions are added."""

    def __init__(self, trace: _core.Trace, survey: Survey, blank: PlanData, gpu: GpuProfile, limits: Limits) -> None:
        self._trace, self._survey, self._blank, self._gpu, self._limits = trace, survey, blank, gpu, limits
        self._cap = blank.cap or limits.device
        # The search counts live bytes, so its first target leaves a little room for the allocator's waste.
        self._first_target = self._cap - self._cap // 60
        save_if_asked(trace, survey, gpu, limits, self._first_target)
        self._search = _core.Planner(trace, survey, gpu, limits.exact)

    def leanest(self, trace_under: Callable[[PlanData], Traced]) -> Confirmed:
        """It need not fit."""
        solution = self._search.leanest(self._limits.host)
        plan = with_solution(self._blank, solution)
        check_against_survey(plan, self._survey, self._search.leaves_gradients_alone)
        return Confirmed(Finalist.judge(plan, trace_under(plan), self._gpu), solution, self._search)

    def _solve(self, target: int, tried: list[PlanData]) -> _core.Solution:
        save_if_asked(self._trace, self._survey, self._gpu, self._limits, max(0, target))
        if solution := self._search.fastest(target, self._limits.host):
            return solution
        # The leanest solution pays any time for its last few bytes, so one that is within 1% of it is tried first.
        leanest = self._search.leanest(self._limits.host)
        quicker = self._search.fastest(leanest["peak"] + leanest["peak"] // 100, self._limits.host)
        return quicker if quicker and with_solution(self._blank, quicker) not in tried else leanest

    def _may_beat(self, best: Confirmed | None, target: int, share: float) -> bool:
        faster = self._search.fastest(target, self._limits.host, effort=_QUICK_EFFORT)
        return bool(faster and best and faster["seconds"] <= share * best.ranked_seconds)

    def confirm(self, trace_under: Callable[[PlanData], Traced]) -> Confirmed | None:
        """Returns the best solution that fits when it is traced.

        Each trace shows how much the allocator adds to the live bytes, and the next search's target allows for that.
        """
        cap, target, best = self._cap, self._first_target, None
        highest_calm = too_high = 0  # the latest targets that fitted calmly, and that did not
        tried: list[PlanData] = []
        for attempt in range(_MOST_FINALISTS):
            solution = self._solve(target, tried)
            plan = with_solution(self._blank, solution)
            if plan in tried or (solution["peak"] > cap * _HOPELESS and not best):
                break
            tried.append(plan)
            check_against_survey(plan, self._survey, self._search.leaves_gradients_alone)
            last = Finalist.judge(plan, trace_under(plan), self._gpu)
            candidate = Confirmed(last, solution, self._search)
            if last.fits and (best is None or candidate.ranked_seconds < best.ranked_seconds):
                best = candidate
            reached = min(target, solution["peak"])
            if last.is_calm:
                highest_calm = reached
                # It left some room, which a faster solution may use.
                target = reached + cap - last.unlimited - cap // 200
                target = min(target, (reached + too_high) // 2) if too_high else target
                if self._may_beat(best, target, _WORTH_A_LATER_TRACE if attempt else _WORTH_ANOTHER_TRACE):
                    continue
            else:
                too_high = reached
            if not highest_calm:
                # Lower the target by what it was over, and by a margin that doubles with each attempt.
                over = (last.unlimited if last.fits else min(last.unlimited, last.needed + cap // 50)) - cap
                target = reached - max(over, 0) - cap // 200 * 2**attempt
                continue
            # The allocator's waste differs from plan to plan, so one with more live bytes may fit as well.
            target = (highest_calm + too_high) // 2
            if not too_high or not self._may_beat(best, target, _WORTH_A_GAMBLE):
                break
        return best
