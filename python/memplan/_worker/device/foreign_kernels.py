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
from memplan._worker.device.kernels import device_tensors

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


def _refuse_on_device(name: str, function: Function) -> Function:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if device_tensors(args, kwargs):
            _tracer.refuse(
                f"{name} is a compiled CUDA kernel with no shape rule: wrap it in torch.library.custom_op, with "
                "register_fake, or use the library's plain PyTorch path"
            )
        return function(*args, **kwargs)

    return guarded


def _guard_extensions() -> None:
    @wrap(importlib.machinery.ExtensionFileLoader, "exec_module")
    def _(original: Function, loader: importlib.machinery.ExtensionFileLoader, module: types.ModuleType) -> None:
        original(loader, module)
        if module.__name__.partition(".")[0] in ("torch", "memplan"):
            return
        _tracer.guard_new_custom_ops()
        if hasattr(ctypes.CDLL(loader.path, mode=os.RTLD_NOLOAD | os.RTLD_LAZY), _C10_CUDA_SYMBOL):
            for name, value in list(vars(module).items()):
                if isinstance(value, types.BuiltinFunctionType):
                    setattr(module, name, _refuse_on_device(f"{module.__name__}.{name}", value))


def _run_compiled_code_eagerly() -> None:
    @wrap(torch, "compile")
    def _(compile_model: Function, *args: Any, **kwargs: Any) -> Any:
        _tracer.assume("torch.compile is ignored: this is the eager figure, and a compiled run may take less or more.")
        torch.compiler.set_stance("force_eager")
        kept = {name: kwargs[name] for name in ("model", "disable") if name in kwargs}
        return compile_model(*args, backend="eager", **kept)

    # TorchScript would compile fused kernels for the real GPU.
    torch._C._jit_set_texpr_fuser_enabled(False)


def install() -> None:
    _guard_custom_ops()
    _guard_extensions()
    _run_compiled_code_eagerly()
