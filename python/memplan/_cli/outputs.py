"""How a command ends: the files that it writes, its text and its exit status."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import NoReturn

import typer

from memplan._base.errors import BadInput
from memplan._base.files import check_writable
from memplan._formats import codec
from memplan._formats.common import Verdict
from memplan._reports.report import Report
from memplan._reports.text import render_sweep
from memplan._tracing.sweeps import sweep_of

_EXIT_STATUS = {"fits": 0, "does_not_fit": 1, "too_close": 3}


def check_outputs(source: Path, *outputs: Path | None) -> None:
    """Raises unless each output can be written, and is neither the input nor another output."""
    taken = {source.resolve()}
    for output in filter(None, outputs):
        check_writable(output)
        if output.resolve() in taken:
            raise BadInput(f"cannot write {output}: this command already uses that file")
        taken.add(output.resolve())


def finish_check(text: str, passed: bool) -> NoReturn:
    """For a command that passes or fails. Its exit statuses are those of a run that fits or does not."""
    finish(text, "fits" if passed else "does_not_fit")


def finish(text: object, verdict: Verdict) -> NoReturn:
    with contextlib.suppress(BrokenPipeError):
        print(text, flush=True)
    raise typer.Exit(_EXIT_STATUS[verdict])


def conclude_sweep(reports: list[Report], json: Path | None) -> NoReturn:
    sweep = sweep_of([report._data for report in reports])
    if json:
        codec.save(json, sweep)
    finish(render_sweep(sweep), sweep.verdict)


@dataclasses.dataclass(frozen=True)
class Outputs:
    """The files that a command was asked for."""

    json: Path | None = None
    html: Path | None = None
    trace: Path | None = None
    snapshot: Path | None = None
    perfetto: Path | None = None

    def checked(self, source: Path) -> Outputs:
        check_outputs(source, *vars(self).values())
        return self

    def check_for_sweep(self) -> None:
        if self != Outputs(self.json):
            raise BadInput("a sweep over GPUs writes only --json: name one GPU")

    def save(self, report: Report) -> None:
        for path, save in (
            (self.json, report.save_json),
            (self.html, report.save_html),
            (self.trace, report.save_trace),
            (self.snapshot, report.save_snapshot),
            (self.perfetto, report.save_perfetto),
        ):
            if path:
                save(path)

    def conclude(self, report: Report) -> NoReturn:
        self.save(report)
        finish(report, report._data.verdict)
