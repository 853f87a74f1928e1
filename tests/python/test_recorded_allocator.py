"""The allocator models against recordings of the real ones, on an H100 under torch 2.11."""

import json
import lzma
import statistics
from pathlib import Path

import pytest
from memplan._native import _core
from memplan._reports.snapshots.reading import to_trace

DATA = Path(__file__).parents[1] / "data"
LENDING_POOL, UNSPLIT_POOL = 1, 2


def read(path):
    return json.loads(lzma.decompress(path.read_bytes()))


PEAKS = json.loads((DATA / "peaks.json").read_text())["workloads"]
LOGS = sorted((DATA / "logs").iterdir())
RECORDED = read(DATA / "allocator_programs.json.xz")


def replay_log(log, keep=lambda action: True):
    job, variant = log.name.split(".")[:2]
    truth = PEAKS[job][variant]
    entries = [
        dict(zip(("action", "addr", "size", "stream"), row, strict=True)) for row in read(log)["events"] if keep(row[0])
    ]
    trace = to_trace({"device_traces": [entries]}, None)
    return (
        truth,
        trace,
        _core.replay(trace, _core.Scenario(truth.get("allocator", ""), 1 << 50, 0, 0, truth.get("cap"))),
    )


@pytest.mark.parametrize("log", LOGS, ids=lambda log: log.name)
def test_a_jobs_log_replays_to_the_byte(log):
    truth, trace, replayed = replay_log(log)
    assert (replayed["allocated"], replayed["reserved"]) == (truth["peak_allocated"], truth["peak_reserved"])
    assert replayed["failed_at"] == (_core.recorded_crisis(trace)["event"] if truth["out_of_memory"] else None)


def test_logs_without_their_segments_replay_closely():
    runs = [replay_log(log, lambda action: not action.startswith("segment")) for log in LOGS]
    errors = [abs(replayed["reserved"] / truth["peak_reserved"] - 1) for truth, _, replayed in runs]
    assert statistics.median(errors) <= 0.001 and max(errors) <= 0.01


@pytest.mark.parametrize(
    "program", RECORDED["programs"], ids=lambda program: f"{program['allocator']}-{program['cap']}"
)
def test_a_random_program_matches_at_every_event(program):
    allocator = _core.Allocator(program["allocator"], (2, 11), [(address, 0) for address in program["segments"]])
    if program["cap"]:
        allocator.set_cap(program["cap"])
    live = {}
    for number, (action, block, size, stream, pool, address, *counters) in enumerate(program["rows"]):
        if action == "allocate":
            live[block] = allocator.allocate(size, stream, (pool, pool == LENDING_POOL, pool == UNSPLIT_POOL))
            assert (live[block] is None) == (address == 0), number
            if address and "expandable" not in program["allocator"]:
                assert allocator.address(live[block]) == address, number
        elif action == "free":
            allocator.free(live.pop(block))
        elif action == "record_stream":
            allocator.record_stream(live[block], stream)
        elif action == "release_pool":
            allocator.release_pool(pool)
        else:
            allocator.empty_cache()
        assert list(allocator.current()) == counters, number


def test_the_pinned_allocator_matches_at_every_event():
    allocator = _core.PinnedAllocator()
    for action, size, reserved in RECORDED["pinned"]:
        getattr(allocator, action)(size)
        assert allocator.reserved() == reserved


def test_the_stream_ordered_pool_is_close_to_the_drivers():
    errors = []
    for program in read(DATA / "async_pool.json.xz").values():
        pool, live, peak = _core.StreamOrderedAllocator(program["capacity"], 0), {}, 0
        pool.set_release_threshold(program["threshold"])
        for action, block, size, stream, address, _, _ in program["rows"]:
            if action == "allocate" and address:
                live[block] = pool.allocate(size, stream)
            elif action == "free" and live[block] is not None:
                pool.free(live[block])
            elif action == "synchronize":
                pool.synchronize()
            elif action == "trim":
                pool.trim_to(size)
            peak = max(peak, pool.current()[1])
        errors.append(abs(peak / max(row[-1] for row in program["rows"]) - 1))
    assert statistics.median(errors) < 0.01 and max(errors) < 0.07
