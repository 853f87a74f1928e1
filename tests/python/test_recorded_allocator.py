"""The allocator model against recordings of the real one, on an H100 under torch 2.11."""

import json
import lzma
from pathlib import Path

import pytest
from memplan import _core

DATA = Path(__file__).parents[1] / "data"


def read(path):
    return json.loads(lzma.decompress(path.read_bytes()))


PEAKS = json.loads((DATA / "peaks.json").read_text())["workloads"]
PROGRAMS = read(DATA / "allocator_programs.json.xz")


@pytest.mark.parametrize("log", sorted((DATA / "logs").iterdir()), ids=lambda log: log.name)
def test_a_jobs_log_replays_to_the_byte(log):
    job, variant = log.name.split(".")[:2]
    truth, events = PEAKS[job][variant], read(log)["events"]
    segments = [address for action, address, _, _ in events if action == "segment_alloc"]
    allocator = _core.Allocator(truth.get("allocator", ""), (2, 11), segments)
    if "cap" in truth:
        allocator.set_cap(truth["cap"])
    live = {}
    for action, address, size, stream in events:
        if action == "alloc":
            live[address] = allocator.allocate(size, stream)
            assert live[address] is not None
        elif action == "free_requested":
            allocator.free(live.pop(address))
        elif action == "oom":
            assert allocator.allocate(size, stream) is None
    assert allocator.peaks() == (truth["peak_allocated"], truth["peak_reserved"])


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: f"{program['allocator']}-{program['cap']}")
def test_a_random_program_matches_at_every_event(program):
    allocator = _core.Allocator(program["allocator"], (2, 11), program["segments"])
    if program["cap"]:
        allocator.set_cap(program["cap"])
    live = {}
    for number, (action, block, size, stream, address, *counters) in enumerate(program["rows"]):
        if action == "allocate":
            live[block] = allocator.allocate(size, stream)
            assert (live[block] is None) == (address == 0), number
            if address and program["segments"]:
                assert allocator.address(live[block]) == address, number
        elif action == "free":
            allocator.free(live.pop(block))
        elif action == "record_stream":
            allocator.record_stream(live[block], stream)
        else:
            allocator.empty_cache()
        assert list(allocator.current()) == counters, number
