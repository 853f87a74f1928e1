"""The commands that end in a report."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Annotated

import typer

from memplan import _core
from memplan._calibration import calibrate
from memplan._cli import options
from memplan._files import check_writable, read_limited
from memplan._predict import build_report
from memplan._settings import DEFAULT_STEPS, Settings
from memplan._trace_script import trace_script
from memplan.errors import BadInput
from memplan.report import Report

_EXIT_STATUS = {"fits": 0, "does_not_fit": 1, "too_close": 3}
_MAX_TRACE_BYTES = 1 << 30


def _check_outputs(source: Path, *outputs: Path | None) -> None:
    taken = {source.resolve()}
    for output in filter(None, outputs):
        check_writable(output)
        if output.resolve() in taken:
            raise BadInput(f"cannot write {output}: this command already uses that file")
        taken.add(output.resolve())


def _conclude(report: Report, json: Path | None) -> None:
    if json:
        report.save_json(json)
    with contextlib.suppress(BrokenPipeError):
        print(report, flush=True)
    raise typer.Exit(_EXIT_STATUS[report.verdict])


def trace(
    script: options.Script,
    arguments: options.ScriptArguments = None,
    gpu: options.Gpu = None,
    budget: options.Budget = None,
    allocator: options.Allocator = None,
    steps: options.Steps = str(DEFAULT_STEPS),
    routing: options.Routing = "balanced",
    json: options.Json = None,
    save_trace: options.SaveTrace = None,
    measure: Annotated[bool, typer.Option("--measure", help="Measure uncached ops on the local GPU first.")] = False,
) -> None:
    """Run a training script with no GPU, and say whether it fits and why.

    Example: memplan trace --gpu h100 train.py --batch-size 8
    """
    settings = Settings.parse(gpu, budget, allocator, steps, routing)
    _check_outputs(script, json, save_trace)
    run = functools.partial(trace_script, script, arguments or [], settings, options.tell)
    if measure:
        calibrate(run, settings.gpu, options.tell)
    report = run().report(settings)
    if save_trace:
        report.save_trace(save_trace)
    _conclude(report, json)


def replay(
    file: Annotated[Path, typer.Argument(help="A trace from `memplan trace --save-trace`.")],
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the GPU that it was traced for.")] = None,
    budget: options.Budget = None,
    allocator: Annotated[str | None, typer.Option(metavar="CONF", help="Default: the traced run's.")] = None,
    json: options.Json = None,
) -> None:
    """Predict a saved trace again, under another budget or allocator setting.

    Example: memplan replay --budget 24GiB --allocator expandable_segments:True run.trace
    """
    _check_outputs(file, json)
    data = read_limited(file, _MAX_TRACE_BYTES)
    try:
        saved = _core.Trace.decode(data)
    except BadInput as error:
        raise BadInput(f"{file}: {error}") from None
    allocator = saved.properties.get("allocator", "") if allocator is None else allocator
    settings = Settings.parse(gpu or saved.gpu, budget, allocator, "all", "balanced")
    notes = []
    if settings.gpu.name != saved.gpu:
        notes.append(f"The trace was made for {saved.gpu}, and keeps that GPU's kernels and workspaces.")
    _conclude(build_report(saved, settings.gpu, allocator, settings.budget, notes), json)
