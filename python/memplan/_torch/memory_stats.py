"""The dictionary behind torch.cuda.memory_stats, for allocators that are not torch's own."""

from __future__ import annotations

from typing import Any

_POOLS = ("all", "small_pool", "large_pool")
_UNMODELLED_BY_POOL = ("allocation", "segment", "active", "inactive_split", "inactive_split_bytes")
_UNMODELLED_COUNTS = ("num_alloc_retries", "num_ooms", "num_sync_all_streams", "num_device_alloc", "num_device_free")


def _counter(current: int = 0, peak: int = 0) -> dict[str, int]:
    return {"current": current, "peak": peak, "allocated": current, "freed": 0}


def memory_stats_of(gauges: dict[str, tuple[int, int]]) -> dict[str, Any]:
    """`gauges` has the current value and the peak of each byte counter, for both pools together. The rest read 0."""
    stats: dict[str, Any] = {name: {pool: _counter() for pool in _POOLS} for name in _UNMODELLED_BY_POOL}
    for name, (current, peak) in gauges.items():
        stats[name] = {pool: _counter() for pool in _POOLS} | {"all": _counter(current, peak)}
    oversize = {"oversize_allocations": _counter(), "oversize_segments": _counter(), "max_split_size": -1}
    return stats | oversize | dict.fromkeys(_UNMODELLED_COUNTS, 0)
