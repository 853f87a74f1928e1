"""Ranks every way to factor the GPUs, and confirms the best by tracing the real sharded program."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

from msgspec.structs import replace

from memplan._base.errors import ScriptFailed
from memplan._base.sizes import format_size
from memplan._formats.job import LayoutProgram, ParallelSurveyProgram, Rank, UnsplitModel
from memplan._formats.layouts import Degrees, LayoutData, LayoutsData, Rejection, StageData
from memplan._native import _core
from memplan._parallel.parts import ModelCosts
from memplan._parallel.request import Request
from memplan._parallel.text import degrees_text
from memplan._parallel.workload import Variant, Workload
from memplan._reports.scenarios import scenario_for
from memplan._tracing.traced import Traced
from memplan._tracing.warm import WarmTracer

# For each choice of degrees: its best layout, or why it has none.
Outcomes: TypeAlias = dict[Degrees, LayoutData | str]
Order: TypeAlias = Callable[[LayoutData], tuple[float, ...]]

_FINALISTS = 2
_MOST_ATTEMPTS = 8
# If nothing fits by the model, its peaks are scaled by this, so that the near misses get a trace.
_OPTIMISM = 0.75
_LARGEST_MICRO_BATCH = 64


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def factorings(gpus: int) -> Iterator[Degrees]:
    for pp in _divisors(gpus):
        for tp in _divisors(gpus // pp):
            data_parallel = gpus // pp // tp
            yield from (Degrees(dp=dp, shard=data_parallel // dp, tp=tp, pp=pp) for dp in _divisors(data_parallel))


def _fitting(found: Outcomes) -> list[LayoutData]:
    return [each for each in found.values() if isinstance(each, LayoutData)]


def _by_speed(layout: LayoutData) -> tuple[float]:
    return (layout.seconds_per_step,)


@dataclasses.dataclass(frozen=True)
class _Confirmation:
    worst_rank: Traced
    traced_over_modelled: float  # the highest ratio of peaks among the traced stages


class Search:
    def __init__(self, tracer: WarmTracer, model: UnsplitModel, request: Request, tell: Callable[[str], None]) -> None:
        self._tracer, self._model, self._request, self._tell = tracer, model, request, tell
        self.costs = ModelCosts(tracer.trace(ParallelSurveyProgram(model, request.mixed_precision)))
        self._workloads: dict[int, tuple[_core.Workload, list[Variant]]] = {}  # by tensor degree
        self._broken: dict[tuple[str, int], str] = {}  # the errors that traces met, by a degree's name and value
        self._confirmations: dict[Degrees, _Confirmation] = {}
        # Modelled peaks are multiplied by this. It grows each time that a trace shows the model to be too low.
        self._correction = 1.0

    def _obstacle(self, degrees: Degrees) -> str | None:
        """Why no layout can have these degrees, whatever its memory."""
        anatomy, facts, batch = self.costs.anatomy, self.costs.facts, self._request.batch
        config = self._model.config
        if max(degrees.tp, degrees.pp) > 1 and config and (config.is_quantised or config.liger):
            return "quantised layers and Liger's kernels need whole tensors, and the whole model on one rank"
        if degrees.shard > 1 and facts.has_integer_weights:
            return "FSDP cannot split weights that are stored as integers"
        if degrees.tp > 1 and not anatomy.tensor_styles:
            return "the model has no tensor-parallel plan over plain linear layers"
        for divisor in facts.divisors:
            if divisor.count % degrees.tp:
                return f"tp {degrees.tp} does not divide the {divisor.count} {divisor.what}"
        if degrees.pp > 1 and (self._request.is_portable or facts.pipeline_obstacle):
            return f"no pipeline can be made: {facts.pipeline_obstacle or 'the exported settings cannot express one'}"
        if degrees.pp > max(1, len(anatomy.layers)):
            return f"there are more stages than the {len(anatomy.layers)} layers"
        if batch % degrees.data_parallel:
            return f"the batch of {batch} does not divide among {degrees.data_parallel} data-parallel ranks"
        if batch // degrees.data_parallel < degrees.pp:
            return "a rank has fewer rows than the pipeline has stages"
        return self._broken.get(("tp", degrees.tp)) or self._broken.get(("pp", degrees.pp))

    def _workload(self, tp: int) -> tuple[_core.Workload, list[Variant]]:
        if tp not in self._workloads:
            request = self._request
            variants = [
                variant
                for rows in _divisors(request.batch)
                if rows <= _LARGEST_MICRO_BATCH
                for variant in self.costs.variants(tp, rows, may_chunk=not request.is_portable)
            ]
            workload = Workload(
                variants=variants,
                optimizer=self.costs.optimizer_cost(request.settings.gpu),
                cluster=request.cluster,
                batch=request.batch,
                is_portable=request.is_portable,
            )
            self._workloads[tp] = _core.Workload(workload), variants
        return self._workloads[tp]

    def _limit(self, degrees: Degrees) -> int:
        # Each degree above 1 has a communicator, and the two ends of a pipeline have one more if they share a weight.
        communicators = sum(degree > 1 for degree in degrees.by_name.values())
        return self._request.limit(communicators + (degrees.pp > 1 and self.costs.facts.tied > 0))

    def model(self, degrees: Degrees, correction: float | None = None) -> LayoutData | str:
        """The fastest layout that fits by the memory model, or why there is none."""
        correction = correction or self._correction
        if obstacle := self._obstacle(degrees):
            return obstacle
        (workload, variants), limit = self._workload(degrees.tp), self._limit(degrees)
        found = workload.best_layout(degrees, int(limit / correction))
        if found is None:
            return "its rows do not divide into a micro-batch for each stage"
        stages = [
            replace(StageData(**each), peak_reserved=int(each["peak_reserved"] * correction))
            for each in found["stages"]
        ]
        peak = max(stage.peak_reserved for stage in stages)
        if peak > limit:
            return f"at its leanest it needs about {format_size(peak)}, and may reserve {format_size(limit)}"
        variant = variants[found["variant"]]
        return LayoutData(
            **degrees.by_name,
            micro_batch=variant.rows,
            micro_batches=found["micro_batches"],
            accumulation=found["accumulation"],
            offload_state=found["offload_state"],
            output=variant.output,
            mixed_precision=self._request.mixed_precision,
            allocator=self._request.allocator,
            stages=stages,
            peak_reserved=peak,
            seconds_per_step=found["seconds_per_step"],
            confirmed=False,
        )

    def trace_stage(self, layout: LayoutData, stage: int) -> Traced:
        rank = Rank(stage * layout.gpus // layout.pp, layout.gpus, self._request.world.node_size)
        return self._tracer.trace(LayoutProgram(self._model, layout, self.costs.anatomy), rank=rank)

    def _confirm(self, layout: LayoutData) -> LayoutData | None:
        """The layout with traced peaks in place of modelled ones, or None if a traced stage does not fit.

        The first and last stages have parts that the others lack, so both are traced, with the fullest of the rest.
        """
        modelled = [stage.peak_reserved for stage in layout.stages]
        fullest = sorted(range(1, layout.pp - 1), key=lambda index: -modelled[index])[:1]
        scenario = scenario_for(self._request.settings.gpu, layout.allocator, max(1, self._limit(layout)))
        traces, peaks = {}, {}
        for index in dict.fromkeys([*fullest, 0, layout.pp - 1]):
            traces[index] = self.trace_stage(layout, index)
            predicted = _core.predict(traces[index].trace, scenario)
            if predicted["verdict"] != "fits":
                self._correction *= max(1, predicted["whole_run"]["reserved"] / modelled[index]) * 1.02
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
            except ScriptFailed as error:
                # The model's own code may fail under tensor or pipeline parallelism, which rules out that degree.
                name, degree = ("tp", layout.tp) if layout.tp > 1 else ("pp", layout.pp)
                if degree == 1:
                    raise
                self._broken[name, degree] = f"under that {name}, {str(error).splitlines()[0]}"
            found = {degrees: confirmed.get(degrees) or self.model(degrees) for degrees in among}
        unsure = "its like did not fit when traced"
        return {
            degrees: confirmed.get(degrees) or (each if isinstance(each, str) else unsure)
            for degrees, each in found.items()
        }

    def _tighten(self, layout: LayoutData) -> LayoutData:
        """The model errs on the large side, so a trace may show room for a faster layout of the same degrees."""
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
            found[fastest.degrees] = self._tighten(fastest)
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
        gpus, wanted = self._request.world.size, self._request.fixed_degrees

        def distance(layout: LayoutData) -> tuple[float, float]:
            apart = sum(abs(math.log(layout.by_name[name] / value)) for name, value in wanted.items())
            return apart, layout.seconds_per_step

        for count in sorted({gpus, *(1 << power for power in range(18))}, key=lambda n: (abs(math.log(n / gpus)), -n)):
            if fitting := _fitting(self._rank(list(factorings(count)), 1, distance)):
                return min(fitting, key=distance)
        return None

    def run(self) -> LayoutsData:
        gpus, fixed = self._request.world.size, self._request.fixed_degrees
        among = [each for each in factorings(gpus) if fixed.items() <= each.by_name.items()]
        found = self._search(among)
        layouts = sorted(_fitting(found), key=_by_speed)
        rejected = [Rejection(**key.by_name, reason=each) for key, each in found.items() if isinstance(each, str)]
        if not among:
            reason = f"no degrees that include these multiply to {gpus}"
            rejected = [Rejection(**Degrees.of(fixed).by_name, reason=reason)]
        notes = [
            "A traced figure is of the real sharded program, once each rank holds only its shards; a modelled one is "
            "not confirmed. Fix the degrees to have a layout traced."
        ]
        if self._model.config and self._model.config.compiled:
            notes.append("In a traced figure each layer is compiled: call .compile() on it. A modelled one is eager.")
        if host := max((stage.host_bytes for each in layouts[:1] for stage in each.stages), default=0):
            notes.append(f"The host is taken to have room for {format_size(host)} for each GPU.")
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
