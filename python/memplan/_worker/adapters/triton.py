"""Triton: a launch is recorded, and nothing is compiled or run. The caller allocates a kernel's tensors itself."""

from __future__ import annotations

import types
from typing import Any

import torch

from memplan._base.patching import after_import
from memplan._native import _tracer
from memplan._worker.device.cuda_device import own_device
from memplan._worker.device.kernels import device_tensors, record_kernel

_launched: set[str] = set()


def _launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
    # Autotuners and heuristics wrap the JITFunction, which wraps the Python function.
    while not isinstance(kernel, types.FunctionType):
        kernel = kernel.fn
    _launched.add(kernel.__name__)
    _tracer.assume_of("These Triton kernels are opaque, so only the tensors passed to them count", kernel.__name__)
    # Which arguments the kernel writes is not known, so it is taken to write them all.
    record_kernel(f"triton::{kernel.__name__}", writes=device_tensors(args, kwargs))


def _target() -> Any:
    from triton.backends.compiler import GPUTarget

    major, minor = torch.cuda.get_device_capability()
    return GPUTarget("cuda", major * 10 + minor, 32)


def _patch_runtime(runtime: Any) -> None:
    for launcher in (runtime.JITFunction, runtime.Autotuner, runtime.Heuristics):
        launcher.run = _launch
    # Autotuners ask for the driver when they are defined, and kernels ask it for the architecture.
    driver = types.SimpleNamespace(
        get_current_target=_target,
        get_current_device=_tracer.own_device,
        get_active_torch_device=own_device,
        get_benchmarker=lambda: None,
    )
    runtime.driver.set_active(driver)


def replace_kernels() -> None:
    after_import("triton.runtime", _patch_runtime)


def is_used() -> bool:
    """Torch imports Triton by itself, whether or not the program has any Triton kernel."""
    return bool(_launched)
