"""The commands that start from a model's config."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from memplan._base.errors import BadInput
from memplan._base.sizes import parse_count
from memplan._cli import options
from memplan._cli.outputs import Outputs, finish
from memplan._formats import codec
from memplan._formats.job import Settings
from memplan._formats.report import MaximumReport
from memplan._reports.report import Report
from memplan._reports.text import render_maximum, render_sweep
from memplan._tracing.configs import OPTIMIZERS, read_config, trace_config
from memplan._tracing.settings import parse_settings
from memplan._tracing.sweeps import gpu_names, largest, sweep_of

Config = Annotated[str, typer.Argument(metavar="CONFIG", help="A config.json, a model's folder, or a hub name.")]
Batch = Annotated[str, typer.Option(metavar="N", help="The batch size: rows in each forward pass.")]
Seq = Annotated[str, typer.Option(metavar="N", help="The sequence length: tokens in each row. 4k is 4096.")]
Dtype = Annotated[
    str | None, typer.Option(metavar="D", help="The weights' dtype: fp32, bf16 or fp16. Default: the config's.")
]
MixedPrecision = Annotated[str | None, typer.Option(metavar="D", help="Run under autocast, in bf16 or fp16.")]
Optimizer = Annotated[str, typer.Option(metavar="O", help=f"One of {', '.join(OPTIMIZERS)}.")]
Accumulation = Annotated[
    int, typer.Option(metavar="N", help="How many forward and backward passes each step accumulates.")
]
Attention = Annotated[
    str | None, typer.Option(metavar="sdpa|eager", help="How attention is computed. Default: the model's own choice.")
]
Checkpointing = Annotated[bool, typer.Option("--checkpointing", help="Turn on gradient checkpointing.")]
Lora = Annotated[int | None, typer.Option(metavar="R", help="Train LoRA adapters of this rank.")]
RemoteCode = Annotated[
    bool,
    typer.Option("--trust-remote-code", help="Run the Python in the model's folder, if transformers lacks its type."),
]
Gpus = Annotated[
    str | None,
    typer.Option(
        metavar="NAMES", help="One GPU, a list such as h100,a100-40gb, or all. Default: the local GPU, else h100."
    ),
]


def _each_gpu(
    gpus: str | None, outputs: Outputs, budget: str | None, allocator: str | None, steps: str, routing: str
) -> list[Settings]:
    each = [parse_settings(name, budget, allocator, steps, routing) for name in gpu_names(gpus)]
    if each[0].steps is None:
        raise BadInput("--steps all is for scripts: give a number")
    if each[1:] and outputs != Outputs(outputs.json):
        raise BadInput("a sweep over GPUs writes only --json: name one GPU")
    return each


def _conclude_sweep(reports: list[Report], json: Path | None) -> NoReturn:
    sweep = sweep_of([report._data for report in reports])
    if json:
        codec.save(json, sweep)
    finish(render_sweep(sweep), sweep.verdict)


def estimate(
    config: Config,
    batch: Batch,
    seq: Seq,
    dtype: Dtype = None,
    mixed_precision: MixedPrecision = None,
    optimizer: Optimizer = "adamw",
    accumulation: Accumulation = 1,
    attention: Attention = None,
    checkpointing: Checkpointing = False,
    lora: Lora = None,
    remote_code: RemoteCode = False,
    gpu: Gpus = None,
    budget: options.Budget = None,
    allocator: options.Allocator = None,
    steps: options.Steps = "3",
    routing: options.Routing = "balanced",
    json: options.Json = None,
    html: options.Html = None,
    save_trace: options.SaveTrace = None,
) -> None:
    """Say whether a transformers model fits, from its config alone.

    Example: memplan estimate --gpu h100 --batch 2 --seq 4k --checkpointing config.json
    """
    outputs = Outputs(json, html, save_trace).checked(Path(config))
    each = _each_gpu(gpu, outputs, budget, allocator, steps, routing)
    rows, length = parse_count(batch, "--batch"), parse_count(seq, "--seq")
    model = read_config(
        config,
        dtype=dtype,
        mixed_precision=mixed_precision,
        optimizer=optimizer,
        accumulation=accumulation,
        attention=attention,
        checkpointing=checkpointing,
        lora=lora,
        remote_code=remote_code,
    )
    reports = [trace_config(model, settings, rows, length).report(settings) for settings in each]
    if reports[1:]:
        _conclude_sweep(reports, json)
    outputs.conclude(reports[0])


def maximum(
    what: Annotated[str, typer.Argument(metavar="batch|seq", help="The size to search for.")],
    config: Config,
    batch: Annotated[str | None, typer.Option(metavar="N", help="For max seq: rows in each pass.")] = None,
    seq: Annotated[str | None, typer.Option(metavar="N", help="For max batch: tokens in each row.")] = None,
    multiple: Annotated[
        int | None, typer.Option(metavar="N", help="Try only multiples of N. Default: 1 for batch, 128 for seq.")
    ] = None,
    dtype: Dtype = None,
    mixed_precision: MixedPrecision = None,
    optimizer: Optimizer = "adamw",
    accumulation: Accumulation = 1,
    attention: Attention = None,
    checkpointing: Checkpointing = False,
    lora: Lora = None,
    remote_code: RemoteCode = False,
    gpu: Gpus = None,
    budget: options.Budget = None,
    allocator: options.Allocator = None,
    steps: options.Steps = "3",
    routing: options.Routing = "balanced",
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """Find the largest batch, or the longest sequence, that fits.

    Example: memplan max batch --gpu h100,a100-40gb --seq 2k --lora 16 config.json
    """
    if what not in ("batch", "seq"):
        raise BadInput(f"cannot find the largest {what!r}: choose batch or seq")
    other = "seq" if what == "batch" else "batch"
    given = {
        name: parse_count(text, f"--{name}") for name, text in (("batch", batch), ("seq", seq)) if text is not None
    }
    if given.keys() != {other}:
        raise BadInput(f"max {what} needs --{other}, and takes no --{what}")
    outputs = Outputs(json, html).checked(Path(config))
    each = _each_gpu(gpu, outputs, budget, allocator, steps, routing)
    unit = (1 if what == "batch" else 128) if multiple is None else parse_count(multiple, "--multiple")
    model = read_config(
        config,
        dtype=dtype,
        mixed_precision=mixed_precision,
        optimizer=optimizer,
        accumulation=accumulation,
        attention=attention,
        checkpointing=checkpointing,
        lora=lora,
        remote_code=remote_code,
    )
    reports = [largest(model, settings, given.get("batch"), given.get("seq"), unit) for settings in each]
    if reports[1:]:
        _conclude_sweep(reports, json)
    outputs.save(reports[0])
    answer = reports[0]._data
    assert isinstance(answer, MaximumReport)
    finish(render_maximum(answer, "batch" if what == "batch" else "sequence"), answer.verdict)
