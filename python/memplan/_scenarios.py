"""The memory that a replay may use."""

from __future__ import annotations

from memplan import _core


def without_limit(allocator: str) -> _core.Scenario:
    return _core.Scenario(allocator, 1 << 58, 0, 0, None)
