"""Answers torch.cuda.memory_* from a model of the allocator."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from memplan._base.allocator_settings import ARENA
from memplan._base.patching import replace
from memplan._formats.gpu_profile import GpuProfile
from memplan._native import _tracer
from memplan._torch import allocators
from memplan._torch.memory_stats import memory_stats_of

_pools: list[int] = []


class _Memory:
    def __init__(self, gpu: GpuProfile) -> None:
        self._gpu = gpu
        self.fraction = 1.0

    def stats(self, _: int = 0) -> dict[str, Any]:
        return memory_stats_of(_tracer.live_stats())

    def free_and_total(self, device: object = None) -> tuple[int, int]:
        reserved = _tracer.live_stats()["reserved_bytes"][0]
        return max(0, self._gpu.total_memory - self._gpu.context - reserved), self._gpu.total_memory

    def set_fraction(self, fraction: float, _: int) -> None:
        self.fraction = fraction
        _tracer.set_limit(int(fraction * self._gpu.total_memory) if fraction < 1 else 1 << 60)
        _tracer.assume(f"The script caps itself at {fraction:g} of the GPU's memory.")


def new_pool() -> tuple[int, int]:
    _pools.append(len(_pools) + 1)
    return 0, _pools[-1]


def has_made_pools() -> bool:
    return bool(_pools)


class MemPool:
    def __init__(self, allocator: object = None, use_on_oom: bool = False, no_split: bool = False) -> None:
        if allocator is not None:
            _tracer.assume("A memory pool's own allocator is taken to give what cudaMalloc would.")
        self.id = new_pool()
        self.identity = (self.id[1], use_on_oom, no_split)
        weakref.finalize(self, _tracer.release_pool, self.id[1])


@contextlib.contextmanager
def _use_mem_pool(pool: MemPool, device: object = None) -> Iterator[None]:
    outer = _tracer.exchange_pool(*pool.identity)
    try:
        yield
    finally:
        _tracer.exchange_pool(*outer)


def _skip_snapshots(*_: Any, **__: Any) -> dict[str, Any]:
    _tracer.assume("The script's memory snapshots are empty.")
    return {"segments": [], "device_traces": [[]]}


def install(gpu: GpuProfile, settings: Callable[[], str], set_settings: Callable[[str], None]) -> None:
    """`_tracer.follow_run` must have been called."""
    memory = _Memory(gpu)

    def reset_peaks(_: int) -> None:
        _tracer.reset_live_peaks()

    replace(
        torch._C,
        _cuda_memoryStats=memory.stats,
        _cuda_resetPeakMemoryStats=reset_peaks,
        _cuda_resetAccumulatedMemoryStats=lambda _: None,
        _cuda_emptyCache=_tracer.empty_cache,
        _cuda_setMemoryFraction=memory.set_fraction,
        _cuda_getMemoryFraction=lambda _: memory.fraction,
        _cuda_getAllocatorBackend=lambda: "cudaMallocAsync" if "cudaMallocAsync" in settings() else "native",
        _cuda_memorySnapshot=_skip_snapshots,
        _cuda_record_memory_history=_skip_snapshots,
        _cuda_record_memory_history_legacy=_skip_snapshots,
        _host_emptyCache=lambda: None,
        _accelerator_isAllocatorInitialized=lambda: True,
        _accelerator_getDeviceStats=memory.stats,
        _accelerator_resetPeakStats=reset_peaks,
        _accelerator_resetAccumulatedStats=lambda _: None,
        _accelerator_emptyCache=_tracer.empty_cache,
        _accelerator_emptyHostCache=lambda: None,
        _accelerator_getMemoryInfo=memory.free_and_total,
        _accelerator_setAllocatorSettings=set_settings,
    )
    replace(allocators, install_arena=lambda: set_settings(ARENA))
    # Dynamo reads attributes that torch has put on the original.
    vars(_use_mem_pool).update(vars(torch.cuda.use_mem_pool) | vars(_use_mem_pool))
    for module in (torch.cuda, torch.cuda.memory):
        replace(module, mem_get_info=memory.free_and_total, MemPool=MemPool, use_mem_pool=_use_mem_pool)
