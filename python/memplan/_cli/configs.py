"""The command that starts from a model's config."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from memplan._cli import options
from memplan._cli.outputs import check_outputs, conclude
from memplan._model_config import OPTIMIZERS, ConfigJob, parse_count
from memplan._settings import Settings
from memplan.errors import BadInput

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
    gpu: options.Gpu = None,
    budget: options.Budget = None,
    allocator: options.Allocator = None,
    steps: options.Steps = "3",
    routing: options.Routing = "balanced",
    json: options.Json = None,
    save_trace: options.SaveTrace = None,
) -> None:
    """Say whether a transformers model fits, from its config alone.

    Example: memplan estimate --gpu h100 --batch 2 --seq 4k --checkpointing config.json
    """
    settings = Settings.parse(gpu, budget, allocator, steps, routing)
    if settings.steps is None:
        raise BadInput("--steps all is for scripts: give a number")
    rows, length = parse_count(batch, "--batch"), parse_count(seq, "--seq")
    check_outputs(Path(config), json, save_trace)
    job = ConfigJob.read(
        config, dtype, mixed_precision, optimizer, accumulation, attention, checkpointing, lora, remote_code
    )
    conclude(job.trace(settings, rows, length).report(settings), json, save_trace)
