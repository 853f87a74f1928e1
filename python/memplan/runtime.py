"""Streams, arrays, pools, a compacting arena and a chunk store, with no torch. See docs/runtime.md."""

from memplan._base.errors import OutOfMemory
from memplan._native._runtime import (
    Arena,
    BufferManager,
    ChunkStore,
    Device,
    DeviceArray,
    DeviceView,
    DType,
    Event,
    Stream,
    Usage,
    from_dlpack,
)

__all__ = [
    "Arena",
    "BufferManager",
    "ChunkStore",
    "DType",
    "Device",
    "DeviceArray",
    "DeviceView",
    "Event",
    "OutOfMemory",
    "Stream",
    "Usage",
    "from_dlpack",
]
