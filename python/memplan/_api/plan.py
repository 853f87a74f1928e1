"""The public Plan: a plain value, which can be saved, read and applied."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Self

from memplan._base.files import load_json, write_json
from memplan._formats import codec
from memplan._formats.plan import PlanData
from memplan._planning.text import render

if TYPE_CHECKING:
    import torch


class AppliedPlan:
    """What `Plan.apply` returns. Leaving `with` removes it."""

    def __init__(self, undo: list[Callable[[], None]]) -> None:
        self._undo = undo

    def remove(self) -> None:
        """Makes the model and the optimizer ordinary again. All their state has to fit the device."""
        while self._undo:
            self._undo.pop()()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


class Plan:
    """What `memplan.plan` returns. `to_dict()` has the fields of docs/formats.md."""

    def __init__(self, fields: codec.JsonObject) -> None:
        self._data = codec.from_json(fields, PlanData)
        # Saving gives back the very fields that were read, with any that the user added.
        self._fields = copy.deepcopy(fields)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        return load_json(Path(path), PlanData.MAX_BYTES, Plan)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(Path(path), self._fields)

    def to_dict(self) -> codec.JsonObject:
        return copy.deepcopy(self._fields)

    def apply(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        device: str | torch.device | None = None,
    ) -> AppliedPlan:
        """Makes the model train under the plan. With `device`, the weights that the plan keeps on it move there."""
        from memplan._executor.attach import apply_to

        return AppliedPlan(apply_to(self._data, model, optimizer, device))

    def __repr__(self) -> str:
        return render(self._data)
