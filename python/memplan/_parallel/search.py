"""Ranks every way to factor the GPUs, and confirms the best by tracing the real sharded program."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

from msgspec.structs import replace

from memplan._base.errors import ScriptFailed, Unsupported
from memplan._base.sizes import format_size
from memplan._formats.job import LayoutProgram, ParallelSurveyProgram, Program, Rank, UnsplitModel
from memplan._formats.layouts import Degrees, LayoutData, LayoutsData, Rejection
from memplan._formats.trace_properties import properties_of
from memplan._native import _core
from memplan._parallel.exports import Exporter
from memplan._parallel.measures import SHARE_OF_HOST_LINK
from memplan._parallel.modelling import LayoutModel, factorings
from memplan._parallel.parts import ModelCosts
from memplan._parallel.request import Request
from memplan._parallel.text import degrees_text
from memplan._reports.scenarios import scenario_for, without_limit
from memplan._tracing.traced import Traced
from memplan._tracing.warm import WarmTracer

# For each choice of degrees: its best layout, or why it has none.
Outcomes: TypeAlias = dict[Degrees, LayoutData | str]
Order: TypeAlias = Callable[[LayoutData], tuple[float, ...]]

_FINALISTS = 2
_MOST_ATTEMPTS = 8
# If nothing fits by the model, its peaks are scaled by this, so that the near misses get a trace.
_OPTIMISM = 0.75
# The report shows so many layouts, and for those the imbalance at which they stop fitting is worked out.
_DETAILED = 10
# The allocator's holes go on shifting for a few steps after the optimizer has made its state.
_SETTLING_STEPS = 3


def _fitting(found: Outcomes) -> list[LayoutData]:
    return [each for each in found.values() if isinstance(each, LayoutData)]


def _settled(traced: Traced) -> Traced:
    return dataclasses.replace(traced, trace=traced.trace.with_last_step_repeated(_SETTLING_STEPS))


def _by_speed(layout: LayoutData) -> tuple[float]:
    return (layout.seconds_per_step,)


@dataclasses.dataclass(frozen=True)
class _Confirmation:
    worst_rank: Traced
    traced_over_modelled: float  # the highest ratio of peaks among the traced stages


class Search:
    def __init__(self, tracer: WarmTracer, model: UnsplitModel, request: Request, tell: Callable[[str], None]) -> None:
        self._tracer, self._model, self._request, self._tell = tracer, model, request, tell
        survey = ParallelSurveyProgram(model, request.mixed_precision, "torchtitan" in request.tools)
        self.costs = ModelCosts(tracer.trace(survey))
        self.exporter = model.config and Exporter(model.config, model.length, request.world.node_size, self.costs)
        self._modelled = LayoutModel(self.costs, model, request)
        self._confirmations: dict[Degrees, _Confirmation] = {}
        # Modelled peaks are multiplied by this. It grows each time that a trace shows the model to be too low.
        self._correction = 1.0
        # A tool's run differs from the model in its own way under each choice of degrees, so each has a further factor.
        self._tool_corrections: dict[Degrees, float] = {}

    def model(self, degrees: Degrees, correction: float | None = None) -> LayoutData | str:
        """The fastest layout that fits by the memory model, or why there is none."""
        return self._modelled.best(degrees, correction or self._correction * self._tool_corrections.get(degrees, 1))

    def _programs(self, layout: LayoutData) -> list[Program]:
        """The runs that stand for a layout: each tool's own if it is to be exported, and else memplan's."""
        own = LayoutProgram(self._model, layout, self.costs.anatomy)
        if not (exporter := self.exporter) or not self._request.tools:
            return [own]
        return [
            own if exporter.why_untraced(tool) else exporter.program(tool, layout)
            for tool in sorted(self._request.tools)
        ]

    def trace_stage(self, layout: LayoutData, stage: int) -> Traced:
        """The run that reserves the most, if there are several."""
        # The first rank of a ring never attends to another's keys with all of its queries, and the second does.
        number = stage * layout.gpus // layout.pp + (layout.tp if layout.cp > 1 else 0)
        rank = Rank(number, layout.gpus, self._request.world.node_size)
        traces = [_settled(self._tracer.trace(program, rank=rank)) for program in self._programs(layout)]
        if len(traces) == 1:
            return traces[0]
        return max(traces, key=lambda each: _core.replay(each.trace, without_limit(layout.allocator))["reserved"])

    def _distrust(self, layout: LayoutData, factor: float) -> None:
        if self._request.tools:
            self._tool_corrections[layout.degrees] = self._tool_corrections.get(layout.degrees, 1) * factor
        else:
            self._correction *= factor

    def _confirm(self, layout: LayoutData) -> LayoutData | None:
        """The layout with traced peaks in place of modelled ones, or None if a traced stage does not fit.

        The first and last stages have parts that the others lack, so both are traced, with the fullest of the rest.
        """
        modelled = [stage.peak_reserved for stage in layout.stages]
        fullest = sorted(range(1, layout.pp - 1), key=lambda index: -modelled[index])[:1]
        traces, peaks = {}, {}
        for index in dict.fromkeys([*fullest, 0, layout.pp - 1]):
            traces[index] = self.trace_stage(layout, index)
            own_limit = self._request.limit(properties_of(traces[index].trace).communicator_uses)
            limit = max(1, min(own_limit, self._modelled.limit(layout)))
            predicted = _core.predict(
                traces[index].trace, scenario_for(self._request.settings.gpu, layout.allocator, limit)
            )
            # Expandable segments can pass their cap by one page without failing.
            if predicted["verdict"] != "fits" or predicted["peaks"]["reserved"] > limit:
                self._distrust(layout, max(1, predicted["whole_run"]["reserved"] / modelled[index]) * 1.02)
                return None
            peaks[index] = predicted["peaks"]["reserved"]
        self._confirmations[layout.degrees] = _Confirmation(
            traces[max(peaks, key=peaks.__getitem__)], max(peak / modelled[index] for index, peak in peaks.items())
        )
        # A middle stage that was not traced holds no more than the fullest one does.
        stages = [
            replace(stage, peak_reserved=peaks[i] if i in peaks else min(modelled[i], peaks[fullest[0]]))
            for i, stage in enumerate(layout.stages)
        ]
        return replace(layout, stages=stages, peak_reserved=max(peaks.values()), confirmed=True)

    def _rank(self, among: list[Degrees], finalists: int, order: Order) -> Outcomes:
        """Models every choice of degrees, and traces the best until so many `finalists` are confirmed."""
        confirmed: Outcomes = {}
        found = {degrees: self.model(degrees) for degrees in among}
        for _ in range(_MOST_ATTEMPTS):
            best = sorted(_fitting(found), key=order)[:finalists]
            if not (layout := next((each for each in best if not each.confirmed), None)):
                return found
            self._tell(f"tracing {degrees_text(layout)}")
            try:
                if traced := self._confirm(layout):
                    found[layout.degrees] = confirmed[layout.degrees] = traced
                    continue
            except (ScriptFailed, Unsupported) as error:
                if not self._modelled.rule_out(layout, str(error).splitlines()[0]):
                    raise
            found = {degrees: confirmed.get(degrees) or self.model(degrees) for degrees in among}
        unsure = "its like did not fit when traced"
        return {
            degrees: confirmed.get(degrees) or (each if isinstance(each, str) else unsure)
            for degrees, each in found.items()
        }

    def _tighten(self, layout: LayoutData) -> LayoutData:
        """Where the model was too high, a trace shows room for a faster layout of the same degrees."""
        correction, error = self._correction, self._confirmations[layout.degrees].traced_over_modelled
        bolder = self.model(layout.degrees, error * correction * 1.03)
        if isinstance(bolder, LayoutData) and bolder.seconds_per_step < 0.98 * layout.seconds_per_step:
            layout = self._confirm(bolder) or layout
        self._correction = correction
        return layout

    def _search(self, among: list[Degrees]) -> Outcomes:
        found = self._rank(among, _FINALISTS, _by_speed)
        if fitting := _fitting(found):
            fastest = min(fitting, key=_by_speed)
            found[fastest.degrees] = fastest if self._request.tools else self._tighten(fastest)
        elif self._correction == 1:
            self._correction = _OPTIMISM
            found |= {each.degrees: each for each in _fitting(self._rank(among, 1, _by_speed)) if each.confirmed}
            self._correction = max(1, self._correction)
        return found

    def worst_rank(self, layout: LayoutData) -> Traced | None:
        confirmation = self._confirmations.get(layout.degrees)
        return confirmation.worst_rank if confirmation else None

    def _nearest(self) -> LayoutData | None:
        """The working layout that is most like the one asked for: on these GPUs, or else on the closest number."""
        gpus, wanted = self._request.world.size, self._request.fixed.degrees

        def distance(layout: LayoutData) -> tuple[float, float]:
            apart = sum(abs(math.log(layout.by_name[name] / value)) for name, value in wanted.items())
            return apart, layout.seconds_per_step

        for count in sorted({gpus, *(1 << power for power in range(18))}, key=lambda n: (abs(math.log(n / gpus)), -n)):
            if fitting := _fitting(self._rank(list(factorings(count)), 1, distance)):
                return min(fitting, key=distance)
        return None

    def run(self) -> LayoutsData:
        gpus, fixed = self._request.world.size, self._request.fixed.degrees
        among = [each for each in factorings(gpus) if fixed.items() <= each.by_name.items()]
        found = self._search(among)
        layouts = sorted(_fitting(found), key=_by_speed)
        for index, each in enumerate(layouts[:_DETAILED]):
            if each.ep > 1:
                layouts[index] = replace(each, largest_imbalance=self._modelled.largest_imbalance(each))
        rejected = [Rejection(**key.by_name, reason=each) for key, each in found.items() if isinstance(each, str)]
        if not among:
            reason = f"no degrees that include these multiply to {gpus}"
            rejected = [Rejection(**Degrees.of(fixed).by_name, reason=reason)]
        notes = [
            "A traced figure is of the real sharded program, once each rank holds only its shards; a modelled one is "
            "not confirmed. Fix the degrees to have a layout traced."
        ]
        if self._model.config and self._model.config.compiled and not self._request.tools:
            notes.append("In a traced figure each layer is compiled: call .compile() on it. A modelled one is eager.")
        if layouts and self.exporter:
            notes += [self.exporter.advice(tool, layouts[0]) for tool in sorted(self._request.tools)]
        if any(each.ep > 1 for each in layouts):
            notes.append(
                "Under ep, the busiest rank is taken to get more than an even share of the tokens in every layer, by "
                "the factor that --imbalance sets. The factor at which a layout stops fitting is modelled."
            )
        if host := max((stage.host_bytes for each in layouts[:1] for stage in each.stages), default=0):
            notes.append(f"The host is taken to have room for {format_size(host)} for each GPU.")
        if gpus > 1 and any(plan.offload for each in layouts for stage in each.stages for plan in stage.plans):
            notes.append(f"Offloaded activations are taken to get {SHARE_OF_HOST_LINK:.0%} of the link to the host.")
        return self.result(layouts, rejected, None if layouts else self._nearest(), notes)

    def result(
        self, layouts: list[LayoutData], rejected: list[Rejection], nearest: LayoutData | None, notes: list[str]
    ) -> LayoutsData:
        request = self._request
        return LayoutsData(
            gpu=request.settings.gpu.name,
            gpus=request.world.size,
            batch=request.batch,
            verdict="fits" if layouts else "does_not_fit",
            out_of_memory=not layouts,
            layouts=layouts,
            rejected=rejected,
            nearest=nearest,
            model=self.costs.anatomy,
            assumptions=[*notes, *request.assumptions(), *self.costs.assumptions],
        )
