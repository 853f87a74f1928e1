"""From a Trace to a snapshot that PyTorch's viewer opens."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Iterator

from memplan._base.allocator_settings import ARENA
from memplan._formats.codec import JsonObject
from memplan._formats.report import ReportData
from memplan._native import _core

Frames = Callable[[int], list[JsonObject]]
_END = 1 << 62


def _frames(trace: _core.Trace, number: int) -> list[JsonObject]:
    site = trace.site(number)
    frames = [{"filename": "??", "line": 0, "name": f"{site['op']} ({site['phase']})"}] if site["op"] else []
    for place in filter(None, (site["library_line"], site["line"])):
        file, _, line = place.rpartition(":")
        frames.append({"filename": file, "line": int(line) if line.isdecimal() else 0, "name": site["module"]})
    return frames


def _blocks(segment: _core.Segment, frames: Frames) -> Iterator[JsonObject]:
    def gap(start: int, stop: int) -> list[JsonObject]:
        hole = {"address": start, "size": stop - start, "requested_size": 0, "state": "inactive", "frames": []}
        return [hole] if stop != start else []

    end = segment["address"]
    for block in segment["blocks"]:
        yield from gap(end, block["address"])
        if block["size"]:
            placed = {"address": block["address"], "size": block["size"], "requested_size": block["bytes"]}
            yield {**placed, "state": "active_allocated", "frames": frames(block["site"])}
        end = block["address"] + block["size"]
    yield from gap(end, segment["address"] + segment["bytes"])


def _segment(segment: _core.Segment, frames: Frames) -> JsonObject:
    used = sum(block["size"] for block in segment["blocks"])
    return {
        "device": 0,
        "address": segment["address"],
        "total_size": segment["bytes"],
        "allocated_size": used,
        "active_size": used,
        "requested_size": sum(block["bytes"] for block in segment["blocks"]),
        "stream": segment["stream"],
        "segment_type": "small" if segment["small"] else "large",
        "segment_pool_id": (0, segment["pool"]),
        "is_expandable": segment["expandable"],
        "frames": [],
        "blocks": list(_blocks(segment, frames)),
    }


def to_pickle(trace: _core.Trace, scenario: _core.Scenario, report: ReportData) -> bytes:
    """The modelled run, up to its failure if it has one. Only the native allocator has snapshots, so it stands in."""
    allocator, failure = report.allocator, report.failure
    is_native = allocator != ARENA and "cudaMallocAsync" not in allocator
    placement, failed_at = _core.place(trace, scenario)
    end = _END if failed_at is None else failed_at
    frames = functools.cache(functools.partial(_frames, trace))
    history = [
        {
            "action": action,
            "addr": address,
            "size": size,
            "stream": stream,
            "pool_id": (0, pool),
            "frames": frames(site),
            "time_us": time,
        }
        for time, (action, address, size, stream, pool, site) in enumerate(_core.history_until(trace, placement, end))
    ]
    if failure and failed_at is not None:
        oom = {
            "action": "oom",
            "size": failure.requested,
            "device_free": max(0, report.limit - failure.reserved),
        }
        history.append(oom | {"stream": 0, "frames": frames(_core.moment(trace, end)["site"]), "time_us": len(history)})
    return pickle.dumps(
        {
            "segments": [_segment(segment, frames) for segment in _core.segments_at(trace, placement, end)],
            "device_traces": [history],
            "allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": allocator if is_native else ""},
        },
        protocol=4,
    )
