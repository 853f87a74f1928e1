"""Notes each segment's graph for the planner, and drops what autograd saves. See planner/survey.h."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from memplan import _tracer
from memplan._executor.tape import Call, Tape, Value
from memplan._executor.torch_internals import alias, storage_id, version, view_of
from memplan._worker.torch_internals.tensors import allocation_of, forget


@dataclasses.dataclass
class SurveyValue:
    key: str
    allocation: int
    producer: int
    saved: bool = False
    escapes: bool = False
    overwritten: bool = False
    unpacked_at: int = -1


@dataclasses.dataclass
class SurveyRun:
    name: str
    begin: int
    end: int = 0
    backward_begin: int = -1
    is_last: bool = False
    ops: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    values: list[SurveyValue] = dataclasses.field(default_factory=list)

    def row(self) -> list[Any]:
        return [*list(vars(self).values())[:-1], [list(vars(value).values()) for value in self.values]]


class _Dropped:
    """A storage that is allocated afresh when it is first needed."""

    def __init__(self, noted: SurveyValue, tensor: torch.Tensor) -> None:
        self.noted = noted
        self._elements, self._dtype = tensor.untyped_storage().nbytes() // tensor.element_size(), tensor.dtype
        self._again: torch.Tensor | None = None

    def storage(self) -> torch.UntypedStorage:
        if self._again is None:
            self.noted.unpacked_at = _tracer.position()[0]
            self._again = torch.empty(self._elements, dtype=self._dtype, device="cuda")
            forget(self._again)
        return self._again.untyped_storage()


@dataclasses.dataclass
class _Packed:
    run: SurveyRun
    source: torch.Tensor | _Dropped
    geometry: tuple[Any, ...] = ()

    def unpack(self) -> torch.Tensor:
        if self.run.backward_begin < 0:
            self.run.backward_begin = _tracer.position()[0]
        return view_of(self.source.storage(), *self.geometry) if isinstance(self.source, _Dropped) else self.source


class SurveyTape(Tape):
    # The backward pass may depend on the values of integers and masks, which the tracer keeps up to this size.
    _LARGEST_KNOWN = 16 << 20
    _SMALLEST_DROPPED = 16 << 10

    def __init__(self, device: torch.device, persistent: set[int], runs: list[SurveyRun]) -> None:
        super().__init__(device, persistent)
        self._runs = runs
        self._dropped: dict[tuple[int, int], tuple[Any, _Dropped]] = {}

    def begin_segment(self, name: str) -> None:
        super().begin_segment(name)
        self._runs.append(SurveyRun(name, _tracer.position()[0]))

    def end_segment(self, is_last: bool) -> None:
        super().end_segment(is_last)
        self._runs[-1].end, self._runs[-1].is_last = _tracer.position()[0], is_last
        if is_last:
            self._dropped = {}

    def _note(self, tensor: torch.Tensor, value: Value, producer: int = -1) -> SurveyValue:
        values = self._runs[-1].values
        if value.index < 0:
            is_free = storage_id(tensor) in self.persistent or (storage_id(tensor), value.version) in self._dropped
            value.index = len(values)
            values.append(SurveyValue(value.key, -1 if is_free else allocation_of(tensor), producer))
        return values[value.index]

    def pack(self, tensor: torch.Tensor) -> _Packed:
        run, value = self._runs[-1], self.value_of(tensor, self.next_key("saved"))
        if value is None:
            return _Packed(run, alias(tensor))
        noted, identity = self._note(tensor, value), (storage_id(tensor), version(tensor))
        noted.saved = True
        if identity not in self._dropped:
            is_index = not tensor.is_floating_point() and not (tensor.dtype == torch.bool and "dropout" in value.key)
            if noted.allocation < 0 or tensor.untyped_storage().nbytes() <= (
                self._LARGEST_KNOWN if is_index else self._SMALLEST_DROPPED
            ):
                return _Packed(run, alias(tensor))
            self._dropped[identity] = value.guard, _Dropped(noted, tensor)
        dropped = self._dropped[identity][1]
        dropped.noted.escapes |= dropped.noted is not noted
        return _Packed(run, dropped, (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()))

    def run(self, call: Call) -> Any:
        run = self._runs[-1]
        inputs = [value for tensor, value in call.inputs if value and self._note(tensor, value)]
        if call.target:
            run.values[call.target.index].overwritten = True
        first = _tracer.position()[1]
        result = call.op(*call.args, **call.kwargs)
        for _, tensor, value in self.outputs_of(call, result):
            self._note(tensor, value, len(run.ops))
        target = call.target.index if call.target else -1
        run.ops.append(
            (call.key, [value.index for value in inputs], target, call.can_repeat, first, _tracer.position()[1])
        )
        return result
