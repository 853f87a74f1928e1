"""The measures that a stage's layers can take, with their prices, and how a layout lists them."""

from __future__ import annotations

import collections
import dataclasses
import functools

from msgspec.structs import replace

from memplan._formats.layouts import SUMMED, LayerPlan, LayoutData, StageData
from memplan._native import _core
from memplan._parallel.parts import ModelCosts
from memplan._parallel.request import Request
from memplan._parallel.workload import LayerOption, PricedGraph, Relief, Split, Variant

# The host's seconds for a selective checkpoint's policy, in units of those for launching the kernel.
_POLICY_PER_LAUNCH = 5
# A node's GPUs share the host's memory, and each shares its link with its traffic to other nodes.
SHARE_OF_HOST_LINK = 0.5


class Measures:
    """A plan's own measures, which are chosen op by op, and torch's checkpoints."""

    def __init__(self, costs: ModelCosts, request: Request, is_compiled: bool) -> None:
        self._costs, self._cluster, self._is_portable = costs, request.cluster, bool(request.tools)
        self._can_tape = not is_compiled and not costs.hides_writes
        gpu, share = request.settings.gpu, SHARE_OF_HOST_LINK if request.world.size > 1 else 1
        self._gpu = dataclasses.replace(
            gpu,
            to_host_gb_per_second=share * gpu.to_host_gb_per_second,
            to_device_gb_per_second=share * gpu.to_device_gb_per_second,
        )

    def _is_taped(self, split: Split) -> bool:
        """The other styles of tensor parallelism work on DTensors, which a tape cannot drop."""
        styles = set(self._costs.anatomy.tensor_styles.values()) if split.tp > 1 else set()
        return self._can_tape and styles <= {"colwise", "rowwise", SUMMED}

    def _priced(self, kind: int, split: Split, variant: Variant) -> PricedGraph:
        graph, rows, part = self._costs.graph(kind, split), variant.rows / split.cp, variant.first_of(kind)
        return PricedGraph(
            run=graph.run,
            bytes=[int(size.at(rows)) for size in graph.sizes],
            seconds=graph.seconds(rows, functools.partial(_core.all_reduce_seconds, self._cluster, split.tp)),
            cover_seconds=part.forward_seconds,
            forward_idle=part.forward_seconds - part.host_seconds,
            backward_idle=part.backward_seconds - part.host_seconds,
        )

    def _whole(self, kind: int, variant: Variant, offloads: bool) -> LayerOption:
        part, sent = variant.first_of(kind), variant.hidden * offloads
        seconds = part.forward_seconds + 2 * sent / self._cluster.host_rate
        relief = Relief(saving=part.saved - variant.hidden + sent, host=sent, seconds=seconds)
        return LayerOption(relief=relief, is_checkpoint=True, is_whole=True)

    def _lightened(self, kind: int, split: Split, variant: Variant) -> LayerOption:
        part, (kept, seconds) = (
            variant.first_of(kind),
            self._costs.graph(kind, split).lightened(variant.rows / split.cp),
        )
        # The policy is Python, and is asked about each op of both forward passes.
        waiting = max(0, (1 + _POLICY_PER_LAUNCH) * part.host_seconds - part.forward_seconds)
        relief = Relief(saving=max(0, part.saved - kept - variant.hidden), seconds=seconds + 2 * waiting)
        return LayerOption(relief=relief, is_checkpoint=True)

    def _planned(self, kind: int, split: Split, variant: Variant, plan: LayerPlan | None = None) -> list[LayerOption]:
        """The choices that are worth weighing, or else that of `plan`."""
        keys = (set(plan.recompute), set(plan.offload)) if plan else None
        return [
            LayerOption(relief=Relief(**relief), recompute=tuple(sorted(recompute)), offload=tuple(sorted(offload)))
            for recompute, offload, relief in _core.layer_choices(self._priced(kind, split, variant), self._gpu, keys)
        ]

    def options(self, split: Split, variant: Variant) -> list[list[LayerOption]]:
        """For each kind of layer."""

        def of_kind(kind: int) -> list[LayerOption]:
            if self._is_portable:
                return [self._whole(kind, variant, False)]
            wholes = [self._whole(kind, variant, offloads) for offloads in (False, True)]
            if self._is_taped(split):
                return self._planned(kind, split, variant) + wholes
            return [self._lightened(kind, split, variant)] * self._costs.can_lighten + wholes

        return list(map(of_kind, range(len(variant.options))))

    def reliefs(self, layout: LayoutData, split: Split, variant: Variant) -> list[list[Relief]]:
        """What the measures of each stage's layers would do under another split."""

        def relief(stage: StageData, position: int, kind: int) -> Relief:
            if position < stage.recomputed:
                return self._whole(kind, variant, position < stage.offloaded).relief
            if position < stage.recomputed + stage.lightened:
                return self._lightened(kind, split, variant).relief
            plan = next((each for each in stage.plans if position in each.layers), None)
            return planned(kind, replace(plan, layers=())) if plan else Relief()

        @functools.cache
        def planned(kind: int, plan: LayerPlan) -> Relief:
            return self._planned(kind, split, variant, plan)[0].relief

        return [
            [
                relief(stage, position, variant.layers[layer].kind)
                for position, layer in enumerate(layout.layers_of(index))
            ]
            for index, stage in enumerate(layout.stages)
        ]


def with_measures(stage: StageData, chosen: list[LayerOption | None]) -> StageData:
    """`chosen` has the option of each of the stage's layers."""
    checkpoints = [each for each in chosen if each and each.is_checkpoint]
    planned = collections.defaultdict(list)
    for position, each in enumerate(chosen):
        if each and not each.is_checkpoint:
            planned[each.recompute, each.offload].append(position)
    return replace(
        stage,
        recomputed=sum(each.is_whole for each in checkpoints),
        offloaded=sum(each.relief.host > 0 for each in checkpoints),
        lightened=sum(not each.is_whole for each in checkpoints),
        plans=[LayerPlan(tuple(layers), *keys) for keys, layers in planned.items()],
    )
