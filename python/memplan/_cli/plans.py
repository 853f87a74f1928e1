"""The commands that make, run and check a plan."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from memplan import _verify
from memplan._cli import options
from memplan._cli.outputs import check_outputs, finish
from memplan._files import write_json
from memplan._plan import Plan
from memplan._planning import Limits, make_plan
from memplan._run_script import check_script
from memplan._settings import DEFAULT_STEPS, Settings
from memplan._trace_script import trace_script
from memplan._warm_worker import trace_warm
from memplan.errors import DoesNotFit

PlanFile = Annotated[Path, typer.Argument(metavar="PLAN", help="From `memplan plan`.")]


def plan(
    script: options.Script,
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
    json: options.Json = None,
) -> None:
    """Find the fastest way to make a script fit, with no GPU.

    Example: memplan plan --budget 24GiB -o plan.json train.py --batch-size 8
    """
    settings = Settings.parse(gpu, budget, allocator, steps, routing)
    limits = Limits.parse(settings, host_budget)
    check_outputs(script, output, json)
    plain = trace_script(script, arguments or [], settings, options.tell)
    again = functools.partial(
        trace_warm, settings, argv=[str(script), *(arguments or [])], modules=plain.libraries, quiet=True
    )
    try:
        found, traced = make_plan(plain, again, settings, limits, exact)
    except DoesNotFit as refusal:
        if json:
            write_json(
                json,
                plain.report(settings).to_dict()
                | {"verdict": "does_not_fit", "out_of_memory": True, "remedies": [str(refusal)]},
            )
        finish(refusal, "does_not_fit")
    found.save(output)
    if json:
        traced.report(settings, found.to_dict()).save_json(json)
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
