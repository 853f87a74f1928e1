"""The commands that check something, and predict nothing."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from memplan._base.text import printable
from memplan._cli import options
from memplan._cli.outputs import check_outputs, finish_check
from memplan._formats import codec
from memplan._reports.diff import compare, render
from memplan._tracing.doctor import examine


def diff(
    before: Annotated[Path, typer.Argument(help="A report that --json wrote.")],
    after: Annotated[Path, typer.Argument(help="The report to compare with it.")],
    tolerance: Annotated[
        str, typer.Option(metavar="SIZE", help="How much a peak may grow, such as 100MiB or 2%.")
    ] = "0",
    json: options.Json = None,
) -> None:
    """Compare two saved reports. The exit status is 1 if the second is worse.

    Example: memplan diff --tolerance 2% main.json branch.json
    """
    for source in (before, after):
        check_outputs(source, json)
    found = compare(before, after, tolerance)
    if json:
        codec.save(json, found)
    finish_check(render(found), found.passed)


def doctor() -> None:
    """Check the torch build, the GPU and the cache. The exit status is 2 if something is wrong.

    Example: memplan doctor
    """
    findings = list(examine())
    for name, is_well, text in findings:
        print(printable(f"{'ok' if is_well else 'PROBLEM':9}{name}: {text}"))
    raise typer.Exit(0 if all(is_well for _, is_well, _ in findings) else 2)
