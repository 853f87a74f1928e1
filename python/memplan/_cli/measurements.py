"""The commands that fill and manage the cache of measured ops."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from memplan._base.errors import Unsupported
from memplan._base.sizes import format_size
from memplan._base.text import printable
from memplan._cli import options
from memplan._formats.gpu_profile import GpuProfile
from memplan._formats.job import ScriptProgram
from memplan._gpus.cache import Cache
from memplan._gpus.catalog import known_gpus, local_gpu_name
from memplan._gpus.exchange import export_cache, import_cache
from memplan._tracing import calibration
from memplan._tracing.settings import DEFAULT_STEPS, parse_settings

cache = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="List, export, import or clear measured ops.")


def _describe(gpu: GpuProfile) -> str:
    return printable(
        f"{gpu.name} ({gpu.device_name}): {format_size(gpu.total_memory)}, of which the context takes "
        f"{format_size(gpu.context)}; {gpu.half_tflops:.0f} TFLOP/s; memory {gpu.memory_gb_per_second:.0f} GB/s; "
        f"copies {gpu.to_device_gb_per_second:.0f} GB/s in and {gpu.to_host_gb_per_second:.0f} GB/s out; "
        f"{gpu.host_microseconds_per_op:.1f} microseconds to launch an op"
    )


def calibrate(
    script: Annotated[
        str | None,
        typer.Argument(
            metavar="[SCRIPT]", help="The script whose ops to measure. With none, the card itself is measured."
        ),
    ] = None,
    arguments: options.ScriptArguments = None,
    steps: options.Steps = str(DEFAULT_STEPS),
    routing: options.Routing = "balanced",
) -> None:
    """Measure the local GPU, or a script's ops on it, so that later traces are exact.

    Example: memplan calibrate train.py --batch-size 8
    """
    local = local_gpu_name()
    if local is None:
        raise Unsupported(
            "calibrating needs a GPU: run it on one, then carry the result over with `memplan cache export`"
        )
    if script is None or not any(gpu.measured and gpu.device_name == local for gpu in known_gpus()):
        print(f"Measured {_describe(calibration.measure_profile())}.")
    if script is not None:
        settings = parse_settings(None, steps=steps, routing=routing)
        count = calibration.calibrate(ScriptProgram.parse([script, *(arguments or [])]), settings, options.tell)
        print(f"Calibrated {count} new calls on {settings.gpu.name}.")


@cache.command("list")
def list_measurements(calls: Annotated[bool, typer.Option("--calls", help="Show each call too.")] = False) -> None:
    """Show the measured profiles, and how many calls are measured for each GPU and torch."""
    store = Cache()
    platforms, profiles = store.platforms(), store.profiles()
    print(f"{store.path}{'' if platforms or profiles else ' is empty'}")
    for gpu in profiles:
        print(_describe(gpu))
    for platform, count in platforms.items():
        print(printable(f"{platform}: {count} calls"))
        for call, found in store.read(platform).items() if calls else ():
            print(printable(f"  {call}  {found.steady}  {found.seconds * 1e6:.0f} us"))


@cache.command("export")
def export_measurements(file: Path) -> None:
    """Write every measurement and profile to a JSON file."""
    print(f"Exported {export_cache(Cache(), file)} measurements.")


@cache.command("import")
def import_measurements(file: Path) -> None:
    """Add the measurements of an exported file."""
    print(f"Imported {import_cache(Cache(), file)} measurements.")


@cache.command()
def clear() -> None:
    """Remove every measurement and profile."""
    print(f"Removed {Cache().clear()} measurements.")
