"""The `trace` command."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Annotated

import typer

from memplan._base.errors import BadInput
from memplan._cli import options
from memplan._cli.outputs import Outputs
from memplan._formats import codec
from memplan._formats.plan import PlanData
from memplan._tracing.calibration import calibrate
from memplan._tracing.ranks import trace_ranks
from memplan._tracing.script import trace_script
from memplan._tracing.settings import DEFAULT_STEPS, parse_settings
from memplan._tracing.traced import SpawnsRanks
from memplan._tracing.world import NODE_SIZE, World, assume_nccl


def trace(
    script: options.Script,
    arguments: options.ScriptArguments = None,
    gpu: options.Gpu = None,
    budget: options.Budget = None,
    allocator: options.Allocator = None,
    steps: options.Steps = str(DEFAULT_STEPS),
    routing: options.Routing = "balanced",
    json: options.Json = None,
    html: options.Html = None,
    save_trace: options.SaveTrace = None,
    save_snapshot: options.SaveSnapshot = None,
    save_perfetto: options.SavePerfetto = None,
    plan: Annotated[
        Path | None, typer.Option("--plan", metavar="PLAN", help="Predict the run under this plan.")
    ] = None,
    measure: Annotated[bool, typer.Option("--measure", help="Measure uncached ops on the local GPU first.")] = False,
    keep_files: Annotated[
        bool, typer.Option("--keep-files", help="Keep the script's new files and appends, but no checkpoints.")
    ] = False,
    world_size: Annotated[int | None, typer.Option(metavar="N", help="Run it as torchrun would, on N GPUs.")] = None,
    rank: Annotated[list[int] | None, typer.Option(metavar="N", help="Trace this rank; may be repeated.")] = None,
    node_size: options.NodeSize = NODE_SIZE,
    nccl_memory: options.NcclMemory = None,
) -> None:
    """Run a training script with no GPU, and say whether it fits and why.

    Example: memplan trace --gpu h100 train.py --batch-size 8
    """
    loaded = codec.load(plan, PlanData) if plan else None
    settings = parse_settings(gpu or (loaded.gpu if loaded else None), budget, allocator, steps, routing)
    outputs = Outputs(json, html, save_trace, save_snapshot, save_perfetto).checked(script)
    world = World.parse(1 if world_size is None else world_size, node_size, nccl_memory, settings.gpu.total_memory)
    as_ranks = functools.partial(trace_ranks, script, arguments or [], settings, keep_files=keep_files)
    if world_size is not None:
        if plan or measure:
            raise BadInput("--plan and --measure are for one GPU: leave them out, or see `memplan parallel`")
        outputs.conclude(as_ranks(world, rank or [], options.tell))
    if rank:
        raise BadInput("--rank needs --world-size")
    run = functools.partial(trace_script, script, arguments or [], settings, options.tell, loaded)
    if measure:
        calibrate(run, settings.gpu, options.tell)
    try:
        traced = run(keep_files=keep_files)
    except SpawnsRanks as spawned:
        if plan:
            raise
        options.tell(f"the script spawns {spawned.count} processes that use the GPU: tracing them as ranks")
        world = World.parse(spawned.count, spawned.count, nccl_memory, settings.gpu.total_memory)
        outputs.conclude(as_ranks(world, [], options.tell, is_inferred=True))
    # The script may have set up a process group by itself.
    assume_nccl(traced.trace, world)
    outputs.conclude(traced.report(settings, loaded))
