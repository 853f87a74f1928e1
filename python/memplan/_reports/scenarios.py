"""Scenarios: an allocator's settings, and the memory that a replay may use under them."""

from __future__ import annotations

from memplan._formats.gpu_profile import GpuProfile
from memplan._native import _core


def scenario_for(gpu: GpuProfile, allocator: str, budget: int | None) -> _core.Scenario:
    return _core.Scenario(allocator, gpu.total_memory, gpu.context, gpu.context_margin, budget)


def without_limit(allocator: str) -> _core.Scenario:
    return _core.Scenario(allocator, 1 << 58, 0, 0, None)
