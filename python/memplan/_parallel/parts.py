"""Works out what each part of a model costs on one rank, from a trace of the unsplit model."""

from __future__ import annotations

import dataclasses
from typing import Literal

from msgspec.structs import replace

from memplan._formats.gpu_profile import GpuProfile
from memplan._formats.layouts import SUMMED, Output, StepPair, Style
from memplan._parallel.workload import OptimizerCost, Part, Variant
from memplan._reports.estimates import Estimate, Estimates
from memplan._tracing.traced import Traced

StepKind = Literal["plain", "chunked", "light"]

_ROOT = "Stage"
# The host's seconds for launching a kernel, for a checkpoint's policy on it, and for a linear layer under DTensor.
_HOST_KERNEL, _HOST_POLICY, _HOST_DTENSOR = 12e-6, 60e-6, 250e-6


class ModelCosts:
    """The trace has steps of one row and of two. Costs are taken to be affine in the rows."""

    def __init__(self, traced: Traced) -> None:
        survey = traced.findings.parallel_survey
        assert survey is not None
        self.anatomy, self.facts, self.state_bytes = survey.anatomy, survey.facts, survey.state_bytes
        self.assumptions = traced.trace.assumptions
        pairs: dict[StepKind, StepPair | None] = {
            "plain": survey.plain,
            "chunked": survey.chunked,
            "light": survey.light,
        }
        self._steps = {
            kind: (Estimates(traced.trace, pair.one_row), Estimates(traced.trace, pair.two_rows))
            for kind, pair in pairs.items()
            if pair
        }
        self._styles: dict[str, dict[str, Style]] = {layer: {} for layer in self.anatomy.layers}
        for path, style in self.anatomy.tensor_styles.items():
            self._styles[next(layer for layer in self._styles if path.startswith(layer + "."))][path] = style

    def optimizer_cost(self, gpu: GpuProfile) -> OptimizerCost:
        trained, update = max(1, self.facts.trained_bytes), self._steps["plain"][1].update
        return OptimizerCost(
            state=self.state_bytes / trained,
            temporary=update.temporary_bytes / trained,
            seconds=update.seconds / trained,
            host_seconds=self.facts.trained_elements / gpu.host_giga_updates_per_second / 1e9 / trained,
        )

    def _at(self, path: str | None, rows: int, kind: StepKind = "plain") -> Estimate:
        """The estimate for a module at so many rows. A path of None is the whole model."""
        name = _ROOT if path is None else f"{_ROOT}.model.{path}"
        one, two = (vars(step.modules.get(name, Estimate())) for step in self._steps[kind])
        grown = {key: one[key] + (rows - 1) * max(0, two[key] - one[key]) for key in one}
        # At more rows, the peak of the temporaries may move to a tensor that grows faster than the present one.
        floor = two["temporary_bytes"] * (rows - 1) // 2 if kind == "plain" else 0
        return dataclasses.replace(Estimate(**grown), temporary_bytes=max(grown["temporary_bytes"], floor))

    def _layer(self, path: str, tp: int, rows: int) -> Part:
        # `shed` is the share of a split tensor or product that falls to the other ranks.
        whole, shed = self._at(path, rows), 1 - 1 / tp
        linears = {name: style for name, style in self._styles[path].items() if tp > 1 and style != SUMMED}
        # Every activation between a column-wise layer and the row-wise one after it is split too.
        regions = {name.rpartition(".")[0] for name, style in linears.items() if style == "rowwise"} - {path}
        split = [*regions, *(name for name in linears if name.rpartition(".")[0] not in regions)]
        timed = [self._at(name, rows) for name in split]

        def saved(kind: StepKind) -> float:
            inner = sum(self._at(region, rows, kind).saved_bytes for region in regions)
            outputs = sum(
                self._at(name, rows, kind).saved_bytes for name, style in linears.items() if style == "rowwise"
            )
            return self._at(path, rows, kind).saved_bytes - shed * max(0, inner - outputs)

        forward = whole.forward_seconds - shed * sum(each.forward_seconds for each in timed)
        backward = whole.seconds - shed * sum(each.seconds for each in timed) - forward
        host = (whole.kernels * _HOST_KERNEL + len(linears) * _HOST_DTENSOR * 2) / 2
        weights = self.facts.weights
        hidden = self.facts.hidden_bytes * rows
        temporary = max(whole.temporary_bytes / (tp if regions else 1), min(whole.temporary_bytes, 12 * hidden))
        light: StepKind = "light" if "light" in self._steps else "plain"
        # A selective checkpoint's policy is Python, and is asked about each op of both forward passes.
        waiting = max(0, host + whole.kernels * _HOST_POLICY / 2 - max(forward, host))
        return Part(
            weights=weights[path].total - shed * sum(weights[name].total for name in linears),
            gradients=weights[path].trained - shed * sum(weights[name].trained for name in linears),
            saved=saved("plain"),
            temporary=temporary + whole.workspace_bytes + 2 * hidden * bool(linears),
            forward_seconds=max(forward, host),
            backward_seconds=max(backward, host),
            forward_reductions=sum(style != "colwise" for style in linears.values()),
            backward_reductions=sum(style != "rowwise" for style in linears.values()),
            light_saving=max(0, saved("plain") - saved(light) - hidden),
            light_seconds=max(0, self._at(path, rows, light).seconds - whole.seconds) + 2 * waiting,
        )

    def _head(self, tp: int, rows: int, output: Output) -> Part:
        kind: StepKind = "chunked" if output == "chunked" else "plain"
        whole, layers = self._at(None, rows, kind), [self._at(path, rows, kind) for path in self._styles]
        forward = whole.forward_seconds - sum(each.forward_seconds for each in layers)
        part = Part(
            weights=self.facts.rest.total,
            gradients=self.facts.rest.trained,
            saved=max(0, whole.saved_bytes - sum(each.saved_bytes for each in layers)),
            temporary=whole.temporary_bytes + whole.workspace_bytes,
            forward_seconds=forward,
            backward_seconds=whole.seconds - sum(each.seconds for each in layers) - forward,
        )
        if output != "split" or (head := self.facts.head) is None:
            return part
        wide, narrow = head.outputs, head.inputs
        linear, shed = self._at(self.anatomy.head, rows), 1 - 1 / tp
        return replace(
            part,
            weights=part.weights - shed * head.weights.total,
            gradients=part.gradients - shed * head.weights.trained,
            temporary=part.temporary + self.facts.hidden_bytes * rows * wide / narrow / tp,
            forward_seconds=forward - shed * linear.forward_seconds,
            backward_seconds=part.backward_seconds - shed * (linear.seconds - linear.forward_seconds),
            forward_reductions=wide / narrow / 2,
            backward_reductions=1,
        )

    def variants(self, tp: int, rows: int, may_chunk: bool) -> list[Variant]:
        """One for each way in which the output layer can be computed."""
        facts = self.facts
        can_split = tp > 1 and facts.head and not facts.tied and facts.head.outputs % tp == 0
        outputs: list[Output] = ["split" if can_split else "whole"]
        if may_chunk and "chunked" in self._steps:
            outputs.append("chunked")
        layers = [self._layer(path, tp, rows) for path in self._styles]
        return [
            Variant(
                tp=tp,
                rows=rows,
                output=output,
                hidden=facts.hidden_bytes * rows,
                embedding=Part(weights=facts.embedding.total, gradients=facts.embedding.trained),
                layers=layers,
                head=self._head(tp, rows, output),
                tied=facts.tied,
            )
            for output in outputs
        ]
