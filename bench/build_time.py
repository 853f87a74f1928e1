"""Times the build beside an earlier commit's: python bench/build_time.py [--demo] [--peer COMMIT]

Both are built in fresh clones, so changes that are not committed are not measured.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from speed import check

CHECKOUT = Path(__file__).resolve().parents[1]


class Cost(NamedTuple):
    cpu_seconds: float  # user and system, over all processes
    wall_seconds: float
    resident_mib: float  # of the largest process


def make(target: str, clone: Path) -> Cost:
    start = time.perf_counter()
    environment = os.environ | {"CCACHE_DISABLE": "1"}
    with subprocess.Popen(["make", target], cwd=clone, env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"make {target} failed")
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 1024)


def measure(commit: str, target: str) -> Cost:
    revision = subprocess.check_output(["git", "rev-parse", "--short", commit], cwd=CHECKOUT, text=True).strip()
    with tempfile.TemporaryDirectory() as clone:
        subprocess.run(["git", "clone", "--quiet", "--shared", "--no-checkout", CHECKOUT, clone], check=True)
        subprocess.run(["git", "checkout", "--quiet", revision], cwd=clone, check=True)
        if target == "install":
            make(".venv/.ready", Path(clone))
        cost = make(target, Path(clone))
    print(
        f"make {target} at {revision}: {cost.cpu_seconds:.0f} s of CPU, {cost.wall_seconds:.0f} s in all, "
        f"largest process {cost.resident_mib:.0f} MiB",
        flush=True,
    )
    return cost


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default="3fa39c9", metavar="COMMIT", help="default: %(default)s")
    parser.add_argument("--demo", action="store_true", help="time all of `make demo`, installing torch included")
    options = parser.parse_args()
    target = "demo" if options.demo else "install"
    # HEAD goes first, so that a cold pip cache cannot flatter it.
    ours, peer = measure("HEAD", target), measure(options.peer, target)
    if options.demo:
        ratio = ours.wall_seconds / peer.wall_seconds
        return check("times the peer's wall time (at most a half)", ratio, ratio <= 1 / 2)
    ratio = ours.cpu_seconds / peer.cpu_seconds
    return check("times the peer's CPU time (at most a third)", ratio, ratio <= 1 / 3)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
