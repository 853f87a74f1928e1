"""One call of an output layer that has been put off."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import torch

from memplan._base.errors import Unsupported
from memplan._torch.internals import version


class Use(enum.Enum):
    CHUNKED = enum.auto()
    WHOLE = enum.auto()
    TOO_LATE = enum.auto()  # what the logits are made of has changed


def refuse_if_late(use: Use) -> None:
    if use is Use.TOO_LATE:
        raise Unsupported(
            "the plan skips the logits, and the output layer's weights or input have been freed or updated since: "
            "read the logits sooner, or plan again with a script that reads them within the traced steps"
        )


class Projection:
    """`updates` counts the optimizers' writes, since a fused one leaves a weight's version as it was."""

    def __init__(
        self, operands: tuple[Any, Any, Any], rows: int, updates: Callable[[], int], on_use: Callable[[Use], None]
    ) -> None:
        hidden, weight, bias = operands
        kind = hidden.device.type
        if torch.is_autocast_enabled(kind) and weight.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(kind)
            hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        self.hidden, self.weight, self.bias, self.rows, self.on_use = hidden, weight, bias, rows, on_use
        self.needs_gradients = torch.is_grad_enabled()
        self._updates = updates if weight is operands[1] else lambda: 0
        self._versions_then, self._updates_then = self._versions(), self._updates()

    def _versions(self) -> list[int]:
        tensors = self.hidden, self.weight, self.bias
        return [version(each) for each in tensors if each is not None and not each.is_inference()]

    def is_unwritten(self) -> bool:
        return self._versions() == self._versions_then

    def is_current(self) -> bool:
        return self.is_unwritten() and self._updates() == self._updates_then
