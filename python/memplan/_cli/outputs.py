"""How a command ends."""

from __future__ import annotations

import contextlib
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


def conclude(report: Report, json: Path | None, trace: Path | None = None, snapshot: Path | None = None) -> NoReturn:
    for path, save in ((json, report.save_json), (trace, report.save_trace), (snapshot, report.save_snapshot)):
        if path:
            save(path)
    finish(report, report.verdict)
