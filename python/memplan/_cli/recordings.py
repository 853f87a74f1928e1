"""The commands that read a finished run."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from memplan._base.errors import BadInput
from memplan._cli import options
from memplan._cli.outputs import Outputs, check_outputs, finish_check
from memplan._formats import codec
from memplan._formats.trace_properties import properties_of
from memplan._reports.explain.explanation import explain_text, explain_trace, recorded_limit
from memplan._reports.explain.text import render
from memplan._reports.prediction import build_report
from memplan._reports.recordings import open_recording
from memplan._tracing.settings import parse_settings

Gpu = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The GPU to predict for. Default: the trace's own, else the local GPU or h100."),
]


def replay(
    file: Annotated[Path, typer.Argument(help="A PyTorch memory snapshot, or a trace from --save-trace.")],
    gpu: Gpu = None,
    budget: options.Budget = None,
    allocator: Annotated[
        str | None, typer.Option(metavar="CONF", help="The allocator's settings. Default: the recorded run's.")
    ] = None,
    device: options.Device = None,
    json: options.Json = None,
    html: options.Html = None,
    save_trace: options.SaveTrace = None,
    save_snapshot: options.SaveSnapshot = None,
    save_perfetto: options.SavePerfetto = None,
) -> None:
    """Predict a recorded run again, under another budget or allocator setting.

    Example: memplan replay --budget 24GiB --allocator expandable_segments:True snapshot.pickle
    """
    outputs = Outputs(json, html, save_trace, save_snapshot, save_perfetto).checked(file)
    saved = open_recording(file, device)
    if isinstance(saved, str):
        raise BadInput(f"{file} is not a memplan trace or a memory snapshot. `memplan explain` reads error messages")
    allocator = properties_of(saved).allocator if allocator is None else allocator
    settings = parse_settings(gpu or saved.gpu or None, budget, allocator)
    notes, cap = list(settings.assumptions), settings.budget
    if saved.gpu and settings.gpu.name != saved.gpu:
        notes.append(f"The trace was made for {saved.gpu}, and keeps that GPU's kernels and workspaces.")
    if gpu is None and budget is None and (found := recorded_limit(saved)):
        cap = found.bytes
        notes += found.assumptions or [
            "The limit is the one under which the recorded run failed; --budget sets another."
        ]
    outputs.conclude(build_report(saved, settings.gpu, allocator, cap, notes))


def explain(
    file: Annotated[Path, typer.Argument(help="A snapshot, a trace, or an error's text. - is standard input.")] = Path(
        "-"
    ),
    gpu: Gpu = None,
    budget: options.Budget = None,
    device: options.Device = None,
    json: options.Json = None,
) -> None:
    """Say why a run ran out of memory, and what to do about it.

    Example: python train.py 2>&1 | memplan explain
    """
    check_outputs(file, json)
    if str(file) == "-" and sys.stdin.isatty():
        options.tell("paste the error, then press Ctrl-D")
    saved = open_recording(file, device)
    if isinstance(saved, str):
        found = explain_text(saved)
    else:
        settings = parse_settings(gpu or saved.gpu or None, budget, "")
        found = explain_trace(saved, settings.gpu, bool(gpu or saved.gpu), settings.budget)
    if json:
        codec.save(json, found)
    finish_check(render(found), not found.out_of_memory)
