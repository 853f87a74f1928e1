"""Gives torch's CUDA allocator its settings, or puts memplan's arena in its place."""

from __future__ import annotations

from typing import Any

import torch

from memplan._base.allocator_settings import ARENA
from memplan._base.errors import Unsupported
from memplan._base.patching import replace
from memplan._native import _tracer
from memplan._torch.memory_stats import memory_stats_of

_fractions: dict[int, float] = {}


def _stats(device: int) -> dict[str, Any]:
    return memory_stats_of(_tracer.arena_stats(device))


def _set_fraction(fraction: float, device: int) -> None:
    _fractions[device] = fraction
    _tracer.cap_arena(device, round(fraction * torch.cuda.get_device_properties(device).total_memory))


def _has_arena() -> bool:
    return getattr(torch._C, "_cuda_memoryStats", None) is _stats


def install_arena() -> None:
    if torch.cuda.is_initialized():
        raise Unsupported(
            "this plan's allocator has to be chosen before CUDA starts: use `memplan run`, or apply the plan to a "
            "model on the CPU with device='cuda', before any other use of the GPU"
        )
    functions = _tracer.arena_functions()
    allocator: Any = torch._C._cuda_customAllocator(functions["allocate"], functions["free"])
    allocator.set_record_stream_fn(functions["record_stream"])
    allocator.set_reset_fn(functions["trim"])
    allocator.set_begin_allocate_to_pool(functions["begin_pool"])
    torch._C._cuda_changeCurrentAllocator(allocator)
    # A pluggable allocator has no figures of its own, and torch raises an error when a script asks for them.
    replace(
        torch._C,
        _cuda_memoryStats=_stats,
        _cuda_resetPeakMemoryStats=_tracer.reset_arena_peaks,
        _cuda_resetAccumulatedMemoryStats=lambda _: None,
        _cuda_setMemoryFraction=_set_fraction,
        _cuda_getMemoryFraction=lambda device: _fractions.get(device, 1.0),
        _accelerator_isAllocatorInitialized=lambda: True,
        _accelerator_getDeviceStats=_stats,
        _accelerator_resetPeakStats=_tracer.reset_arena_peaks,
        _accelerator_resetAccumulatedStats=lambda _: None,
        _accelerator_emptyCache=torch.cuda.empty_cache,
    )


def set_allocator(settings: str) -> None:
    if settings == ARENA:
        if not _has_arena():
            install_arena()
    elif _has_arena():
        raise Unsupported("an earlier plan put memplan's arena in place of torch's allocator: start another process")
    else:
        torch._C._accelerator_setAllocatorSettings(settings)
