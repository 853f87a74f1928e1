"""From the survey of an unsplit model to the parts that planner/stage_model.h prices."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from memplan._estimates import Estimate, Estimates
from memplan._gpu_profile import GpuProfile
from memplan._trace_script import Traced

Fields = dict[str, Any]
_ROOT = "Stage"
# Seconds of Python for each kernel, for a checkpoint's policy on it, and for each linear layer that DTensor wraps.
_HOST_KERNEL, _HOST_POLICY, _HOST_DTENSOR = 12e-6, 60e-6, 250e-6


class Part(NamedTuple):
    weights: float
    gradients: float
    saved: float = 0
    temporary: float = 0
    forward_seconds: float = 0
    backward_seconds: float = 0
    forward_reductions: float = 0
    backward_reductions: float = 0
    light_saving: float = 0
    light_seconds: float = 0


class Variant(NamedTuple):
    tp: int
    rows: int
    hidden: float
    embedding: Part
    layers: list[Part]
    head: Part
    tied: float


class Survey:
    """It has a step of one row and one of two: `plain`, and also `chunked` and `light` if the model allows them."""

    def __init__(self, traced: Traced) -> None:
        assert traced.survey is not None
        self.anatomy: Fields = traced.survey["anatomy"]
        self.facts: Fields = traced.survey["facts"]
        self.assumptions = traced.trace.assumptions
        steps = traced.survey["steps"]
        self._steps = {kind: [Estimates(traced.trace, step) for step in pair] for kind, pair in steps.items()}
        self._styles: dict[str, Fields] = {layer: {} for layer in self.anatomy["layers"]}
        for path, style in self.anatomy["tensor_plan"].items():
            self._styles[next(layer for layer in self._styles if path.startswith(layer + "."))][path] = style

    def optimizer_cost(self, gpu: GpuProfile) -> tuple[float, ...]:
        trained, update = max(1, self.facts["trained_bytes"]), self._steps["plain"][1].update
        on_host = self.facts["trained_elements"] / gpu.host_giga_updates_per_second / 1e9
        return tuple(
            each / trained for each in (self.facts["state_bytes"], update.temporary_bytes, update.seconds, on_host)
        )

    def _at(self, path: str | None, rows: int, kind: str = "plain") -> Estimate:
        """Costs are affine in the rows. None is the whole model."""
        name = _ROOT if path is None else f"{_ROOT}.model.{path}"
        one, two = (vars(step.modules.get(name, Estimate())) for step in self._steps[kind])
        grown = {key: one[key] + (rows - 1) * max(0, two[key] - one[key]) for key in one}
        # A peak of temporaries may move to something that grows faster.
        floor = two["temporary_bytes"] * (rows - 1) // 2 if kind == "plain" else 0
        return dataclasses.replace(Estimate(**grown), temporary_bytes=max(grown["temporary_bytes"], floor))

    def _layer(self, path: str, tp: int, rows: int) -> Part:
        whole, shed = self._at(path, rows), 1 - 1 / tp
        linears = {name: style for name, style in self._styles[path].items() if tp > 1 and "wise" in style}
        # Between a column split and a row split, everything is split.
        regions = {name.rpartition(".")[0] for name, style in linears.items() if style == "rowwise"} - {path}
        split = [*regions, *(name for name in linears if name.rpartition(".")[0] not in regions)]
        timed = [self._at(name, rows) for name in split]

        def saved(kind: str) -> float:
            inner = sum(self._at(region, rows, kind).saved_bytes for region in regions)
            outputs = sum(
                self._at(name, rows, kind).saved_bytes for name, style in linears.items() if style == "rowwise"
            )
            return self._at(path, rows, kind).saved_bytes - shed * max(0, inner - outputs)

        forward = whole.forward_seconds - shed * sum(each.forward_seconds for each in timed)
        backward = whole.seconds - shed * sum(each.seconds for each in timed) - forward
        host = (whole.kernels * _HOST_KERNEL + len(linears) * _HOST_DTENSOR * 2) / 2
        weights = self.facts["weights"]
        hidden = self.facts["hidden_bytes"] * rows
        temporary = max(whole.temporary_bytes / (tp if regions else 1), min(whole.temporary_bytes, 12 * hidden))
        light = "light" if "light" in self._steps else "plain"
        # The policy is Python, and sees each op of both forward passes.
        waiting = max(0, host + whole.kernels * _HOST_POLICY / 2 - max(forward, host))
        return Part(
            weights[path][0] - shed * sum(weights[name][0] for name in linears),
            weights[path][1] - shed * sum(weights[name][1] for name in linears),
            saved("plain"),
            temporary + whole.workspace_bytes + 2 * hidden * bool(linears),
            max(forward, host),
            max(backward, host),
            sum(style != "colwise" for style in linears.values()),
            sum(style != "rowwise" for style in linears.values()),
            max(0, saved("plain") - saved(light) - hidden),
            max(0, self._at(path, rows, light).seconds - whole.seconds) + 2 * waiting,
        )

    def _head(self, tp: int, rows: int, output: str) -> Part:
        kind = "chunked" if output == "chunked" else "plain"
        whole, layers = self._at(None, rows, kind), [self._at(path, rows, kind) for path in self._styles]
        forward = whole.forward_seconds - sum(each.forward_seconds for each in layers)
        part = Part(
            weights=self.facts["rest"][0],
            gradients=self.facts["rest"][1],
            saved=max(0, whole.saved_bytes - sum(each.saved_bytes for each in layers)),
            temporary=whole.temporary_bytes + whole.workspace_bytes,
            forward_seconds=forward,
            backward_seconds=whole.seconds - sum(each.seconds for each in layers) - forward,
        )
        if output != "split":
            return part
        weights, gradients, wide, narrow = self.facts["head"]
        linear, shed = self._at(self.anatomy["head"], rows), 1 - 1 / tp
        return part._replace(
            weights=part.weights - shed * weights,
            gradients=part.gradients - shed * gradients,
            temporary=part.temporary + self.facts["hidden_bytes"] * rows * wide / narrow / tp,
            forward_seconds=forward - shed * linear.forward_seconds,
            backward_seconds=part.backward_seconds - shed * (linear.seconds - linear.forward_seconds),
            forward_reductions=wide / narrow / 2,
            backward_reductions=1,
        )

    def variants(self, tp: int, rows: int, may_chunk: bool = True) -> dict[str, Variant]:
        """By the way in which the output layer is computed."""
        head = self.facts["head"]
        outputs = ["split" if tp > 1 and head and not self.facts["tied"] and head[2] % tp == 0 else "whole"]
        layers = [self._layer(path, tp, rows) for path in self._styles]
        shared = tp, rows, self.facts["hidden_bytes"] * rows, Part(*self.facts["embedding"]), layers
        return {
            output: Variant(*shared, self._head(tp, rows, output), self.facts["tied"])
            for output in outputs + ["chunked"] * ("chunked" in self._steps and may_chunk)
        }
