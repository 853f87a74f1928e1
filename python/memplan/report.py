"""A prediction, and the reasons for it."""

from __future__ import annotations

import copy
import os
from pathlib import Path
from typing import Any

from memplan import _core
from memplan._estimates import Estimates
from memplan._files import write_atomically, write_json
from memplan._pictures.page import framed, render_page, write_page
from memplan._pictures.run import Run
from memplan._report_text import render
from memplan._scenarios import without_limit
from memplan._snapshots.writing import to_pickle
from memplan.errors import BadInput

# From the best to the worst.
VERDICTS = ("fits", "too_close", "does_not_fit")


class Report:
    """What `memplan.trace` returns. Each field of docs/formats.md is an attribute; sizes are bytes."""

    gpu: str
    verdict: str
    out_of_memory: bool
    peak_allocated: int
    peak_reserved: int
    peak_requested: int
    peak_process: int
    peak_pinned: int
    assumptions: list[str]

    def __init__(self, trace: _core.Trace, scenario: _core.Scenario, fields: dict[str, Any]) -> None:
        self._scenario = scenario
        self._trace = trace
        self._fields = fields
        vars(self).update(copy.deepcopy(fields))

    def _with(self, **fields: Any) -> Report:
        return Report(self._trace, self._scenario, self._fields | fields)

    def to_dict(self) -> dict[str, Any]:
        """The fields that `--json` writes."""
        return copy.deepcopy(self._fields)

    def estimates(self, step: int | None = None) -> Estimates:
        """Bytes, FLOPs and time for each module and op of a step, counted from 1. The default is the last."""
        if step is not None and step < 1:
            raise BadInput(f"step is {step}: steps are counted from 1")
        return Estimates(self._trace, step)

    def save_json(self, path: str | os.PathLike[str]) -> None:
        write_json(Path(path), self._fields)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that `memplan replay` reads."""
        write_atomically(Path(path), self._trace.encode())

    def save_snapshot(self, path: str | os.PathLike[str]) -> None:
        """Writes the predicted run as a memory snapshot, for PyTorch's viewer."""
        failure = self._fields["failure"] and self._fields["failure"] | {"limit": self._fields["limit"]}
        write_atomically(Path(path), to_pickle(self._trace, self._scenario, self._fields["allocator"], failure))

    def _run(self) -> Run:
        unlimited = without_limit(self._fields["allocator"])
        return Run(self._trace, unlimited if self._fields["failure"] else self._scenario, self._fields["limit"])

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes a page with pictures, which works offline."""
        write_page(Path(path), repr(self), {"Memory over time": self._run()})

    def save_perfetto(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline that ui.perfetto.dev opens."""
        from memplan._pictures.perfetto import to_perfetto

        write_atomically(Path(path), to_perfetto(self._run()))

    def _repr_html_(self) -> str:
        return framed(render_page(repr(self), {"Memory over time": self._run()}))

    def __repr__(self) -> str:
        return render(self._fields)
