"""From a Trace to a snapshot that PyTorch's viewer opens."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from memplan import _core

Frames = Callable[[int], list[dict[str, Any]]]
_END = 1 << 62


def _frames(trace: _core.Trace, number: int) -> list[dict[str, Any]]:
    site = trace.site(number)
    frames = [{"filename": "??", "line": 0, "name": f"{site['op']} ({site['phase']})"}] if site["op"] else []
    for place in filter(None, (site["library_line"], site["line"])):
        file, _, line = place.rpartition(":")
        frames.append({"filename": file, "line": int(line) if line.isdecimal() else 0, "name": site["module"]})
    return frames


def _blocks(segment: dict[str, Any], frames: Frames) -> Iterator[dict[str, Any]]:
    end = segment["address"]
    for block in [*segment["blocks"], {"address": end + segment["bytes"], "size": 0}]:
        if gap := block["address"] - end:
            yield {"address": end, "size": gap, "requested_size": 0, "state": "inactive", "frames": []}
        if block["size"]:
            placed = {"address": block["address"], "size": block["size"], "requested_size": block["bytes"]}
            yield placed | {"state": "active_allocated", "frames": frames(block["site"])}
        end = block["address"] + block["size"]


def _segment(segment: dict[str, Any], frames: Frames) -> dict[str, Any]:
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


def to_pickle(trace: _core.Trace, scenario: _core.Scenario, allocator: str, failure: dict[str, Any] | None) -> bytes:
    """The modelled run up to its failure, if it has one. The stream-ordered pool has no snapshots."""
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
            "size": failure["requested"],
            "device_free": max(0, failure["limit"] - failure["reserved"]),
        }
        history.append(oom | {"stream": 0, "frames": frames(_core.moment(trace, end)["site"]), "time_us": len(history)})
    return pickle.dumps(
        {
            "segments": [_segment(segment, frames) for segment in _core.segments_at(trace, placement, end)],
            "device_traces": [history],
            "allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": "" if "cudaMallocAsync" in allocator else allocator},
        },
        protocol=4,
    )
