"""The rest of `torch.cuda`, which would reach the driver or NVML. Each function is answered, or refused by name."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.cuda._utils import _get_device_index

from memplan._base.patching import replace
from memplan._native import _tracer
from memplan._worker.device.cuda_device import Stream

_SENSORS = ("clock_rate", "memory_usage", "power_draw", "temperature", "utilization")
_REFUSED = {
    "current_blas_handle": "only a compiled kernel can use it: wrap that kernel in torch.library.custom_op",
    "current_solver_handle": "only a compiled kernel can use it: wrap that kernel in torch.library.custom_op",
    "caching_allocator_enable": "every figure is the caching allocator's: leave that on",
    "change_current_allocator": "another allocator's choices cannot be predicted: trace the script without it",
    "jiterator": "it compiles a kernel: write the function with torch's ops, or wrap it in torch.library.custom_op",
}

_raw_blocks: dict[int, torch.Tensor] = {}
_external_streams: dict[int, torch.Stream] = {}


def _read_sensor(name: str, device: object = None) -> int:
    _tracer.assume_of("These readings of the GPU are 0", f"torch.cuda.{name}")
    return 0


def _refuse(name: str, *_: Any, **__: Any) -> None:
    _tracer.refuse(f"torch.cuda.{name} is not modelled, since {_REFUSED[name]}")


def _memory_used(device: object = None) -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def _reaches_peer(device: object, peer_device: object) -> bool:
    _tracer.assume("Each GPU is taken to have access to the others.")
    return _get_device_index(device, True) != _get_device_index(peer_device)


def _allocate_raw(size: int, device: object = None, stream: Any = None) -> int:
    with torch.cuda.stream(_external_stream(stream) if isinstance(stream, int) else stream):
        block = torch.empty(size, dtype=torch.uint8, device="cuda")
    _raw_blocks[block.data_ptr()] = block
    return block.data_ptr()


def _free_raw(mem_ptr: int) -> None:
    _raw_blocks.pop(mem_ptr, None)


def _external_stream(data_ptr: int, device: object = None) -> Any:
    """The same handle gives the same stream, since the allocator keeps each stream's blocks apart."""
    for own in (torch.cuda.default_stream(), torch.cuda.current_stream()):
        if own.cuda_stream == data_ptr:
            return own
    if data_ptr not in _external_streams:
        _external_streams[data_ptr] = torch.cuda.Stream()
    return _external_streams[data_ptr]


class ExternalStream(Stream):
    def __new__(cls, stream_ptr: int, device: object = None) -> Any:
        return _external_stream(stream_ptr)


def _host_statistics() -> dict[str, Any]:
    _tracer.assume("The script's statistics of pinned memory are empty.")
    return {}


def _check_error(res: int) -> None:
    if res:
        raise RuntimeError(f"CUDA error {res}")


def install() -> None:
    refusals = {name: functools.partial(_refuse, name) for name in _REFUSED}
    replace(
        torch._C,
        _cuda_getCurrentBlasHandle=refusals["current_blas_handle"],
        _cuda_getCurrentSolverHandle=refusals["current_solver_handle"],
        _cuda_jiterator_compile_and_launch_kernel=refusals["jiterator"],
        _cuda_cudaCachingAllocator_enable=lambda is_on: None if is_on else refusals["caching_allocator_enable"](),
        _cuda_get_sync_debug_mode=lambda: 0,
        _cuda_hostMemoryStats=_host_statistics,
        _cuda_resetAccumulatedHostMemoryStats=lambda: None,
        _cuda_resetPeakHostMemoryStats=lambda: None,
    )
    for module in (torch.cuda, torch.cuda.memory):
        replace(
            module,
            caching_allocator_alloc=_allocate_raw,
            caching_allocator_delete=_free_raw,
            change_current_allocator=refusals["change_current_allocator"],
        )
    replace(
        torch.cuda,
        **{name: functools.partial(_read_sensor, name) for name in _SENSORS},
        device_memory_used=_memory_used,
        can_device_access_peer=_reaches_peer,
        check_error=_check_error,
        get_stream_from_external=_external_stream,
        ExternalStream=ExternalStream,
    )
