"""The commands that fill and manage the cache of measured ops."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Annotated

import typer

from memplan import _calibration
from memplan._cache import Cache
from memplan._cache_exchange import export_cache, import_cache
from memplan._cli import options
from memplan._files import printable
from memplan._gpus import local_gpu_name
from memplan._settings import DEFAULT_STEPS, Settings
from memplan._trace_script import trace_script
from memplan.errors import Unsupported

cache = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="List, export, import or clear measured ops.")


def calibrate(
    script: options.Script,
    arguments: options.ScriptArguments = None,
    steps: options.Steps = str(DEFAULT_STEPS),
    routing: options.Routing = "balanced",
) -> None:
    """Measure a script's ops on the local GPU, one at a time, so that later traces are exact.

    Example: memplan calibrate train.py --batch-size 8
    """
    if local_gpu_name() is None:
        raise Unsupported(
            "calibrating needs a GPU: run it on one, then carry the result over with `memplan cache export`"
        )
    settings = Settings.parse(None, None, None, steps, routing)
    run = functools.partial(trace_script, script, arguments or [], settings, options.tell)
    print(f"Calibrated {_calibration.calibrate(run, settings.gpu, options.tell)} new calls on {settings.gpu}.")


@cache.command("list")
def list_measurements(calls: Annotated[bool, typer.Option("--calls", help="Show each call too.")] = False) -> None:
    """Show how many calls are measured, for each GPU and torch."""
    store = Cache()
    platforms = store.platforms()
    print(f"{store.path}{'' if platforms else ' is empty'}")
    for platform, count in platforms.items():
        print(printable(f"{platform}: {count} calls"))
        for call, found in store.read(platform).items() if calls else ():
            print(printable(f"  {call}  {found.steady}  {found.seconds * 1e6:.0f} us"))


@cache.command("export")
def export_measurements(file: Path) -> None:
    """Write every measurement to a JSON file."""
    print(f"Exported {export_cache(Cache(), file)} measurements.")


@cache.command("import")
def import_measurements(file: Path) -> None:
    """Add the measurements of an exported file."""
    print(f"Imported {import_cache(Cache(), file)} measurements.")


@cache.command()
def clear() -> None:
    """Remove every measurement."""
    print(f"Removed {Cache().clear()} measurements.")
