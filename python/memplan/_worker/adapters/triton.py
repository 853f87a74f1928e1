"""Triton: a launch is recorded, and nothing is compiled or run. The caller allocates a kernel's tensors itself."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from memplan._base.patching import Function, after_import, replace, wrap
from memplan._native import _tracer
from memplan._worker.device.cuda_device import own_device
from memplan._worker.device.kernels import device_tensors, record_kernel
from memplan._worker.device.triton_writes import written_arguments

TESTED = "3.6"

# Triton overwrites a buffer of this size between timings, to empty the GPU's cache.
_CACHE_BYTES = 256 << 20

_launched: set[str] = set()
_state = types.SimpleNamespace(is_timing=False)


def _launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
    if _state.is_timing:
        return
    _launched.add(kernel.__name__)
    _tracer.assume_of("These Triton kernels are opaque, so only the tensors passed to them count", kernel.__name__)
    given = {each.name: each.default for each in kernel.params if each.has_default}
    given |= dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    arguments = {name: given[name] for name in kernel.arg_names if name in given}
    # A descriptor of a tensor has it as its base.
    tensors = {name: device_tensors(getattr(value, "base", value)) for name, value in arguments.items()}
    record_kernel(
        f"triton::{kernel.__name__}",
        reads=[tensor for each in tensors.values() for tensor in each],
        writes=[tensor for name in written_arguments(kernel, arguments) for tensor in tensors[name]],
        is_exact=True,
    )


def _time(run: Callable[[], object], *_: Any, quantiles: Sequence[float] | None = None, **__: Any) -> Any:
    """Allocates what timing a kernel does. Every configuration takes as long, so an autotuner picks its first."""
    _tracer.assume("Triton's autotuners time their kernels, as in a first run, which takes 256 MiB for a moment.")
    _state.is_timing = True
    try:
        run()
        cache = torch.empty(_CACHE_BYTES, dtype=torch.uint8, device="cuda")
        run()
        del cache
    finally:
        _state.is_timing = False
    return [1.0] * len(quantiles) if quantiles else 1.0


def _target() -> Any:
    from triton.backends.compiler import GPUTarget

    major, minor = torch.cuda.get_device_capability()
    return GPUTarget("cuda", major * 10 + minor, 32)


def _properties(_: int) -> dict[str, int]:
    gpu: Any = torch.cuda.get_device_properties()
    return {
        "multiprocessor_count": gpu.multi_processor_count,
        "max_shared_mem": gpu.shared_memory_per_block_optin,
        "max_num_regs": gpu.regs_per_multiprocessor,
        "warpSize": gpu.warp_size,
    }


def _patch_runtime(runtime: Any) -> None:
    runtime.JITFunction.run = _launch

    # Made-up timings must not reach a cache, and real ones would hide the first run's memory.
    @wrap(runtime.Autotuner, "check_disk_cache")
    def _(_: Function, _tuner: Any, _key: Any, _configs: Any, time_them: Callable[[], None]) -> bool:
        time_them()
        return False

    # Autotuners ask for the driver when they are defined, and kernels ask it for the architecture.
    driver = types.SimpleNamespace(
        get_current_target=_target,
        get_current_device=_tracer.own_device,
        get_active_torch_device=own_device,
        get_benchmarker=lambda: _time,
        utils=types.SimpleNamespace(get_device_properties=_properties),
    )
    runtime.driver.set_active(driver)


def replace_kernels() -> None:
    after_import("triton.runtime", _patch_runtime)
    after_import("triton.testing", lambda testing: replace(testing, do_bench=_time, do_bench_cudagraph=_time))


def is_used() -> bool:
    """Torch imports Triton by itself, whether or not the program has any Triton kernel."""
    return bool(_launched)
