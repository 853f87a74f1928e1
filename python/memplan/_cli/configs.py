"""The commands that start from a model's config."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from memplan._cli import options
from memplan._cli.outputs import Outputs, finish
from memplan._files import write_json
from memplan._model_config import OPTIMIZERS, ConfigJob, parse_count
from memplan._report_text import bullets
from memplan._settings import Settings
from memplan._sweeps import boundary_text, gpu_names, largest, sweep_text
from memplan.errors import BadInput
from memplan.report import VERDICTS, Report

Config = Annotated[str, typer.Argument(metavar="CONFIG", help="A config.json, a model's folder, or a hub name.")]
Batch = Annotated[str, typer.Option(metavar="N", help="Rows in each forward pass.")]
Seq = Annotated[str, typer.Option(metavar="N", help="Tokens in each row; 4k is 4096.")]
Dtype = Annotated[
    str | None, typer.Option(metavar="D", help="Of the weights: fp32, bf16, fp16. Default: the config's.")
]
MixedPrecision = Annotated[str | None, typer.Option(metavar="D", help="Autocast to bf16 or fp16.")]
Optimizer = Annotated[str, typer.Option(metavar="O", help=", ".join(OPTIMIZERS))]
Accumulation = Annotated[int, typer.Option(metavar="N", help="Forward passes in each step.")]
Attention = Annotated[str | None, typer.Option(metavar="sdpa|eager", help="Default: the model's.")]
Checkpointing = Annotated[bool, typer.Option("--checkpointing", help="Gradient checkpointing.")]
Lora = Annotated[int | None, typer.Option(metavar="R", help="Train LoRA adapters of this rank.")]
RemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")]
Gpus = Annotated[
    str | None, typer.Option(metavar="NAMES", help="h100; h100,a100-40gb; all. Default: the local GPU, else h100.")
]


def _each_gpu(
    gpus: str | None, outputs: Outputs, budget: str | None, allocator: str | None, steps: str, routing: str
) -> list[Settings]:
    each = [Settings.parse(name, budget, allocator, steps, routing) for name in gpu_names(gpus)]
    if each[0].steps is None:
        raise BadInput("--steps all is for scripts: give a number")
    if each[1:] and outputs != Outputs(outputs.json):
        raise BadInput("a sweep over GPUs writes only --json: name one GPU")
    return each


def _conclude_sweep(reports: list[Report], json: Path | None) -> NoReturn:
    rows = [report.to_dict() for report in reports]
    best = min((report.verdict for report in reports), key=VERDICTS.index)
    notes = list(dict.fromkeys(note for report in reports for note in report.assumptions))
    if json:
        write_json(json, {"format": 1, "verdict": best, "reports": rows, "assumptions": notes})
    finish("\n".join([sweep_text(rows), *bullets("Assumptions", notes)]), best)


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
    job = ConfigJob.read(
        config, dtype, mixed_precision, optimizer, accumulation, attention, checkpointing, lora, remote_code
    )
    reports = [job.trace(settings, rows, length).report(settings) for settings in each]
    if reports[1:]:
        _conclude_sweep(reports, json)
    outputs.conclude(reports[0])


def maximum(
    what: Annotated[str, typer.Argument(metavar="batch|seq", help="What to find.")],
    config: Config,
    batch: Annotated[str | None, typer.Option(metavar="N", help="For max seq: rows in each pass.")] = None,
    seq: Annotated[str | None, typer.Option(metavar="N", help="For max batch: tokens in each row.")] = None,
    multiple: Annotated[int | None, typer.Option(metavar="N", help="Default: 1 for batch, 128 for seq.")] = None,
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
    job = ConfigJob.read(
        config, dtype, mixed_precision, optimizer, accumulation, attention, checkpointing, lora, remote_code
    )
    reports = [largest(job, settings, given.get("batch"), given.get("seq"), unit) for settings in each]
    if reports[1:]:
        _conclude_sweep(reports, json)
    outputs.conclude(
        reports[0], boundary_text(reports[0].to_dict(), "batch" if what == "batch" else "sequence") + "\n\n"
    )
