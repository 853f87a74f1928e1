"""The commands that make, run and check a plan."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from memplan import _verify
from memplan._cli import configs, options
from memplan._cli.outputs import Outputs, check_outputs, finish
from memplan._files import write_json
from memplan._model_config import ConfigJob, parse_count
from memplan._pictures.page import write_page
from memplan._plan import Plan
from memplan._planning import Limits, make_plan
from memplan._run_script import check_script
from memplan._settings import DEFAULT_STEPS, Settings
from memplan._trace_script import Traced, trace_script
from memplan._warm_worker import trace_warm
from memplan.errors import BadInput, DoesNotFit

PlanFile = Annotated[Path, typer.Argument(metavar="PLAN", help="From `memplan plan`.")]


def _is_config(source: str) -> bool:
    path = Path(source)
    return path.is_dir() or path.suffix == ".json" or (not path.exists() and path.suffix != ".py")


class ScriptOrConfig(TyperCommand):
    """Options may follow a config. What follows a script is the script's."""

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        source = self.make_parser(context).parse_args(list(args))[0].get("script")
        context.allow_interspersed_args = isinstance(source, str) and _is_config(source)
        return super().parse_args(context, args)


def plan(
    script: Annotated[str, typer.Argument(metavar="SCRIPT|CONFIG", help="A script, or what `estimate` takes.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PLAN", help="Where to write the plan.")],
    arguments: options.ScriptArguments = None,
    gpu: options.Gpu = None,
    budget: options.Budget = None,
    host_budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="A cap on what the plan puts on the host.")
    ] = None,
    allocator: Annotated[str | None, typer.Option(metavar="CONF", help="Default: the planner chooses.")] = None,
    steps: options.Steps = str(DEFAULT_STEPS),
    routing: options.Routing = "balanced",
    exact: Annotated[bool, typer.Option("--exact", help="Choose nothing that changes rounding.")] = False,
    micro_batches: Annotated[
        bool, typer.Option("--micro-batches", help="If nothing else fits, split the batch inside blocks.")
    ] = False,
    batch: Annotated[str | None, typer.Option(metavar="N", help="With a config: rows in each pass.")] = None,
    seq: Annotated[str | None, typer.Option(metavar="N", help="With a config: tokens in each row.")] = None,
    dtype: configs.Dtype = None,
    mixed_precision: configs.MixedPrecision = None,
    optimizer: configs.Optimizer = "adamw",
    accumulation: configs.Accumulation = 1,
    attention: configs.Attention = None,
    lora: configs.Lora = None,
    remote_code: configs.RemoteCode = False,
    json: options.Json = None,
    html: options.Html = None,
) -> None:
    """Find the fastest way to make a script fit, with no GPU.

    Example: memplan plan --budget 24GiB -o plan.json train.py --batch-size 8
    """
    settings = Settings.parse(gpu, budget, allocator, steps, routing)
    limits = Limits.parse(settings, host_budget, exact, micro_batches)
    check_outputs(Path(script), output, json, html)
    again: Callable[..., Traced]
    if _is_config(script):
        if batch is None or seq is None or arguments or settings.steps is None:
            raise BadInput(
                f"{script} is not a script. A config needs --batch, --seq and a number of steps, and takes no arguments"
            )
        job = ConfigJob.read(
            script, dtype, mixed_precision, optimizer, accumulation, attention, False, lora, remote_code
        )
        again = functools.partial(job.trace, settings, parse_count(batch, "--batch"), parse_count(seq, "--seq"))
        plain = again()
    elif any((batch, seq, dtype, mixed_precision, attention, lora, optimizer != "adamw", accumulation != 1)):
        raise BadInput("--batch, --dtype and the like are for a config: a script's own arguments go after its name")
    else:
        plain = trace_script(Path(script), arguments or [], settings, options.tell)
        again = functools.partial(
            trace_warm, settings, argv=[script, *(arguments or [])], modules=plain.libraries, quiet=True
        )
    try:
        found, traced = make_plan(plain, again, settings, limits)
    except DoesNotFit as refusal:
        if json or html:
            Outputs(json, html).save(
                plain.report(settings)._with(verdict="does_not_fit", out_of_memory=True, remedies=[str(refusal)])
            )
        finish(refusal, "does_not_fit")
    found.save(output)
    if json or html:
        before, after = plain.report(settings), traced.report(settings, found.to_dict())
        Outputs(json).save(after)
        if html:
            write_page(html, repr(found), {"With the plan": after._run(), "Without it": before._run()})
    finish(found, "fits")


def run(plan: PlanFile, script: options.Script, arguments: options.ScriptArguments = None) -> None:
    """Really train, under a plan, with no edit to the script.

    Example: memplan run plan.json train.py --batch-size 8
    """
    Plan.load(plan)
    check_script(script)
    os.execv(sys.executable, [sys.executable, "-P", "-m", "memplan._run", str(plan), str(script), *(arguments or [])])


def verify(
    plan: PlanFile,
    script: options.Script,
    arguments: options.ScriptArguments = None,
    steps: Annotated[int, typer.Option(metavar="N", help="How many optimizer steps to compare.")] = 3,
    json: options.Json = None,
) -> None:
    """Train a few steps with and without a plan, and compare losses, gradients, weights and memory.

    Example: memplan verify plan.json train.py --batch-size 8
    """
    fields = Plan.load(plan).to_dict()
    check_script(script)
    check_outputs(script, json)
    settings = Settings.parse("h100", None, "", steps, "balanced")
    found = _verify.verify([str(script), *(arguments or [])], settings, fields, options.tell)
    if json:
        write_json(json, found)
    finish(_verify.render(found), "fits" if found["passed"] else "does_not_fit")
