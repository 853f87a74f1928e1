"""Puts a custom autograd Function on the tape as one op, so that a plan can recompute what its own kernels make."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from memplan._base.patching import Function
from memplan._executor.fallbacks.tiles import Guard
from memplan._executor.paged import Paged
from memplan._executor.script_line import refusal
from memplan._executor.settings_in_reach import is_constant, settings_in_reach
from memplan._native import _tracer
from memplan._torch.compiler import COMPILED_GRAPH
from memplan._torch.internals import handles_of, has_own_dispatch, tensors_in

# Their Python is known to change nothing outside the call. The first two also only read the objects that they take.
_READS_OBJECTS = (COMPILED_GRAPH, "bitsandbytes.autograd._functions.MatMul4Bit")
_LIGER = re.compile(r"liger_kernel\.ops\.")


def name_of(kind: type) -> str:
    """As a plan lists it."""
    return f"{kind.__module__}.{kind.__name__}"


def is_trusted(kind: type) -> bool:
    return name_of(kind) in _READS_OBJECTS or bool(_LIGER.match(kind.__module__))


def can_pass_again(kind: type, args: Sequence[Any]) -> bool:
    """Whether the arguments can be had as they are now, in the backward pass."""
    takes_objects = name_of(kind) in _READS_OBJECTS
    return all(
        isinstance(each, Paged) or not has_own_dispatch(each)
        if isinstance(each, torch.Tensor)
        else takes_objects or is_constant(each)
        for each in args
    )


def _never_unpacked(_: object) -> NoReturn:
    raise AssertionError("the graph of a recomputed Function has no backward pass")


class _Again:
    """One call, without its tensors."""

    def __init__(self, apply: Function, kind: type, args: Sequence[Any]) -> None:
        self._apply, self._kind = apply, kind
        self._trains = {i: each.requires_grad for i, each in enumerate(args) if isinstance(each, torch.Tensor)}
        self._args = [None if i in self._trains else each for i, each in enumerate(args)]
        self._settings = self._read_settings()

    def _read_settings(self) -> list[object]:
        return [] if is_trusted(self._kind) else settings_in_reach([getattr(self._kind, "forward", None)], {})

    def _checked(self, args: list[Any]) -> Any:
        if is_trusted(self._kind):
            return self._apply(self._kind, *args)
        if self._read_settings() != self._settings:
            raise refusal(
                f"the plan runs {self._kind.__name__} again in the backward pass, and a variable that it reads has "
                "changed since its call: change that after backward()"
            )
        guard = Guard()
        with guard.until_stopped():
            return guard.call(self._apply, self._kind, *args)
        raise refusal(f"the plan runs {self._kind.__name__} again in the backward pass, and it {guard.objection}")

    def __call__(self, tensors: list[torch.Tensor]) -> tuple[list[int], object]:
        args = list(self._args)
        # What a Function saves depends on which of its inputs need a gradient.
        for (i, trains), tensor in zip(self._trains.items(), tensors, strict=True):
            args[i] = tensor.detach().requires_grad_(trains)
        saved: list[torch.Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, _never_unpacked):
            returned = self._checked(args)
        results = [each.detach() for each in (*tensors_in([returned]), *saved)]
        # The graph holds the hook, which must not keep the graph's own tensors alive.
        saved.clear()
        return handles_of(results), results


def run_as_one_op(name: str, inputs: list[torch.Tensor], run: Function, again: Any) -> Any:
    """The tape sees one op in place of those of `run`. It cannot recompute that op if `again` is None."""
    returned: list[Any] = []

    def followed() -> tuple[list[int], object]:
        returned.append(run())
        return handles_of(tensors_in(returned)), None

    return returned[0] if _tracer.follow_function(name, handles_of(inputs), followed, again) else run()


def apply_as_one_op(apply: Function, kind: type, args: Sequence[Any]) -> Any:
    """`apply` is torch's own, which takes the Function's class first."""
    inputs = [each for each in args if isinstance(each, torch.Tensor)]
    again = _Again(apply, kind, args) if can_pass_again(kind, args) else None
    return run_as_one_op(kind.__name__, inputs, lambda: apply(kind, *args), again)
