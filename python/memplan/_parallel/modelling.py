"""Finds the fastest layout for each choice of degrees by the model of a stage, with no further trace."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator

from msgspec.structs import replace

from memplan._base.sizes import format_size
from memplan._formats.job import UnsplitModel
from memplan._formats.layouts import Degrees, LayoutData, StageData
from memplan._native import _core
from memplan._parallel.groups import communicators_of
from memplan._parallel.measures import Measures, with_measures
from memplan._parallel.parts import ModelCosts
from memplan._parallel.request import Request
from memplan._parallel.workload import AllDegrees, Split, Variant, Workload

_LARGEST_MICRO_BATCH = 64
# With fewer tokens than this on a rank, the ring's kernels are too small to be worth it.
_FEWEST_RING_TOKENS = 2048
_INTERLEAVES = (1, 2, 3, 4)
_IMBALANCE_STEP = 0.05


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def factorings(gpus: int) -> Iterator[Degrees]:
    for pp in divisors(gpus):
        for tp in divisors(gpus // pp):
            data_parallel = gpus // pp // tp
            yield from (Degrees(dp=dp, shard=data_parallel // dp, tp=tp, pp=pp) for dp in divisors(data_parallel))


class LayoutModel:
    def __init__(self, costs: ModelCosts, model: UnsplitModel, request: Request) -> None:
        self._costs, self._model, self._request = costs, model, request
        self._measures = Measures(costs, request, bool(model.config and model.config.compiled))
        self._workloads: dict[Split, tuple[_core.Workload, list[Variant]]] = {}
        self._limits: dict[AllDegrees, int] = {}
        self._broken: dict[tuple[str, int], str] = {}  # the errors that traces met, by a choice's name and value
        hidden = costs.anatomy.hidden
        self._length = hidden.shape[1] if hidden and len(hidden.shape) > 1 else 1
        # torchtitan has each kind of parallelism that memplan has. The other tools' exports have only some.
        self._is_basic = bool(request.tools - {"torchtitan"})

    def rule_out(self, layout: LayoutData, error: str) -> bool:
        """The model's own code may fail under a kind of parallelism. Returns whether the layout has one to blame."""
        for name in ("interleave", "cp", "ep", "sp", "tp", "pp"):
            if (value := getattr(layout, name)) > (name != "sp"):
                self._broken[name, value] = f"under that {name}, {error}"
                self._workloads.clear()
                return True
        return False

    def _obstacle(self, degrees: Degrees) -> str | None:
        """Why no layout can have these degrees, whatever its memory."""
        anatomy, facts, config, fixed = self._costs.anatomy, self._costs.facts, self._model.config, self._request.fixed
        if max(degrees.tp, degrees.pp) > 1 and config and (config.is_quantised or config.liger):
            return "quantised layers and Liger's kernels need whole tensors, and the whole model on one rank"
        if degrees.shard > 1 and facts.has_integer_weights:
            return "FSDP cannot split weights that are stored as integers"
        if degrees.tp > 1 and not anatomy.tensor_styles:
            return "the model has no tensor-parallel plan over plain linear layers"
        for divisor in facts.divisors:
            if divisor.count % degrees.tp:
                return f"tp {degrees.tp} does not divide the {divisor.count} {divisor.what}"
        if degrees.pp > 1 and (self._is_basic or facts.pipeline_obstacle):
            return f"no pipeline can be made: {facts.pipeline_obstacle or 'the exported settings cannot express one'}"
        if degrees.pp * (fixed.interleave or 1) > max(1, len(anatomy.layers)):
            return f"there are more stages than the {len(anatomy.layers)} layers"
        if (fixed.interleave or 1) > 1 and (
            obstacle := "there is no pipeline" if degrees.pp == 1 else self._chunks_obstacle(fixed.interleave or 1)
        ):
            return f"it cannot be interleaved: {obstacle}"
        if fixed.zero and (degrees.shard == 1 or (degrees.pp > 1 and fixed.zero > 1)):
            return "ZeRO needs shards, and a pipeline keeps whole weights and gradients during a step, as ZeRO-1 does"
        if "DeepSpeed" in self._request.tools and (degrees.tp > 1 or min(degrees.dp, degrees.shard) > 1):
            return "DeepSpeed's settings shard over all ranks or none, with no tp"
        if "Accelerate" in self._request.tools and degrees.tp > 1:
            return "Accelerate 1.15 cannot combine FSDP with the tensor parallelism of transformers 5"
        if "torchtitan" in self._request.tools and degrees.dp > 1 and degrees.shard == 1 and degrees.gpus > degrees.dp:
            return "torchtitan has unsharded replicas only with no other parallelism"
        return self._broken.get(("tp", degrees.tp)) or self._broken.get(("pp", degrees.pp))

    def _chunks_obstacle(self, count: int) -> str | None:
        return (self._costs.facts.interleaving_obstacle if count > 1 else None) or self._broken.get(
            ("interleave", count)
        )

    def _context_obstacle(self, degrees: Degrees, cp: int) -> str | None:
        batch, parts = self._request.batch, degrees.data_parallel // cp
        if cp > 1 and (
            obstacle := "the exported settings have none" if self._is_basic else self._costs.facts.context_obstacle
        ):
            return f"there can be no context parallelism: {obstacle}"
        if degrees.data_parallel % cp:
            return f"cp {cp} does not divide the {degrees.data_parallel} data-parallel ranks"
        if "torchtitan" in self._request.tools and degrees.shard % cp:
            return "torchtitan takes cp out of the ranks that shard"
        if cp > 1 and self._length % (2 * cp):
            return f"cp {cp} cuts a row into {2 * cp} pieces, which do not divide its {self._length} tokens"
        if batch % parts:
            return f"the batch of {batch} does not divide among {parts} data-parallel ranks"
        if batch // parts < degrees.pp:
            return "a rank has fewer rows than the pipeline has stages"
        return self._broken.get(("cp", cp))

    def _sequence_obstacle(self, degrees: Degrees, cp: int) -> str | None:
        if degrees.tp == 1 or self._is_basic:
            return "it needs tp" if degrees.tp == 1 else "the exported settings have none"
        if self._length % (degrees.tp * cp * min(2, cp)):
            return f"the ranks that share a row do not divide its {self._length} tokens"
        return self._costs.facts.sequence_obstacle or self._broken.get(("sp", True))

    def _expert_obstacle(self, degrees: Degrees, ep: int, sp: bool) -> str | None:
        counts, ranks = {each.count for each in self._costs.facts.experts.values()}, degrees.gpus // degrees.pp
        if ep == 1:
            return None
        if not counts or self._is_basic:
            cause = "the exported settings have none" if counts else "the model has no stacked experts"
            return f"there can be no expert parallelism: {cause}"
        if math.gcd(ranks, *counts) % ep:
            return f"ep {ep} has to divide the {min(counts)} experts and a stage's {ranks} ranks"
        if "torchtitan" in self._request.tools and degrees.shard * degrees.tp % ep:
            return "torchtitan takes ep out of the ranks that shard"
        return "ep under tp needs sequence parallelism" if degrees.tp > 1 and not sp else self._broken.get(("ep", ep))

    def _splits(self, degrees: Degrees) -> Iterator[tuple[AllDegrees, Split] | str]:
        """The ways to split rows and experts under these degrees, or for each why it cannot be done."""
        fixed, counts = self._request.fixed, [each.count for each in self._costs.facts.experts.values()]
        worthwhile = [cp for cp in divisors(degrees.data_parallel) if cp * _FEWEST_RING_TOKENS <= self._length]
        # The largest ep is most often the best, and the sooner the best is found, the more can be passed over.
        eps = divisors(math.gcd(degrees.gpus // degrees.pp, *counts))[::-1] if counts else [1]
        for cp, ep in itertools.product([fixed.cp] if fixed.cp else worthwhile or [1], [fixed.ep] if fixed.ep else eps):
            no_sp = self._sequence_obstacle(degrees, cp)
            sp = not no_sp and fixed.sp is not False
            if no_sp and (fixed.sp or (degrees.tp > 1 and "torchtitan" in self._request.tools)):
                yield f"there can be no sequence parallelism: {no_sp}"
            elif obstacle := self._context_obstacle(degrees, cp) or self._expert_obstacle(degrees, ep, sp):
                yield obstacle
            else:
                imbalance = self._request.imbalance_under(ep) if ep > 1 else None
                yield (
                    AllDegrees(**degrees.by_name, cp=cp, ep=ep),
                    Split(tp=degrees.tp, sp=sp, cp=cp, imbalance=imbalance),
                )

    def _workload_of(self, variants: list[Variant]) -> _core.Workload:
        request, fixed = self._request, self._request.fixed
        interleaves = (fixed.interleave,) if fixed.interleave else _INTERLEAVES
        # Only DeepSpeed has settings for the first two stages of ZeRO.
        zero_stages = (3,) if request.tools - {"DeepSpeed"} else (2, 1, 3)
        workload = Workload(
            variants=variants,
            optimizer=self._costs.optimizer_cost(request.settings.gpu),
            cluster=request.cluster,
            batch=request.batch,
            is_portable=bool(request.tools),
            zero_stages=(fixed.zero,) if fixed.zero else zero_stages,
            interleaves=tuple(each for each in interleaves if not self._chunks_obstacle(each)),
        )
        return _core.Workload(workload)

    def _workload(self, split: Split) -> tuple[_core.Workload, list[Variant]]:
        if split not in self._workloads:
            request = self._request
            # Unless it is asked for, splitting several rows has no gain over giving each rank its own.
            most = 1 if split.cp > 1 and not request.fixed.cp else _LARGEST_MICRO_BATCH
            variants = []
            for rows in (each for each in divisors(request.batch) if each <= most):
                alike = self._costs.variants(split, rows, may_chunk=not request.tools)
                options = self._measures.options(split, alike[0])
                variants += [replace(each, options=options) for each in alike]
            self._workloads[split] = self._workload_of(variants), variants
        return self._workloads[split]

    def limit(self, degrees: AllDegrees | LayoutData) -> int:
        """What a rank may reserve."""
        own = AllDegrees(**degrees.by_name, cp=degrees.cp, ep=degrees.ep)
        if own not in self._limits:
            communicators = communicators_of(own, self._request.world.node_size, self._costs.facts.tied > 0)
            self._limits[own] = self._request.limit(communicators)
        return self._limits[own]

    def _best_under(self, degrees: AllDegrees, split: Split, correction: float, to_beat: float) -> LayoutData | None:
        workload, variants = self._workload(split)
        if (found := workload.best_layout(degrees, int(self.limit(degrees) / correction), to_beat)) is None:
            return None
        stages = [
            StageData(
                layers=len(each["options"]),
                recomputed=0,
                offloaded=0,
                lightened=0,
                peak_reserved=int(each["peak_reserved"] * correction),
                host_bytes=each["host_bytes"],
                chunks=found["chunks"][index :: degrees.pp],
            )
            for index, each in enumerate(found["stages"])
        ]
        variant = variants[found["variant"]]
        layout = LayoutData(
            **degrees.by_name,
            cp=degrees.cp,
            ep=degrees.ep,
            sp=split.sp,
            zero=0 if degrees.shard == 1 else 1 if degrees.pp > 1 else found["zero"],
            interleave=found["interleave"],
            imbalance=split.imbalance or 1,
            micro_batch=variant.rows,
            micro_batches=found["micro_batches"],
            accumulation=found["accumulation"],
            offload_state=found["offload_state"],
            output=variant.output,
            mixed_precision=self._request.mixed_precision,
            allocator=self._request.allocator,
            stages=stages,
            peak_reserved=max(stage.peak_reserved for stage in stages),
            seconds_per_step=found["seconds_per_step"],
            confirmed=False,
        )
        for index, each in enumerate(found["stages"]):
            kinds = (variant.options[variant.layers[layer].kind] for layer in layout.layers_of(index))
            chosen = [None if i is None else options[i] for options, i in zip(kinds, each["options"], strict=True)]
            stages[index] = with_measures(stages[index], chosen)
        return replace(layout, stages=stages)

    def best(self, degrees: Degrees, correction: float = 1) -> LayoutData | str:
        """The fastest layout that fits when its modelled peaks are multiplied by `correction`, or why there is none."""
        if obstacle := self._obstacle(degrees):
            return obstacle
        fastest: LayoutData | None = None
        reasons, too_large = [], []
        for choice in self._splits(degrees):
            if isinstance(choice, str):
                reasons.append(choice)
            elif not (
                found := self._best_under(*choice, correction, fastest.seconds_per_step if fastest else math.inf)
            ):
                reasons.insert(0, "its rows do not divide into a micro-batch for each stage")
            elif found.offload_state and degrees.shard == 1 and self._request.tools - {"DeepSpeed"}:
                reasons.append("it needs its state on the CPU, which the exported settings have only beside shards")
            elif found.peak_reserved <= self.limit(found):
                fastest = found
            else:
                too_large.append((found.peak_reserved, self.limit(found)))
        if fastest or not too_large:
            return fastest or reasons[0]
        peak, limit = min(too_large, key=lambda each: each[0] - each[1])
        return f"at its leanest it needs about {format_size(peak)}, and may reserve {format_size(limit)}"

    def _peaks_at(self, layout: LayoutData, imbalance: float) -> list[float]:
        split = Split(tp=layout.tp, sp=layout.sp, cp=layout.cp, imbalance=imbalance)
        variants = self._costs.variants(split, layout.micro_batch, may_chunk=True)
        variant = next(each for each in variants if each.output == layout.output)
        return self._workload_of([variant]).peaks(layout, self._measures.reliefs(layout, split, variant))

    def largest_imbalance(self, layout: LayoutData) -> float:
        """The model gives only the growth from the layout's own peaks, which may have been traced."""
        start = self._peaks_at(layout, layout.imbalance)
        room = [self.limit(layout) - stage.peak_reserved for stage in layout.stages]

        def is_too_much(steps: int) -> bool:
            peaks = self._peaks_at(layout, layout.imbalance + steps * _IMBALANCE_STEP)
            return any(peak - before > free for peak, before, free in zip(peaks, start, room, strict=True))

        steps = range(1, round((layout.ep - layout.imbalance) / _IMBALANCE_STEP) + 1)
        return min(
            layout.ep, round(layout.imbalance + bisect.bisect_left(steps, True, key=is_too_much) * _IMBALANCE_STEP, 2)
        )
