"""Keeps the kernels that no adapter handles away from traced tensors, whose pointers have no memory behind them."""

from __future__ import annotations

import ctypes
import importlib.machinery
import os
import types
from typing import Any

import torch

from memplan._base.patching import Function, wrap
from memplan._native import _tracer
from memplan._worker.device import extensions

# c10::cuda::device_count, which every extension that launches kernels on tensors links to.
_C10_CUDA_SYMBOL = "_ZN3c104cuda12device_countEv"


def _guard_custom_ops() -> None:
    def then_guard(original: Function, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _tracer.guard_new_custom_ops()
        return result

    # Python looks an op up by name before it can call it.
    for name in ("_jit_get_operation", "_get_operation_overload"):
        wrap(torch._C, name)(then_guard)


def _guard_extensions() -> None:
    @wrap(importlib.machinery.ExtensionFileLoader, "exec_module")
    def _(original: Function, loader: importlib.machinery.ExtensionFileLoader, module: types.ModuleType) -> None:
        original(loader, module)
        if module.__name__.partition(".")[0] in ("torch", "memplan"):
            return
        _tracer.guard_new_custom_ops()
        if hasattr(ctypes.CDLL(loader.path, mode=os.RTLD_NOLOAD | os.RTLD_LAZY), _C10_CUDA_SYMBOL):
            extensions.guard(module, loader.path)


def _let_triton_ops_through() -> None:
    """The body of such an op has only torch's ops and Triton's kernels."""

    @wrap(torch.library, "triton_op")
    def _(define: Function, name: str, *args: Any, **kwargs: Any) -> Any:
        _tracer.let_through(name)
        return define(name, *args, **kwargs)


def install() -> None:
    _guard_custom_ops()
    _guard_extensions()
    _let_triton_ops_through()
    # TorchScript would compile fused kernels for the real GPU.
    torch._C._jit_set_texpr_fuser_enabled(False)
