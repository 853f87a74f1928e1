"""The command that spreads a model over many GPUs."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Annotated

import typer

from memplan._cli import configs, options
from memplan._cli.outputs import check_outputs, finish
from memplan._files import write_json
from memplan._model_config import ConfigJob, parse_count
from memplan._parallel import exports
from memplan._parallel.deepspeed import DeepSpeedSettings, model_deepspeed
from memplan._parallel.layout import Layouts
from memplan._parallel.request import Request
from memplan._parallel.search import Search
from memplan._pictures.page import write_page
from memplan._predict import build_report
from memplan._settings import Settings
from memplan._world import NODE_SIZE, World
from memplan.errors import BadInput

Degree = Annotated[int | None, typer.Option(metavar="N", help="Fix this degree.")]
Export = Annotated[Path | None, typer.Option(metavar="FILE", help="Find a layout that it can express, and write it.")]


def parallel(
    config: configs.Config,
    gpus: Annotated[int, typer.Option(metavar="N", help="How many GPUs there are in all.")],
    batch: Annotated[str, typer.Option(metavar="N", help="Rows in each step, over all GPUs.")],
    seq: configs.Seq,
    dp: Degree = None,
    shard: Degree = None,
    tp: Degree = None,
    pp: Degree = None,
    dtype: configs.Dtype = None,
    mixed_precision: configs.MixedPrecision = None,
    optimizer: configs.Optimizer = "adamw",
    attention: configs.Attention = None,
    lora: configs.Lora = None,
    remote_code: configs.RemoteCode = False,
    gpu: options.Gpu = None,
    budget: options.Budget = None,
    allocator: Annotated[str | None, typer.Option(metavar="CONF", help="Default: expandable segments.")] = None,
    steps: Annotated[str, typer.Option(metavar="N", help="How many steps to trace of a finalist.")] = "2",
    routing: options.Routing = "balanced",
    node_size: options.NodeSize = NODE_SIZE,
    node_link: Annotated[str | None, typer.Option(metavar="RATE", help="A GPU's, in its node: 360GB/s.")] = None,
    network_link: Annotated[str | None, typer.Option(metavar="RATE", help="A GPU's. Default: 50GB/s.")] = None,
    nccl_memory: options.NcclMemory = None,
    deepspeed: Annotated[Path | None, typer.Option(metavar="FILE", help="Model these settings instead.")] = None,
    checkpointing: Annotated[bool, typer.Option("--checkpointing", help="With --deepspeed: it is on.")] = False,
    write_accelerate: Export = None,
    write_deepspeed: Export = None,
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """Rank the ways to train a transformers model on many GPUs, with no GPU.

    Example: memplan parallel --gpu h100 --gpus 64 --batch 256 --seq 4k config.json
    """
    settings = Settings.parse(gpu, budget, allocator, steps, routing)
    world, length = World.parse(gpus, node_size, nccl_memory, settings.gpu.total_memory), parse_count(seq, "--seq")
    check_outputs(Path(config), json, html, write_accelerate, write_deepspeed)
    degrees = {"dp": dp, "shard": shard, "tp": tp, "pp": pp}
    theirs = DeepSpeedSettings.read(deepspeed) if deepspeed else None
    if theirs and (write_accelerate or write_deepspeed or mixed_precision or any(degrees.values())):
        raise BadInput("--deepspeed takes the layout and the precision from its file: leave those options out")
    if checkpointing and not theirs:
        raise BadInput("the search chooses what to recompute: leave out --checkpointing")
    dtype = dtype or (theirs.dtype() if theirs else None)
    job = ConfigJob.read(config, dtype, mixed_precision, optimizer, 1, attention, False, lora, remote_code)
    degrees |= {"tp": tp or 1} if write_deepspeed else {}
    request = Request.parse(settings, world, batch, degrees, (node_link, network_link), job.mixed_precision)
    request = dataclasses.replace(request, is_portable=bool(write_accelerate or write_deepspeed))
    run = functools.partial(job.run, settings, config=dataclasses.asdict(job), length=length, optimizer=optimizer)
    search = Search(run, request, options.tell)
    found = (model_deepspeed(theirs, search, request, checkpointing) if theirs else search.run()).to_dict()
    for best in found["layouts"][:1] if request.is_portable else ():
        found["assumptions"].insert(0, exports.caveat(best))
        if write_accelerate:
            write_json(write_accelerate, exports.accelerate_settings(best, node_size))
        if write_deepspeed:
            write_json(write_deepspeed, exports.deepspeed_settings(best, job.dtype))
    if json:
        write_json(json, found)
    if html:
        worst = search.worst_rank(found["layouts"][0]) if found["layouts"] else None
        report = worst and build_report(worst.trace, settings.gpu, request.allocator, settings.budget, [])
        write_page(html, repr(Layouts(found)), {"The first layout's worst rank": report._run()} if report else {})
    finish(Layouts(found), found["verdict"])
