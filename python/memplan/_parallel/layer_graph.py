"""The ops and values of one layer on a rank, worked out from those of the unsplit model."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from memplan._formats.layouts import ROWS, Anatomy, Boundary
from memplan._formats.survey import SectionRun, SurveyOp, SurveyValue
from memplan._parallel.workload import Split

_PRODUCTS = ("mm", "addmm")
_ATTENTION, _RING = "_scaled_dot_product", "ring_attention"


class Line(NamedTuple):
    """Bytes or seconds, as they grow with the rows."""

    fixed: float = 0
    per_row: float = 0

    @staticmethod
    def through(single: float, double: float, rows: int) -> Line:
        """From the figures for `rows` and for twice as many."""
        growth = min(single, max(0, double - single))
        return Line(single - growth, growth / rows)

    def at(self, rows: float) -> float:
        return self.fixed + self.per_row * rows

    def times(self, of_fixed: float, of_growth: float) -> Line:
        return Line(self.fixed * of_fixed, self.per_row * of_growth)


def _name_of(op: SurveyOp) -> str:
    return op.key.partition("#")[0]


def _holder_of(module: str, paths: list[str]) -> str | None:
    return next((path for path in paths if f"{module}.".startswith(f"{path}.")), None)


@dataclasses.dataclass(frozen=True)
class LayerGraph:
    run: SectionRun
    sizes: list[Line]  # of its values
    times: list[Line]  # of its ops
    modules: list[str]  # the path of the one that runs each op
    reduced: dict[int, Line] = dataclasses.field(default_factory=dict)  # these ops last as an all-reduce of so much

    def saved_bytes(self, rows: float) -> float:
        return sum(size.at(rows) for value, size in zip(self.run.values, self.sizes, strict=True) if value.saved)

    def seconds(self, rows: float, all_reduce: Callable[[float], float]) -> list[float]:
        return [
            all_reduce(self.reduced[i].at(rows)) if i in self.reduced else time.at(rows)
            for i, time in enumerate(self.times)
        ]

    def lightened(self, rows: float) -> tuple[float, float]:
        """The bytes of its products' and attention's results, and the seconds of all its other ops."""
        is_costly = [op.key.startswith((*_PRODUCTS, "_grouped_mm", _ATTENTION, _RING)) for op in self.run.ops]
        results = zip(self.run.values, self.sizes, strict=True)
        return (
            sum(size.at(rows) for value, size in results if value.producer >= 0 and is_costly[value.producer]),
            sum(time.at(rows) for time, costly in zip(self.times, is_costly, strict=True) if not costly),
        )

    def under(self, split: Split, anatomy: Anatomy, routed_per_row: float) -> LayerGraph:
        return _Splitter(self, split, anatomy, routed_per_row).result()


class _Splitter:
    """Copies a graph op by op, at one rank's sizes, and adds the ops in which `_sharding` communicates.

    A value is *divided* if the ranks of `tp` each have a piece of it: some columns, or some tokens under `sp`.
    """

    def __init__(self, whole: LayerGraph, split: Split, anatomy: Anatomy, routed_per_row: float) -> None:
        self._whole, self._split, self._routed_per_row = whole, split, routed_per_row
        self._styles = anatomy.tensor_styles if split.tp > 1 else {}
        self._entries = anatomy.sequence_entries(whole.run.name) if split.sp else []
        self._experts = anatomy.experts if split.imbalance else []
        self._graph = LayerGraph(SectionRun(name=whole.run.name, ops=[], values=[]), [], [], [])
        self._counts = collections.Counter[str]()
        self._divided: set[int] = set()
        self._copies: dict[int, int] = {}  # what stands for each of the whole graph's values
        self._arrived: dict[str | None, dict[int, int]] = {}  # the same, inside a module to which its input travels
        self._results = collections.defaultdict(list)  # by op
        for index, value in enumerate(whole.run.values):
            self._results[value.producer].append(index)

    def _add_value(self, value: SurveyValue, size: Line, is_divided: bool) -> int:
        index = len(self._graph.sizes)
        self._graph.run.values.append(value)
        self._graph.sizes.append(size.times(1, 1 / self._split.tp) if is_divided else size)
        if is_divided:
            self._divided.add(index)
        return index

    def _add_op(self, op: SurveyOp, time: Line, module: str) -> int:
        self._graph.run.ops.append(op)
        self._graph.times.append(time)
        self._graph.modules.append(module)
        return len(self._graph.times) - 1

    def _next_key(self, name: str) -> str:
        self._counts[name] += 1
        return f"{name}#{self._counts[name] - 1}"

    def _communicate(self, kind: Boundary, source: int, size: Line, is_divided: bool) -> int:
        """Adds an op that reads `source`, and returns its result."""
        key, values, is_of_tp = self._next_key(kind), self._graph.run.values, kind in ("gather", "reduce")
        op = self._add_op(SurveyOp(key, [source], recomputable=is_of_tp), Line(), self._whole.run.name)
        if is_of_tp:
            # An all-gather and a reduce-scatter are each half of an all-reduce.
            self._graph.reduced[op] = size.times(0, 0.5 if self._split.sp else 1)
        # The router goes on reading what is dispatched. In the other cases, all later ops read the result.
        if kind == "dispatch":
            return self._add_value(SurveyValue(key, producer=op), size, is_divided)
        result = replace(values[source], key=key, producer=op)
        values[source] = replace(values[source], saved=False, escapes=False)
        return self._add_value(result, size, is_divided)

    def _operands(self, op: SurveyOp, module: str) -> dict[int, int]:
        """The first hidden state that the experts or a split module read is the input that has to travel."""
        holder, sizes = _holder_of(module, self._experts + self._entries), self._whole.sizes
        if holder and holder not in self._arrived:
            for index in op.inputs:
                if sizes[index].per_row >= sizes[self._input].per_row / 2:
                    self._arrived[holder] = {index: self._arrival(index, holder in self._experts)}
                    break
        return {each: self._arrived.get(holder, {}).get(each, self._copies[each]) for each in op.inputs}

    def _arrival(self, index: int, is_for_experts: bool) -> int:
        if not is_for_experts:
            return self._communicate("gather", self._copies[index], self._whole.sizes[index], False)
        size = Line(0, self._routed_per_row * (self._split.imbalance or 1))
        return self._communicate("dispatch", self._copies[index], size, self._split.sp)

    @property
    def _input(self) -> int:
        """The layer's own: the largest value that it reads and does not make."""
        return max(self._results[-1], key=lambda index: self._whole.sizes[index].per_row)

    def _copy_op(self, index: int) -> None:
        whole, split = self._whole, self._split
        op, module = whole.run.ops[index], whole.modules[index]
        operands, style = self._operands(op, module), self._styles.get(module)
        is_product = style in ("colwise", *ROWS, "colwise_gather_output") and _name_of(op) in _PRODUCTS
        is_divided = style == "colwise" if is_product else not self._divided.isdisjoint(operands.values())
        # What does not grow with the rows is a copy of a weight.
        of_weights = 1 / split.tp if style else 1
        of_tokens = (split.imbalance or 1) if _holder_of(module, self._experts) else 1
        is_ring = split.cp > 1 and op.key.startswith(_ATTENTION)
        key = self._next_key(_RING) if is_ring else op.key
        copy = SurveyOp(
            key, [operands[each] for each in op.inputs], operands.get(op.target, -1), op.recomputable and not is_ring
        )
        share = 1 / split.tp if is_product or is_divided else 1
        number = self._add_op(copy, whole.times[index].times(of_weights, of_tokens * share), module)
        is_last_of_experts = bool(_holder_of(module, self._experts)) and not any(
            _holder_of(each, self._experts) for each in whole.modules[index + 1 :]
        )
        for result in self._results[index]:
            value, size = whole.run.values[result], whole.sizes[result]
            value = replace(value, key=value.key.replace(op.key, key), producer=number)
            self._copies[result] = made = self._add_value(value, size.times(of_weights, of_tokens), is_divided)
            if is_product and style in ROWS:
                self._copies[result] = self._communicate("reduce", made, size, split.sp)
            elif is_last_of_experts:
                self._copies[result] = self._communicate("combine", made, size, split.sp)

    def result(self) -> LayerGraph:
        whole = self._whole
        for index in self._results[-1]:
            is_divided = self._split.sp and index == self._input
            self._copies[index] = self._add_value(whole.run.values[index], whole.sizes[index], is_divided)
        for index in range(len(whole.run.ops)):
            self._copy_op(index)
        return self._graph
