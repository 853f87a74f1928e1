"""A plan: a plain value, which can be saved, read and applied."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from memplan._files import load_json, write_json
from memplan._plan_checks import check_form
from memplan._plan_text import render

if TYPE_CHECKING:
    import torch

_MAX_BYTES = 64 << 20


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

    def __init__(self, fields: dict[str, Any]) -> None:
        check_form(fields)
        self._fields = copy.deepcopy(fields)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        return load_json(Path(path), _MAX_BYTES, Plan)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(Path(path), self._fields)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._fields)

    def apply(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        device: str | torch.device | None = None,
    ) -> AppliedPlan:
        """From now on the model trains under the plan. With `device`, what the plan keeps there moves there."""
        from memplan._executor.attach import apply_to

        return AppliedPlan(apply_to(self.to_dict(), model, optimizer, device))

    def __repr__(self) -> str:
        return render(self._fields)
