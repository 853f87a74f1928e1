"""Puts a stage's forward passes on a tape, so that its layers recompute and offload as under a plan for one GPU."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from memplan._executor.activations import Tape, recording
from memplan._executor.functions import run_as_one_op
from memplan._formats.layouts import Boundary
from memplan._sharding.tensor_parallel import local
from memplan._torch.internals import handles_of

_OUTSIDE = ""  # the name of the sections before and after the layers


class LayerTapes:
    """Make it after the layers are sharded, so that its hooks come after FSDP's."""

    def __init__(self, model: nn.Module, layers: list[str], open_tape: Callable[[list[Tensor]], Tape]) -> None:
        self._model, self._open_tape = model, open_tape
        self._tape: Tape | None = None
        for path in layers:
            layer = model.get_submodule(path)
            layer.register_forward_pre_hook(lambda *_, path=path: self._start(path))
            for unit in (each for each in layer.modules() if each is layer or isinstance(each, FSDPModule)):
                unit.register_forward_pre_hook(self._note_weights)
        for path in layers[-1:]:
            model.get_submodule(path).register_forward_hook(lambda *_: self._start(_OUTSIDE))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _start(self, section: str) -> None:
        if self._tape:
            self._tape.next_section(section)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_weights(self, unit: nn.Module, _: Any) -> None:
        if self._tape:
            with torch.no_grad():
                weights = list(map(local, unit.parameters()))
            self._tape.add_refilled(handles_of(weights))

    @contextlib.contextmanager
    def recording(self) -> Iterator[Tape]:
        self._tape = tape = self._open_tape(list(self._model.buffers()))
        try:
            with recording(tape, _OUTSIDE):
                yield tape
        finally:
            self._tape = None


def as_one_op(name: Boundary, run: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Hides the ops of `run` from the tape, so that all others keep the keys that they have in the unsplit model."""
    results: list[Tensor] = run_as_one_op(name, [], run, None)
    return results


def as_repeatable_op(name: Boundary, collective: Callable[[Tensor], Tensor], operand: Tensor) -> Tensor:
    """The same, for a collective that the ranks can run again in the backward pass."""
    if torch.compiler.is_compiling():
        return collective(operand)
    result: Tensor = run_as_one_op(name, [operand], lambda: collective(operand), functools.partial(_again, collective))
    return result


def _again(collective: Callable[[Tensor], Tensor], operands: list[Tensor]) -> tuple[list[int], object]:
    results = [collective(operands[0].detach())]
    return handles_of(results), results
