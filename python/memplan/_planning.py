"""Searches for a plan, and confirms it by tracing the real executor."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from memplan import _core
from memplan._plan import Plan
from memplan._plan_checks import check_against_survey
from memplan._plan_fields import Fields, blank_plan, curve_point, measures_of, segments_for, with_solution
from memplan._scenarios import scenario_for, without_limit
from memplan._settings import Settings
from memplan._sizes import format_size, parse_size
from memplan._trace_script import Traced
from memplan.errors import BadInput, DoesNotFit

_EXPANDABLE = "expandable_segments:True"
# Expandable segments can pass their cap by one page.
_PAGE = 20 << 20
_FINALISTS = 6
_CURVE_POINTS = 6
_HARMLESS_RETRIES = 2
# More retries than that are avoided at up to this price in time.
_SLOWDOWN_BY_RETRIES = 2
# The room for a chunk of logits: each of these shares of the budget in turn, while chunking costs this share of a step.
_LOGIT_SHARES, _MOST_LOGIT_BYTES, _COSTLY = (1 / 32, 1 / 8, 1 / 4), 1 << 30, 0.05
_NO_WISHES: Fields = {
    "logit_bytes": 0,
    "whole_logits": [],
    "token_chunks": [],
    "micro_batches": [],
    "watches_tokens": False,
}


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a plan may use, and what it may change."""

    device: int
    host: int
    exact: bool
    micro_batches: bool
    assumptions: list[str]

    @staticmethod
    def parse(settings: Settings, host_budget: str | int | None, exact: bool, micro_batches: bool) -> Limits:
        if exact and micro_batches:
            raise BadInput("micro-batches change the mathematics, so a plan with them cannot be exact")
        gpu, here = settings.gpu, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        device = min(settings.budget or gpu.total_memory, gpu.total_memory - gpu.context - gpu.context_margin)
        if host_budget is not None:
            return Limits(device, parse_size(host_budget, here), exact, micro_batches, [])
        note = "No host budget was given, so the host is taken to have room for what the plan puts there."
        return Limits(device, 1 << 50, exact, micro_batches, [note])


@dataclasses.dataclass
class _Finalist:
    fields: Fields
    predicted: Fields  # by _core.predict
    traced: Traced
    unlimited: int  # what it would reserve with no cap

    @property
    def fits(self) -> bool:
        return bool(self.predicted["verdict"] == "fits")

    @property
    def is_calm(self) -> bool:
        """It fits without the allocator emptying its cache again and again."""
        return self.fits and self.predicted["peaks"]["retries"] <= _HARMLESS_RETRIES


