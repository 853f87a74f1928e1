"""Times replay against a plain Python model, and `explain` against loading a snapshot: python bench/replay_speed.py"""

from __future__ import annotations

import json
import lzma
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

import python_allocator
from memplan._native import _core
from memplan._reports.snapshots.reading import to_trace

DATA = Path(__file__).parents[1] / "tests/data"
UNLIMITED = _core.Scenario("", 1 << 50, 0, 0, None)
SNAPSHOT_BYTES = 500_000_000


def entries_of(log: Path) -> list[dict[str, Any]]:
    """With everything freed at the end, so that it can be repeated."""
    rows, live = json.loads(lzma.decompress(log.read_bytes()))["events"], {}
    for action, address, size, stream in rows:
        if action == "alloc":
            live[address] = size, stream
        elif action == "free_requested":
            del live[address]
    rows += [
        [action, address, *rest] for address, rest in live.items() for action in ("free_requested", "free_completed")
    ]
    return [dict(zip(("action", "addr", "size", "stream"), row, strict=True)) for row in rows]


def requests_of(log: Path, repeats: int = 1) -> _core.Trace:
    entries = [entry for entry in entries_of(log) if not entry["action"].startswith("segment")]
    return to_trace({"device_traces": [entries * repeats]}, None)


def replay_seconds(trace: _core.Trace) -> float:
    return min(timeit.repeat(lambda: _core.replay(trace, UNLIMITED), number=1, repeat=9))


def time_replay() -> None:
    ratios = []
    for log in sorted(DATA.glob("logs/*.default.json.xz")):
        trace = requests_of(log)
        events, ours = trace.device_events(), _core.replay(trace, UNLIMITED)
        assert python_allocator.replay(events) == (ours["allocated"], ours["reserved"])
        peer = min(timeit.repeat(lambda events=events: python_allocator.replay(events), number=1, repeat=3))
        ratios.append(peer / (seconds := replay_seconds(trace)))
        print(f"{log.name:42}{seconds / len(events) * 1e9:4.0f} ns an event {ratios[-1]:5.1f}x")
    print(f"against Python: median {statistics.median(ratios):.1f} times faster, least {min(ratios):.1f}")
    short, long = (replay_seconds(requests_of(DATA / "logs/llama_8b_full.default.json.xz", n)) for n in (3, 30))
    print(f"ten times the events: {long / short:.1f} times the time")


def write_snapshot(path: Path) -> None:
    """A long run's history, with stacks that share their frames as real ones do."""
    sample = pickle.loads(lzma.decompress((DATA / "snapshots/cpp_stacks.pickle.xz").read_bytes()))["device_traces"][0]
    step = entries_of(DATA / "logs/llama_8b_full.default.json.xz")

    def history(repeats: int) -> list[dict[str, Any]]:
        stacks = (sample[i % len(sample)] for i in range(len(step) * repeats))
        return [
            model | entry | {"frames": list(model.get("frames", ()))}
            for model, entry in zip(stacks, step * repeats, strict=True)
        ]

    repeats = -(-SNAPSHOT_BYTES // (len(pickle.dumps(history(2))) - len(pickle.dumps(history(1)))))
    path.write_bytes(pickle.dumps({"device_traces": [history(repeats)]}))


def wall_seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def time_explain() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_snapshot(path := Path(folder, "snapshot.pickle"))
        load = wall_seconds(
            "-c", "import os, pickle, sys; x = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)", str(path)
        )
        explain = wall_seconds("-m", "memplan", "explain", str(path))
        print(f"{path.stat().st_size / 1e6:.0f} MB: loaded in {load:.1f} s, explained in {explain:.1f} s")


if __name__ == "__main__":
    time_replay()
    time_explain()
