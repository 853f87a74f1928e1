"""How a command ends."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import NoReturn

import typer

from memplan._files import check_writable
from memplan.errors import BadInput
from memplan.report import Report

_EXIT_STATUS = {"fits": 0, "does_not_fit": 1, "too_close": 3}


def check_outputs(source: Path, *outputs: Path | None) -> None:
    taken = {source.resolve()}
    for output in filter(None, outputs):
        check_writable(output)
        if output.resolve() in taken:
            raise BadInput(f"cannot write {output}: this command already uses that file")
        taken.add(output.resolve())


def finish(text: object, verdict: str) -> NoReturn:
    with contextlib.suppress(BrokenPipeError):
        print(text, flush=True)
    raise typer.Exit(_EXIT_STATUS[verdict])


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

    def save(self, report: Report) -> None:
        for kind, path in vars(self).items():
            if path:
                getattr(report, f"save_{kind}")(path)

    def conclude(self, report: Report, preface: str = "") -> NoReturn:
        self.save(report)
        finish(f"{preface}{report}", report.verdict)
