"""Ranks every way to factor the GPUs, and confirms the best by tracing the real sharded program."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from memplan import _core
from memplan._parallel.layout import DEGREES, FORMAT, Layouts
from memplan._parallel.parts import Survey
from memplan._parallel.request import Request
from memplan._scenarios import scenario_for
from memplan._sizes import format_size
from memplan._trace_script import Traced
from memplan.errors import ScriptFailed

Fields = dict[str, Any]
Degrees = tuple[int, int, int, int]
_FINALISTS = 2
_MOST_ATTEMPTS = 8
_OPTIMISM = 0.75
_LARGEST_MICRO_BATCH = 64
_MODULES = ["torch.distributed.fsdp", "torch.distributed.pipelining", "memplan._worker.sharded_jobs"]


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _factorings(gpus: int) -> Iterator[Degrees]:
    for pp in _divisors(gpus):
        for tp in _divisors(gpus // pp):
            yield from ((dp, gpus // pp // tp // dp, tp, pp) for dp in _divisors(gpus // pp // tp))


def _named(degrees: Degrees) -> Fields:
    return dict(zip(DEGREES, degrees, strict=True))


def _fitting(found: dict[Degrees, Fields | str]) -> dict[Degrees, Fields]:
    return {degrees: each for degrees, each in found.items() if isinstance(each, dict)}


def _seconds(layout: Fields) -> float:
    return float(layout["seconds_per_step"])


class Search:
    """`run` traces one of _worker/sharded_jobs.py."""

    def __init__(self, run: Callable[..., Traced], request: Request, tell: Callable[[str], None]) -> None:
        self._run, self._request, self._tell = run, request, tell
        self.survey = Survey(run(sharded={"mixed_precision": request.mixed_precision}, modules=_MODULES))
        self._workloads: dict[int, tuple[_core.Workload, list[tuple[int, str]]]] = {}
        self._broken: dict[tuple[str, int], str] = {}  # by a degree's name and value
        self._traced: dict[Degrees, tuple[float, Traced]] = {}  # traced over modelled, and the worst rank
        self._understated = 1.0  # the most by which a trace has passed the model

    def _obstacle(self, degrees: Degrees) -> str | None:
        (dp, shard, tp, pp), facts, batch = degrees, self.survey.facts, self._request.batch
        layers = len(self.survey.anatomy["layers"])
        if tp > 1 and not self.survey.anatomy["tensor_plan"]:
            return "the model has no tensor-parallel plan over plain linear layers"
        for what, count in facts["divisors"].items():
            if count % tp:
                return f"tp {tp} does not divide the {count} {what}"
        if pp > 1 and (self._request.is_portable or facts["pipeline_obstacle"]):
            return (
                f"no pipeline can be made: {facts['pipeline_obstacle'] or 'the exported settings cannot express one'}"
            )
        if pp > max(1, layers):
            return f"there are more stages than the {layers} layers"
        if batch % (dp * shard):
            return f"the batch of {batch} does not divide among {dp * shard} data-parallel ranks"
        if batch // (dp * shard) < pp:
            return "a rank has fewer rows than the pipeline has stages"
        return self._broken.get(("tp", tp)) or self._broken.get(("pp", pp))

    def workload(self, tp: int) -> tuple[_core.Workload, list[tuple[int, str]]]:
        """With the rows and the output of each variant."""
        if tp not in self._workloads:
            request = self._request
            variants = {
                (rows, output): variant
                for rows in _divisors(request.batch)
                if rows <= _LARGEST_MICRO_BATCH
                for output, variant in self.survey.variants(tp, rows, not request.is_portable).items()
            }
            costs = self.survey.optimizer_cost(request.settings.gpu), request.cluster()
            workload = _core.Workload(list(variants.values()), *costs, request.batch, request.is_portable)
            self._workloads[tp] = workload, list(variants)
        return self._workloads[tp]

    def _limit(self, degrees: Degrees) -> int:
        return self._request.limit(
            sum(degree > 1 for degree in degrees) + (degrees[3] > 1 and self.survey.facts["tied"] > 0)
        )

    def _model(self, degrees: Degrees, scale: float | None = None) -> Fields | str:
        """The fastest layout that fits by the model, or why there is none. `scale` corrects the model's peaks."""
        scale = scale or self._understated
        if obstacle := self._obstacle(degrees):
            return obstacle
        (workload, variants), limit = self.workload(degrees[2]), self._limit(degrees)
        found = workload.best_layout(degrees, int(limit / scale))
        if found is None:
            return "its rows do not divide into a micro-batch for each stage"
        for stage in found["stages"]:
            stage["peak_reserved"] = int(stage["peak_reserved"] * scale)
        peak = max(stage["peak_reserved"] for stage in found["stages"])
        if peak > limit:
            return f"at its leanest it needs about {format_size(peak)}, and may reserve {format_size(limit)}"
        rows, output = variants[found.pop("variant")]
        fixed = {"mixed_precision": self._request.mixed_precision, "allocator": self._request.allocator}
        return (
            _named(degrees)
            | {"micro_batch": rows, "output": output, "peak_reserved": peak, "confirmed": False}
            | found
            | fixed
        )

    def trace_stage(self, layout: Fields, stage: int) -> Traced:
        gpus = math.prod(layout[name] for name in DEGREES)
        place = stage * gpus // layout["pp"], gpus, self._request.world.node_size
        return self._run(sharded={"layout": layout, "anatomy": self.survey.anatomy}, rank=place, modules=_MODULES)

    def _confirm(self, degrees: Degrees, layout: Fields) -> bool:
        """Puts traced peaks in place of modelled ones. The first and last stages differ in kind from the rest."""
        stages, limit = layout["stages"], self._limit(degrees)
        fullest = sorted(range(1, len(stages) - 1), key=lambda index: -stages[index]["peak_reserved"])[:1]
        scenario = scenario_for(self._request.settings.gpu, layout["allocator"], max(1, limit))
        traces, errors = {}, []
        for index in dict.fromkeys([*fullest, 0, len(stages) - 1]):
            traces[index] = self.trace_stage(layout, index)
            predicted = _core.predict(traces[index].trace, scenario)
            if predicted["verdict"] != "fits":
                self._understated *= max(1, predicted["whole_run"]["reserved"] / stages[index]["peak_reserved"]) * 1.02
                return False
            errors.append(predicted["peaks"]["reserved"] / stages[index]["peak_reserved"])
            stages[index]["peak_reserved"] = predicted["peaks"]["reserved"]
        # The other stages in between hold no more than the fullest of them.
        for index in set(range(len(stages))) - set(traces):
            stages[index]["peak_reserved"] = min(stages[index]["peak_reserved"], stages[fullest[0]]["peak_reserved"])
        self._traced[degrees] = max(errors), traces[max(traces, key=lambda index: stages[index]["peak_reserved"])]
        layout.update(confirmed=True, peak_reserved=max(stage["peak_reserved"] for stage in stages))
        return True

    def _rank(
        self, among: list[Degrees], finalists: int, order: Callable[[Fields], Any]
    ) -> dict[Degrees, Fields | str]:
        confirmed: dict[Degrees, Fields] = {}
        found = {degrees: self._model(degrees) for degrees in among}
        for _ in range(_MOST_ATTEMPTS):
            fitting = _fitting(found)
            best = sorted(fitting, key=lambda degrees: order(fitting[degrees]))[:finalists]
            if not (degrees := next((each for each in best if each not in confirmed), None)):
                return found
            self._tell("tracing " + ", ".join(f"{name} {value}" for name, value in _named(degrees).items()))
            try:
                if self._confirm(degrees, fitting[degrees]):
                    confirmed[degrees] = fitting[degrees]
                    continue
            except ScriptFailed as error:
                name = "tp" if degrees[2] > 1 else "pp"
                if _named(degrees)[name] == 1:
                    raise
                self._broken[name, _named(degrees)[name]] = f"under that {name}, {str(error).splitlines()[0]}"
            found = {degrees: confirmed.get(degrees) or self._model(degrees) for degrees in among}
        unsure = "its like did not fit when traced"
        return {
            degrees: confirmed.get(degrees) or (each if isinstance(each, str) else unsure)
            for degrees, each in found.items()
        }

    def _tighten(self, found: dict[Degrees, Fields | str], degrees: Degrees) -> None:
        """The model errs on the large side, so a trace may show room for a faster layout of the same degrees."""
        layout, understated = found[degrees], self._understated
        bolder = self._model(degrees, self._traced[degrees][0] * understated * 1.03)
        if isinstance(layout, dict) and isinstance(bolder, dict):
            is_faster = bolder["seconds_per_step"] < 0.98 * layout["seconds_per_step"]
            found[degrees] = bolder if is_faster and self._confirm(degrees, bolder) else layout
        self._understated = understated

    def _search(self, among: list[Degrees]) -> dict[Degrees, Fields | str]:
        found = self._rank(among, _FINALISTS, _seconds)
        if fitting := _fitting(found):
            self._tighten(found, min(fitting, key=lambda degrees: _seconds(fitting[degrees])))
        elif self._understated == 1:
            # For the same reason, the near misses get a trace too.
            self._understated = _OPTIMISM
            found |= {key: each for key, each in _fitting(self._rank(among, 1, _seconds)).items() if each["confirmed"]}
            self._understated = max(1, self._understated)
        return found

    def worst_rank(self, layout: Fields) -> Traced | None:
        return next(
            (traced for key, (_, traced) in self._traced.items() if _named(key).items() <= layout.items()), None
        )

    def _nearest(self) -> Fields | None:
        """On these GPUs if there is one, and else on the closest number of them."""
        gpus, wanted = self._request.world.size, self._request.degrees

        def distance(layout: Fields) -> tuple[float, float]:
            return sum(abs(math.log(layout[name] / value)) for name, value in wanted.items()), layout[
                "seconds_per_step"
            ]

        for count in sorted({gpus, *(1 << power for power in range(18))}, key=lambda n: (abs(math.log(n / gpus)), -n)):
            found = self._rank(list(_factorings(count)), 1, distance)
            if fitting := _fitting(found):
                return min(fitting.values(), key=distance)
        return None

    def run(self) -> Layouts:
        request = self._request
        among = [each for each in _factorings(request.world.size) if request.degrees.items() <= _named(each).items()]
        found = self._search(among)
        layouts = sorted(_fitting(found).values(), key=_seconds)
        rejected = [_named(degrees) | {"reason": each} for degrees, each in found.items() if isinstance(each, str)]
        if not among:
            reason = f"no degrees that include these multiply to {request.world.size}"
            rejected = [dict.fromkeys(DEGREES, 1) | request.degrees | {"reason": reason}]
        notes = [
            "A traced figure is of the real sharded program, once each rank holds only its shards; a modelled one is "
            "not confirmed. Fix the degrees to have a layout traced."
        ]
        if host := max((stage["host_bytes"] for each in layouts[:1] for stage in each["stages"]), default=0):
            notes.append(f"The host is taken to have room for {format_size(host)} for each GPU.")
        return self.result(layouts, rejected, None if layouts else self._nearest(), notes)

    def result(
        self,
        layouts: list[Fields],
        rejected: list[Fields],
        nearest: Fields | None,
        notes: list[str],
        verdict: str = "fits",
    ) -> Layouts:
        request = self._request
        return Layouts(
            {
                "format": FORMAT,
                "gpu": request.settings.gpu.name,
                "gpus": request.world.size,
                "batch": request.batch,
                "verdict": verdict if layouts else "does_not_fit",
                "out_of_memory": not layouts,
                "layouts": layouts,
                "rejected": rejected,
                "nearest": nearest,
                "model": self.survey.anatomy,
                "assumptions": [*notes, *request.assumptions(), *self.survey.assumptions],
            }
        )
