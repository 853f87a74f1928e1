"""The memory that a replay may use."""

from __future__ import annotations

from memplan import _core
from memplan._gpu_profile import GpuProfile


def scenario_for(gpu: GpuProfile, allocator: str, budget: int | None) -> _core.Scenario:
    return _core.Scenario(allocator, gpu.total_memory, gpu.context, gpu.context_margin, budget)


def without_limit(allocator: str) -> _core.Scenario:
    return _core.Scenario(allocator, 1 << 58, 0, 0, None)
