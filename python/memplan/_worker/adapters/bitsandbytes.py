"""bitsandbytes: its Python allocates every tensor, and passes their pointers to a C library, which is replaced."""

from __future__ import annotations

import ctypes
import re
import sys
from typing import Any

import torch

from memplan._base.patching import Function, after_import, replace, wrap
from memplan._native import _tracer
from memplan._worker.device import paged_memory
from memplan._worker.device.kernels import record_kernel

TESTED = "0.51"

# For each family of C functions: which arguments it writes to, and which three are the sizes of its matrix product.
_KERNELS = {
    r"cquantize_blockwise_(?!cpu).*": ((2, 3), ()),
    r"cdequantize_blockwise_(?!cpu).*": ((3,), ()),
    r"cgemm_4bit_(bf16|fp16|fp32)": ((6,), (8, 9, 10)),
    r"cgemm_4bit_inference_naive_.*": ((7,), (0, 1, 2)),
    r"cigemmlt_32": ((6,), (1, 2, 3)),
    r"cdequant_mm_int32_fp16": ((3,), ()),
    r"cint8_vector_quant": ((1, 2), ()),
    r"c[a-z]+32bit_grad_.*": ((0, 1, 2, 3, 4), ()),
    r"c[a-z]+_8bit_blockwise_grad_.*": ((0, 1, 2, 3, 13, 14), ()),
    r"c(fill|arange|_mul)_(fp32|uint8)": ((0,), ()),
}

_launched: set[str] = set()


def _plain(argument: Any) -> Any:
    return getattr(argument, "value", argument)


def _kernel(name: str, written: tuple[int, ...], sizes: tuple[int, ...]) -> Function:
    def launch(*arguments: Any) -> int:
        # The kernel gets bare pointers. The tensors behind them are among its caller's variables.
        tensors = {
            value.data_ptr(): value
            for value in sys._getframe(1).f_locals.values()
            if isinstance(value, torch.Tensor) and value.is_cuda
        }
        passed = {i: tensors[_plain(each)] for i, each in enumerate(arguments) if _plain(each) in tensors}
        rows, columns, depth = [_plain(arguments[i]) for i in sizes] or (0, 0, 0)
        record_kernel(
            f"bitsandbytes::{name[1:]}",
            reads=list(passed.values()),
            writes=[passed[i] for i in written if i in passed],
            flops=2 * rows * columns * depth,
            is_exact=True,
        )
        _launched.add(name)
        if name == "cint8_vector_quant" and _plain(arguments[3]) > 0:
            _tracer.assume(
                "bitsandbytes' int8 finds no outliers. Each column of them would keep one more float for each token."
            )
        return 0

    launch.__name__ = name
    return launch


def _unknown(name: str) -> Function:
    return lambda *_: _tracer.refuse(f"bitsandbytes' {name} is not modelled: use release {TESTED}")


class _Library:
    """Stands for the CUDA build of the C library. Functions for the CPU stay those of the real CPU build."""

    compiled_with_cuda = True

    def __init__(self, for_cpu: Any) -> None:
        self._for_cpu = for_cpu

    def __getattr__(self, name: str) -> Any:
        family = next((each for pattern, each in _KERNELS.items() if re.fullmatch(pattern, name)), None)
        if not family and (name.startswith("_") or "cpu" in name or hasattr(self._for_cpu._lib, name)):
            return getattr(self._for_cpu, name)
        setattr(self, name, function := _kernel(name, *family) if family else _unknown(name))
        return function

    def get_context(self) -> int:
        return 1

    def cget_managed_ptr(self, size: ctypes.c_size_t) -> int:
        return paged_memory.allocate(size.value)

    def cprefetch(self, *_: Any) -> None:
        """Moving managed memory does not concern PyTorch's allocator."""


def _load_the_cpu_build(specs: Any) -> None:
    """The CUDA build would start the real driver."""
    wrap(specs, "get_cuda_specs")(lambda _: None)


def replace_kernels() -> None:
    _tracer.let_through("bitsandbytes::")
    after_import("bitsandbytes.cuda_specs", _load_the_cpu_build)
    after_import("bitsandbytes.cextension", lambda module: replace(module, lib=_Library(module.lib)))


def is_used() -> bool:
    """PEFT and others import it whenever it is installed."""
    return bool(_launched)
