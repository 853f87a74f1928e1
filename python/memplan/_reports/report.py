"""The public Report: a prediction, with the trace that it came from."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import msgspec

from memplan._base.errors import BadInput
from memplan._base.files import write_atomically
from memplan._formats import codec
from memplan._formats.report import ReportData
from memplan._native import _core
from memplan._reports.estimates import Estimates
from memplan._reports.pictures.page import framed, render_page, write_page
from memplan._reports.pictures.run import Run
from memplan._reports.scenarios import without_limit
from memplan._reports.snapshots.writing import to_pickle
from memplan._reports.text import render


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
    peak_paged: int
    assumptions: list[str]

    def __init__(self, trace: _core.Trace, scenario: _core.Scenario, data: ReportData) -> None:
        self._scenario = scenario
        self._trace = trace
        self._data = data
        vars(self).update(self.to_dict())

    def _with(self, **changes: Any) -> Report:
        return Report(self._trace, self._scenario, msgspec.structs.replace(self._data, **changes))

    def to_dict(self) -> codec.JsonObject:
        """The fields that `--json` writes."""
        return codec.to_json(self._data)

    def estimates(self, step: int | None = None) -> Estimates:
        """Bytes, FLOPs and time for each module and op of a step, counted from 1. The default is the last."""
        if step is not None and step < 1:
            raise BadInput(f"step is {step}: steps are counted from 1")
        return Estimates(self._trace, step)

    def save_json(self, path: str | os.PathLike[str]) -> None:
        codec.save(Path(path), self._data)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that `memplan replay` reads."""
        write_atomically(Path(path), self._trace.encode())

    def save_snapshot(self, path: str | os.PathLike[str]) -> None:
        """Writes the predicted run as a memory snapshot, for PyTorch's viewer."""
        write_atomically(Path(path), to_pickle(self._trace, self._scenario, self._data))

    def _run(self) -> Run:
        unlimited = without_limit(self._data.allocator)
        return Run(self._trace, unlimited if self._data.failure else self._scenario, self._data.limit)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes a page with pictures, which works offline."""
        write_page(Path(path), repr(self), {"Memory over time": self._run()})

    def save_perfetto(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline that ui.perfetto.dev opens."""
        from memplan._reports.pictures.perfetto import to_perfetto

        write_atomically(Path(path), to_perfetto(self._run()))

    def _repr_html_(self) -> str:
        return framed(render_page(repr(self), {"Memory over time": self._run()}))

    def __repr__(self) -> str:
        return render(self._data)
