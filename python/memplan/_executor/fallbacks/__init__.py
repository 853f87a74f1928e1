"""The measures that run a module on some rows at a time. The planner tries them only when nothing else fits.

Each is listed in `FALLBACKS` of `_formats/plan.py`, and is the file here that has its field's name. That file has:

- `run(module, call, rows, args, kwargs)`, which takes the place of `call(*args, **kwargs)` under a plan;
- a `Scout`, which watches a survey and proposes the modules and rows to use.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, Protocol, cast

from torch import nn

from memplan._base.patching import Function
from memplan._formats.plan import Rows
from memplan._formats.survey import SurveyRequest


class FallbackScout(Protocol):
    def watches(self, model: nn.Module, name: str) -> set[str]:
        """The paths of the modules whose calls it wants to see. `name` is the model's own path."""

    def call(self, module: nn.Module, path: str, call: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes one such call, and learns from it."""

    def propose(self) -> list[Rows]:
        """What the plan's field should hold next, or nothing if the measure cannot save more."""


class FallbackFile(Protocol):
    run: Callable[[nn.Module, Function, int, tuple[Any, ...], dict[str, Any]], Any]
    Scout: Callable[[SurveyRequest], FallbackScout]


def implementation_of(field: str) -> FallbackFile:
    return cast(FallbackFile, importlib.import_module(f"{__name__}.{field}"))
