"""The commands that check something, and predict nothing."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from memplan import _diff, _doctor
from memplan._cli import options
from memplan._cli.outputs import check_outputs, finish
from memplan._files import printable, write_json


def diff(
    before: Annotated[Path, typer.Argument(help="A report from --json.")],
    after: Annotated[Path, typer.Argument(help="A later one.")],
    tolerance: Annotated[str, typer.Option(metavar="SIZE", help="How much a peak may grow: 100MiB, 2%.")] = "0",
    json: options.Json = None,
) -> None:
    """Compare two saved reports. The exit status is 1 if the second is worse.

    Example: memplan diff --tolerance 2% main.json branch.json
    """
    for source in (before, after):
        check_outputs(source, json)
    found = _diff.compare(before, after, tolerance)
    if json:
        write_json(json, found)
    finish(_diff.render(found), "fits" if found["passed"] else "does_not_fit")


def doctor() -> None:
    """Check the torch build, the GPU and the cache. The exit status is 2 if something is wrong.

    Example: memplan doctor
    """
    findings = list(_doctor.examine())
    for name, is_well, text in findings:
        print(printable(f"{'ok' if is_well else 'PROBLEM':9}{name}: {text}"))
    raise typer.Exit(0 if all(is_well for _, is_well, _ in findings) else 2)