class _Planning:
    def __init__(self, plain: Traced, trace: Callable[..., Traced], settings: Settings, limits: Limits) -> None:
        self._plain, self._trace, self._settings, self._limits = plain, trace, settings, limits
        self._notes = [*settings.assumptions, *plain.trace.assumptions]
        self._own_allocator = plain.trace.properties["allocator"]
        self._allocator = _EXPANDABLE if settings.allocator is None else settings.allocator
        if settings.allocator is None and _EXPANDABLE in self._own_allocator:
            self._allocator = self._own_allocator

    def _judge(self, fields: Fields, traced: Traced) -> _Finalist:
        gpu, allocator = self._settings.gpu, fields["allocator"]
        unlimited = _core.replay(traced.trace, without_limit(allocator))["reserved"]
        return _Finalist(
            fields, _core.predict(traced.trace, scenario_for(gpu, allocator, fields["cap"])), traced, unlimited
        )

    def _blank(self, survey: Fields, allocator: str) -> Fields:
        cap = self._limits.device - (_PAGE if _EXPANDABLE in allocator else 0)
        return blank_plan(self._settings, survey, allocator, max(1, cap))

    def _survey(self, wishes: Fields) -> tuple[Traced, Fields]:
        traced = self._trace(survey=wishes)
        assert traced.survey is not None
        if heads := traced.survey["whole_logits"]:
            self._notes.append(
                f"The script reads the logits of {' and '.join(heads)} other than by cross_entropy, so they are "
                "computed whole."
            )
            wishes["whole_logits"] = [*wishes["whole_logits"], *heads]
            return self._survey(wishes)
        return traced, traced.survey

    def _finish(self, best: _Finalist, solution: Fields | None, search: _core.Planner | None) -> tuple[Plan, Traced]:
        fields, peaks = best.fields, best.predicted["peaks"]
        before = _core.replay(self._plain.trace, without_limit(self._own_allocator))
        seconds = _core.seconds_per_step(self._plain.trace, self._settings.gpu)
        fields["predicted"] = {
            "peak_allocated": peaks["allocated"],
            "peak_reserved": peaks["reserved"],
            "host_bytes": solution["host_bytes"] if solution else 0,
            "seconds_per_step": solution["seconds"] if solution else seconds,
        }
        fields["unplanned"] = {"peak_reserved": before["reserved"], "seconds_per_step": seconds}
        changed = _core.replay(self._plain.trace, without_limit(fields["allocator"]))
        saving = before["reserved"] - changed["reserved"] if fields["allocator"] != self._own_allocator else None
        fields["measures"] = measures_of(
            fields, saving, before["allocated"], solution, search.untouched() if search else None
        )
        if search and solution:
            overhead, low, high = (
                peaks["reserved"] - solution["peak"],
                search.leanest(self._limits.host)["peak"],
                search.untouched()["peak"],
            )
            budgets = [int(low * (high / low) ** (i / (_CURVE_POINTS - 1))) + 1 for i in range(_CURVE_POINTS)]
            found = [search.fastest(budget, self._limits.host, effort=150) for budget in budgets]
            fields["curve"] = [curve_point(each, overhead) for each in found if each]
            self._notes += self._limits.assumptions if solution["host_bytes"] else []
            if solution["waits_for_host"]:
                self._notes.append(
                    "Python limits this step's speed, and is taken to launch an op in "
                    f"{self._settings.gpu.host_microseconds_per_op:.0f} microseconds: `memplan calibrate` measures it."
                )
        if fields["micro_batches"]:
            self._notes.append(
                "The first dimension of a block's input is taken to hold independent rows. Batch statistics "
                "are those of a micro-batch, and random draws differ."
            )
        fields["assumptions"] = self._notes
        return Plan(fields), best.traced

    def _near_floor(self, blank: Fields, search: _core.Planner, tried: list[Fields]) -> Fields:
        """The leanest solution pays any time for its last bytes, so one that is almost as lean goes first."""
        leanest = search.leanest(self._limits.host)
        quicker = search.fastest(leanest["peak"] + leanest["peak"] // 100, self._limits.host)
        return quicker if quicker and with_solution(blank, quicker) not in tried else leanest

    def _confirm(
        self, blank: Fields, survey: Fields, search: _core.Planner
    ) -> tuple[_Finalist, Fields] | _Finalist | None:
        """The search counts live bytes. Each trace shows what the allocator adds, and the next search allows for it."""
        cap, host = blank["cap"], self._limits.host
        target, best, last = cap - cap // 60, None, None
        tried: list[Fields] = []
        for round_ in range(_FINALISTS):
            solution = search.fastest(target, host) or self._near_floor(blank, search, tried)
            fields = with_solution(blank, solution)
            if fields in tried or (solution["peak"] > cap * 1.15 and not best):
                break
            tried.append(fields)
            check_against_survey(fields, survey, search.leaves_gradients_alone)
            last = self._judge(dict(fields), self._trace(plan=fields))
            seconds = solution["seconds"] * (1 if last.is_calm else _SLOWDOWN_BY_RETRIES)
            if last.fits and (best is None or seconds < best[2]):
                best = last, solution, seconds
            if last.is_calm:
                target = min(target, solution["peak"]) + cap - last.unlimited - cap // 200
                better = search.fastest(target, host, effort=500) if round_ == 0 else None
                if not better or better["seconds"] > 0.985 * solution["seconds"]:
                    break
            elif best and best[0].is_calm:
                break
            else:
                over = (
                    last.unlimited if last.fits else min(last.unlimited, last.predicted["needed"] + cap // 50)
                ) - cap
                target = min(target, solution["peak"]) - max(over, 0) - cap // 200 * 2**round_
        return best[:2] if best else last

    def run(self) -> tuple[Plan, Traced]:
        least, *more = sorted({min(int(self._limits.device * share), _MOST_LOGIT_BYTES) for share in _LOGIT_SHARES})
        wishes = _NO_WISHES | {"logit_bytes": 0 if self._limits.exact else least}
        traced, survey = self._survey(wishes)
        for allocator in dict.fromkeys((self._own_allocator, self._allocator)):
            blank: Fields = self._blank(survey, allocator) | {"chunked_losses": []}
            as_it_is = self._judge(blank, self._plain)
            if as_it_is.is_calm or (as_it_is.fits and allocator == self._allocator):
                return self._finish(as_it_is, None, None)
        if not survey["optimizers"][0]:
            self._notes.append(
                "The optimizer is not one that can be stepped in parts, so the model's state stays on the GPU."
            )
        while True:
            search = _core.Planner(traced.trace, survey, self._settings.gpu, self._limits.exact)
            blank = self._blank(survey, self._allocator)
            outcome = self._confirm(blank, survey, search)
            if isinstance(outcome, tuple):
                return self._finish(*self._with_larger_loss_chunks(*outcome, search, wishes, more))
            if not (further := self._last_resort(wishes, survey)):
                raise self._floor(blank, search)
            wishes |= further
            traced, survey = self._survey(wishes)

    def _with_larger_loss_chunks(
        self, best: _Finalist, solution: Fields, search: _core.Planner, wishes: Fields, rooms: list[int]
    ) -> tuple[_Finalist, Fields, _core.Planner]:
        """A small chunk takes longer to launch than to compute."""
        unplanned = _core.seconds_per_step(self._plain.trace, self._settings.gpu)
        for room in rooms if best.fields["chunked_losses"] else ():
            if search.untouched()["seconds"] - unplanned < _COSTLY * solution["seconds"]:
                break
            traced, survey = self._survey(wishes | {"logit_bytes": room})
            other = _core.Planner(traced.trace, survey, self._settings.gpu, self._limits.exact)
            outcome = self._confirm(self._blank(survey, self._allocator), survey, other)
            if not (isinstance(outcome, tuple) and outcome[0].is_calm and outcome[1]["seconds"] < solution["seconds"]):
                break
            (best, solution), search = outcome, other
        return best, solution, search

    def _last_resort(self, wishes: Fields, survey: Fields) -> Fields:
        """Token chunks, and after them ever smaller micro-batches."""
        if not self._limits.exact and not survey["token_chunks"] and not survey["micro_batches"]:
            # A survey of its own, since no op that is watched can be recomputed.
            token_wise = self._survey(wishes | {"watches_tokens": True})[1]["token_wise"]
            room = self._limits.device // 64
            if rows := {path: max(64, room // widest // 64 * 64) for path, widest in token_wise.items()}:
                return {"token_chunks": [{"module": path, "rows": count} for path, count in rows.items()]}
        rows = survey["batches"] | {each["module"]: each["rows"] for each in survey["micro_batches"]}
        if not self._limits.micro_batches or max(rows.values(), default=0) <= 1:
            return {}
        return {"micro_batches": [{"module": path, "rows": -(-count // 2)} for path, count in rows.items()]}

    def follow(self, choices: Mapping[str, str]) -> tuple[Plan, Traced]:
        """Checks and predicts what another planner chose."""
        survey = self._survey(dict(_NO_WISHES))[1]
        fields = self._blank(survey, self._allocator) | {"segments": segments_for(choices, survey)}
        check_against_survey(fields, survey, leaves_gradients_alone=False)
        chosen = self._judge(fields, self._trace(plan=fields))
        if not chosen.fits:
            needed = format_size(chosen.predicted["needed"] + _PAGE)
            raise DoesNotFit(f"These choices need {needed}, and the limit is {format_size(self._limits.device)}.")
        plan = self._finish(chosen, None, None)[0].to_dict()
        unplanned = _core.replay(self._plain.trace, without_limit(self._allocator))["reserved"]
        plan["predicted"]["seconds_per_step"] = _core.seconds_per_step(chosen.traced.trace, self._settings.gpu)
        cost = plan["predicted"]["seconds_per_step"] - plan["unplanned"]["seconds_per_step"]
        what = f"the choices given for {len(choices)} blocks"
        plan["measures"].append({"what": what, "saves": unplanned - chosen.unlimited, "seconds": cost})
        plan["assumptions"].append("The step time leaves out any wait for offloaded activations.")
        return Plan(plan), chosen.traced

    def _floor(self, blank: Fields, search: _core.Planner) -> DoesNotFit:
        fields = with_solution(blank, search.leanest(self._limits.host))
        traced = self._trace(plan=fields)
        predicted: dict[str, Any] = self._judge(fields, traced).predicted
        site = traced.trace.site(predicted["peak"]["site"])
        parts = sorted(predicted["categories"].items(), key=lambda item: -item[1])
        held = ", ".join(f"{format_size(size)} of {name.replace('_', ' ')}" for name, size in parts[:3] if size)
        where = ", ".join(filter(None, (site["phase"], site["op"], site["module"], site["line"])))
        floor = (predicted["needed"] or predicted["peaks"]["reserved"]) + _PAGE
        return DoesNotFit(
            f"No plan fits {format_size(self._limits.device)}. The leanest needs {format_size(floor)} ({floor} bytes). "
            f"At its peak ({where}) it holds {held}. Lower the batch size or sequence length"
            + (", or raise --host-budget." if not self._limits.assumptions else ".")
        )


def make_plan(
    plain: Traced,
    trace: Callable[..., Traced],
    settings: Settings,
    limits: Limits,
    choices: Mapping[str, str] | None = None,
) -> tuple[Plan, Traced]:
    """The plan and its trace. `trace` runs the program again, with a `survey` or under a `plan`."""
    planning = _Planning(plain, trace, settings, limits)
    return planning.run() if choices is None else planning.follow(choices)
