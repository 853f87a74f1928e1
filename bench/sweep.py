"""Draws op calls with no GPU, then measures them on one.

python bench/sweep.py draw CALLS.xz FAMILY=COUNT... [--first-seed N]
python bench/sweep.py measure CALLS.xz MEASURED.xz [--probes N] [--seconds N]

Each line of MEASURED holds a call, its steady footprint, and its first one if that differs, with tabs between.
"""

from __future__ import annotations

import argparse
import lzma
import queue
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from memplan._formats.job import ScriptProgram
from memplan._tracing.probe import Probe, Unmeasurable
from memplan._tracing.script import trace_script
from memplan._tracing.settings import parse_settings

# The programs make their operands with these.
_SCAFFOLDING = ("aten::empty", "aten::zero_", "aten::fill_", "aten::uniform_")


def draw(path: Path, families: list[str], first_seed: int) -> None:
    settings = parse_settings("h100", None, "")
    script = Path(__file__).with_name("sweep_script.py")

    def calls_of(request: str) -> list[str]:
        family, count = request.split("=")
        calls = trace_script(
            ScriptProgram.parse([script, family, str(first_seed), count]), settings, print
        ).findings.unmeasured
        return [call for call in calls if not call.startswith(_SCAFFOLDING)]

    with ThreadPoolExecutor(2) as pool:
        calls = dict.fromkeys(call for calls in pool.map(calls_of, families) for call in calls)
    path.write_bytes(lzma.compress("".join(f"{call}\n" for call in calls).encode(), preset=2))
    print(f"{len(calls)} calls")


def measure(calls: Path, measured: Path, probes: int, seconds: float) -> None:
    pending: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    for call in [*lzma.decompress(calls.read_bytes()).decode().splitlines(), *[None] * probes]:
        pending.put(call)
    deadline = time.monotonic() + seconds
    lines: list[str] = []

    def work(_: int) -> None:
        with Probe() as probe:
            while (call := pending.get()) and time.monotonic() < deadline:
                try:
                    found = probe.measure(call)
                    lines.append(
                        f"{call}\t{found.steady}" + (f"\t{found.first}" if found.first != found.steady else "")
                    )
                except Unmeasurable as error:
                    print(f"{call[:300]}: {error}", file=sys.stderr)

    with ThreadPoolExecutor(probes) as pool:
        list(pool.map(work, range(probes)))
    measured.write_bytes(lzma.compress("".join(f"{line}\n" for line in sorted(lines)).encode(), preset=2))
    print(f"{len(lines)} measured, {max(0, pending.qsize() - probes)} left")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("draw", "measure"))
    parser.add_argument("calls", type=Path)
    parser.add_argument("rest", nargs="+")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--probes", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=float("inf"))
    options = parser.parse_args()
    if options.action == "draw":
        draw(options.calls, options.rest, options.first_seed)
    else:
        measure(options.calls, Path(options.rest[0]), options.probes, options.seconds)
