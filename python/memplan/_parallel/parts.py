"""Works out what each part of a model costs on one rank, from a trace of the unsplit model."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from msgspec.structs import replace

from memplan._formats.gpu_profile import GpuProfile
from memplan._formats.layouts import SUMMED, Output, StepPair, Style
from memplan._formats.survey import SectionRun, SurveyOp, SurveyValue
from memplan._native import _core
from memplan._parallel.layer_graph import LayerGraph, Line
from memplan._parallel.workload import OptimizerCost, Part, Split, Variant
from memplan._reports.estimates import Estimate, Estimates
from memplan._tracing.traced import Traced

StepKind = Literal["plain", "chunked"]
Keyed = Sequence[SurveyOp | SurveyValue]

_ROOT = "Stage"
# The host's seconds for launching a kernel, and for a linear layer under DTensor.
_HOST_KERNEL, _HOST_DTENSOR = 12e-6, 250e-6
# The ring of context parallelism adds up its results and gradients in fp32. These are its temporaries, in units of a
# rank's queries and of its keys and values, beside the gathered keys and values of the whole row.
_RING_QUERIES, _RING_KEYS = 6, 9
# The copies of the routed tokens that the two all-to-alls add to a layer's temporaries.
_EXCHANGED_COPIES = 1


class ModelCosts:
    """The trace has steps of two sizes. Costs are taken to be affine in the rows."""

    def __init__(self, traced: Traced) -> None:
        survey = traced.findings.parallel_survey
        assert survey is not None
        self.anatomy, self.facts, self.state_bytes = survey.anatomy, survey.facts, survey.state_bytes
        self.assumptions, self.torchtitan_model = traced.trace.assumptions, survey.torchtitan_model
        self.can_lighten, self.hides_writes = survey.can_lighten, survey.hides_writes
        pairs: dict[StepKind, StepPair | None] = {"plain": survey.plain, "chunked": survey.chunked}
        self._steps = {
            kind: (Estimates(traced.trace, pair.single), Estimates(traced.trace, pair.double))
            for kind, pair in pairs.items()
            if pair
        }
        self._rows = survey.rows
        self._norms = [path for path in self.anatomy.last if path != self.anatomy.head]
        parts = [*self.anatomy.layers, *self.anatomy.embeddings, *self._norms]
        names = [f"{_ROOT}.model.{path}" for path in parts]
        self._peaks: dict[StepKind, list[dict[str | None, tuple[int, int]]]] = {
            kind: [
                dict(zip([*parts, None], _core.part_peaks(traced.trace, step, names), strict=True))
                for step in (pair.single, pair.double)
            ]
            for kind, pair in pairs.items()
            if pair
        }
        self._styles: dict[str, dict[str, Style]] = {layer: {} for layer in self.anatomy.layers}
        for path, style in self.anatomy.tensor_styles.items():
            self._styles[self._layer_of(path)][path] = style
        self._experts = {self._layer_of(path): path for path in self.anatomy.experts}
        # Most layers are alike, so each kind is worked out once.
        runs = {single.name: (single, double) for single, double in zip(*survey.runs, strict=True)}
        alike = collections.defaultdict(list)
        for path in self.anatomy.layers:
            alike[self._likeness(path), tuple(op.key for op in runs[path][0].ops)].append(path)
        self._alike = list(alike.values())
        kinds = {path: kind for kind, paths in enumerate(self._alike) for path in paths}
        self._kinds = [kinds[path] for path in self.anatomy.layers]
        # The first layer is the one that pays for what all layers read, such as the positions' rotations.
        self._whole_graphs = self._graphs_of(traced, [runs[paths[:2][-1]] for paths in self._alike])
        self._graphs: dict[tuple[int, Split], LayerGraph] = {}

    @property
    def width(self) -> int:
        """Of the hidden state."""
        head, hidden = self.facts.head, self.anatomy.hidden
        return head.inputs if head else hidden.shape[-1] if hidden else 1

    def _layer_of(self, path: str) -> str:
        return self.anatomy.child_holding(path).rpartition(".")[0]

    def _likeness(self, layer: str) -> object:
        cost = self._at(layer, 2)
        return self.facts.weights[layer], cost.saved_bytes, cost.flops, tuple(self._styles[layer].values())

    def _lines(self, parts: Keyed, singles: Sequence[float], others: Keyed, doubles: Sequence[float]) -> list[Line]:
        """A model may run other ops for a larger batch. Those of the smaller are then taken to grow with it."""
        later = {each.key: double for each, double in zip(others, doubles, strict=True)}
        paired = zip(parts, singles, strict=True)
        return [Line.through(single, later.get(each.key, 2 * single), self._rows) for each, single in paired]

    def _graphs_of(self, traced: Traced, pairs: list[tuple[SectionRun, SectionRun]]) -> list[LayerGraph]:
        prices = _core.section_prices(traced.trace, [run for pair in pairs for run in pair])
        graphs = []
        for (run, other), one, two in zip(pairs, prices[::2], prices[1::2], strict=True):
            sizes = self._lines(run.values, one[0], other.values, two[0])
            times = self._lines(run.ops, one[1], other.ops, two[1])
            graphs.append(LayerGraph(run, sizes, times, [each.removeprefix(f"{_ROOT}.model.") for each in one[2]]))
        return graphs

    def graph(self, kind: int, split: Split) -> LayerGraph:
        if (kind, split) not in self._graphs:
            whole = self._whole_graphs[kind]
            experts = self._experts.get(whole.run.name)
            routed = self.facts.experts[experts].routed_bytes if experts else 0
            self._graphs[kind, split] = whole.under(split, self.anatomy, routed)
        return self._graphs[kind, split]

    def optimizer_cost(self, gpu: GpuProfile) -> OptimizerCost:
        trained, update = max(1, self.facts.trained_bytes), self._steps["plain"][1].update
        return OptimizerCost(
            state=self.state_bytes / trained,
            temporary=update.temporary_bytes / trained,
            seconds=update.seconds / trained,
            host_seconds=self.facts.trained_elements / gpu.host_giga_updates_per_second / 1e9 / trained,
        )

    def _line(self, single: float, double: float, rows: float) -> float:
        return max(0, single + (rows / self._rows - 1) * max(0, double - single))

    def _at(self, path: str | None, rows: float, kind: StepKind = "plain") -> Estimate:
        """The estimate for a module at so many rows. A path of None is the whole model."""
        name = _ROOT if path is None else f"{_ROOT}.model.{path}"
        one, two = (vars(step.modules.get(name, Estimate())) for step in self._steps[kind])
        grown: dict[str, Any] = {key: self._line(one[key], two[key], rows) for key in one}
        return Estimate(**grown)

    def _held(self, path: str | None, rows: float, kind: StepKind = "plain") -> tuple[float, float]:
        """A part's peak without its weights' gradients, and with them. A path of None is the head."""
        one, two = (step[path] for step in self._peaks[kind])
        without = self._line(one[0], two[0], rows)
        # Gradients do not grow with the rows, so they add no more to a larger batch's peak than to a traced one's.
        added = min(self._line(one[1], two[1], rows) - without, max(one[1] - one[0], two[1] - two[0]))
        return without, without + max(0, added)

    def _own_seconds(self, path: str, split: Split, rows: float, linears: Iterable[str], field: str) -> float:
        """The split modules work on whole rows, and the rest on the rank's own tokens."""
        outside, modules = split.outside(rows), set(map(self.anatomy.child_holding, linears))

        def total(names: Iterable[str], at: float) -> float:
            return sum(getattr(self._at(name, at), field) for name in names)

        experts = [self._experts[path]] if split.imbalance and path in self._experts else []
        uneven = total(experts, outside * (split.imbalance or 1)) - total(experts, outside)
        return total([path], outside) - total(modules, outside) + total(modules, rows) / split.tp + uneven

    def _saved(self, kind: int, split: Split, rows: float) -> float:
        whole, outside = self._whole_graphs[kind], split.outside(rows)
        # The graph leaves out small tensors and indices.
        unlisted = self._at(whole.run.name, outside).saved_bytes - whole.saved_bytes(outside)
        return self.graph(kind, split).saved_bytes(rows) + unlisted

    def _ring(self, path: str, split: Split, rows: float) -> tuple[float, float]:
        """The keys and values that the ranks of `cp` gather, and the ring's peak with them."""
        if split.cp == 1:
            return 0, 0
        attention, part = self.facts.attention[path], rows / split.tp if self._styles[path] else rows
        keys = attention.keys_and_values * part * split.cp
        return keys, keys + (_RING_QUERIES * attention.queries + _RING_KEYS * attention.keys_and_values) * part

    def _layer(self, kind: int, split: Split, rows: float) -> Part:
        """`rows` is a fraction under context parallelism."""
        path, weights, shed = self._whole_graphs[kind].run.name, self.facts.weights, 1 - 1 / split.tp
        linears = {name: style for name, style in self._styles[path].items() if shed and style != SUMMED}
        whole, kept, experts = self._at(path, rows), self._saved(kind, split, rows), self._experts.get(path)
        forward, seconds = (
            self._own_seconds(path, split, rows, linears, each) for each in ("forward_seconds", "seconds")
        )
        host = (whole.kernels * _HOST_KERNEL + len(linears) * _HOST_DTENSOR * 2) / 2
        gradients = weights[path].trained - shed * sum(weights[name].trained for name in linears)
        routed = (
            self.facts.experts[experts].routed_bytes * split.outside(rows) * (split.imbalance or 0) if experts else 0
        )
        without, with_gradients = self._held(path, rows)
        temporary = (without - whole.saved_bytes) * kept / max(1, whole.saved_bytes)
        temporary += self.facts.hidden_bytes * rows * bool(linears) + _EXCHANGED_COPIES * routed
        keys, ring = self._ring(path, split, rows)
        # Attention comes first in a layer, so the rest of what the layer saves is freed by then.
        temporary = max(temporary, ring - kept / 2) if ring else temporary
        return Part(
            kind=kind,
            weights=weights[path].total - shed * sum(weights[name].total for name in linears),
            gradients=gradients,
            saved=kept,
            temporary=temporary,
            with_gradients=temporary + (with_gradients - without) * gradients / max(1, weights[path].trained),
            host_seconds=host,
            forward_seconds=max(forward, host),
            backward_seconds=max(seconds - forward, host),
            forward_reductions=self._reductions(linears, split, "colwise"),
            backward_reductions=self._reductions(linears, split, "rowwise"),
            expert_weights=weights[experts].total if experts else 0,
            expert_gradients=weights[experts].trained if experts else 0,
            routed=routed,
            keys_and_values=keys,
        )

    def _reductions(self, linears: dict[str, Style], split: Split, silent: Style) -> float:
        """In the pass in which layers of the `silent` style do not communicate. LoRA's factors add little."""
        styles = {name: style for name, style in linears.items() if ".lora_" not in name}
        if not split.sp:
            return sum(style != silent for style in styles.values())
        # An all-gather and a reduce-scatter are each half of an all-reduce.
        return len({(self.anatomy.child_holding(name), style) for name, style in styles.items()}) / 2

    def _head(self, tp: int, rows: float, output: Output) -> Part:
        kind: StepKind = "chunked" if output == "chunked" else "plain"
        whole = self._at(None, rows, kind)
        layers = [(self._at(paths[0], rows, kind), len(paths)) for paths in self._alike]
        forward = max(0, whole.forward_seconds - sum(each.forward_seconds * count for each, count in layers))
        saved = max(0, whole.saved_bytes - sum(each.saved_bytes * count for each, count in layers))
        without, with_gradients = self._held(None, rows, kind)
        if output == "chunked":
            without = min(without, self._held(None, rows)[0])
        # The peak is in the loss, or else in the backward pass of the last norm, which has the loss's gradient to read.
        norms_saved = sum(self._at(path, rows, kind).saved_bytes for path in self._norms)
        in_norms = sum(self._held(path, rows, kind)[0] for path in self._norms) + self.facts.hidden_bytes * rows
        without = max(without + norms_saved, in_norms)
        with_gradients = max(with_gradients + norms_saved, in_norms + self.facts.rest.trained)
        part = Part(
            weights=self.facts.rest.total,
            gradients=self.facts.rest.trained,
            saved=saved,
            temporary=max(0, without - saved),
            with_gradients=max(0, with_gradients - saved),
            forward_seconds=forward,
            backward_seconds=max(0, whole.seconds - sum(each.seconds * count for each, count in layers) - forward),
        )
        if output != "split" or (head := self.facts.head) is None:
            return part
        linear, shed = self._at(self.anatomy.head, rows), 1 - 1 / tp
        return replace(
            part,
            weights=part.weights - shed * head.weights.total,
            gradients=part.gradients - shed * head.weights.trained,
            with_gradients=max(part.temporary, part.with_gradients - shed * head.weights.trained),
            forward_seconds=part.forward_seconds - shed * linear.forward_seconds,
            backward_seconds=part.backward_seconds - shed * (linear.seconds - linear.forward_seconds),
            forward_reductions=head.outputs / head.inputs / 2,
            backward_reductions=1,
        )

    def variants(self, split: Split, rows: int, may_chunk: bool) -> list[Variant]:
        """One for each way in which the output layer can be computed. Their layers have no options yet."""
        facts, own_rows = self.facts, rows / split.cp
        can_split = split.tp > 1 and facts.head and not facts.tied and facts.head.outputs % split.tp == 0
        outputs: list[Output] = ["split" if can_split else "whole"]
        if may_chunk and "chunked" in self._steps:
            outputs.append("chunked")
        kinds = [self._layer(kind, split, own_rows) for kind in range(len(self._alike))]
        return [
            Variant(
                rows=rows,
                output=output,
                hidden=facts.hidden_bytes * split.outside(own_rows),
                reduced=facts.hidden_bytes * own_rows,
                embedding=Part(weights=facts.embedding.total, gradients=facts.embedding.trained),
                layers=[kinds[kind] for kind in self._kinds],
                head=self._head(split.tp, own_rows, output),
                tied=facts.tied,
                options=[[] for _ in kinds],
            )
            for output in outputs
        ]
