"""Stands in for the binaries of Inductor's kernels. Its own autotuner still runs, and clones what it would clone."""

from __future__ import annotations

import types
from typing import Any

import torch

from memplan._base.patching import Function, replace, wrap
from memplan._native import _tracer
from memplan._torch.internals import off_the_tape
from memplan._worker.compiler.state import state
from memplan._worker.device.identities import paused
from memplan._worker.device.kernels import device_tensors, record_kernel
from memplan._worker.device.triton_writes import written_arguments

# Only a compiler could tell. With this many, Inductor times a second configuration of each large reduction.
_REGISTERS = 64
_WRITTEN = ("out_ptr", "in_out_ptr", "ws_ptr")


class _Binary:
    """Both the result of compiling one configuration, and its launcher."""

    n_regs, n_spills, shared = _REGISTERS, 0, 0
    cache_hash, store_cubin = "virtual", False

    def __init__(self, tuner: Any, config: Any) -> None:
        self.config, self.kernel = config, types.SimpleNamespace(n_regs=_REGISTERS, hash="0" * 64)
        self._function, self._facts = tuner.fn, tuner.inductor_meta
        self._mutated, self._is_users = set(tuner.mutated_arg_names), tuner.custom_kernel
        self._constants = tuner.triton_meta.get("constants", {}) | config.kwargs

    def make_launcher(self) -> _Binary:
        return self

    def _written(self, arguments: dict[str, Any]) -> set[str]:
        if not self._is_users:
            return {name for name in arguments if name.startswith(_WRITTEN)} | self._mutated
        known = arguments | self._constants
        return set(written_arguments(self._function, {n: known[n] for n in self._function.arg_names if n in known}))

    def __call__(self, *args: Any, stream: int, **kwargs: Any) -> None:
        if state.is_timing:
            return
        names = [each.name for each in self._function.params if not (self._is_users and each.is_constexpr)]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        written = self._written(arguments)
        kernel = self._facts.get("kernel_name", self._function.__name__)
        if "flex_attention" in kernel:
            _tracer.assume("A step's time leaves out the arithmetic of flex_attention, which depends on its mask.")
        record_kernel(
            f"inductor::{kernel}",
            reads=device_tensors([value for name, value in arguments.items() if not name.startswith("out_ptr")]),
            writes=device_tensors([value for name, value in arguments.items() if name in written]),
            flops=self._facts.get("kernel_flop") or 0,
            is_exact=True,
        )


def _replace_binaries(heuristics: Any) -> None:
    assert heuristics.CachingAutotuner._precompile_config
    replace(heuristics.CachingAutotuner, _precompile_config=lambda tuner, config: _Binary(tuner, config))

    # While memory is short, a timing keeps the arguments on the host and copies them back, which changes no value.
    @wrap(heuristics.CachingAutotuner, "autotune_to_one_config")
    def _(tune: Function, *args: Any, **kwargs: Any) -> Any:
        with paused():
            return tune(*args, **kwargs)


def _allocate(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    # The real one is no op, so a plan's tape does not count it.
    with off_the_tape():
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")


def _resize(tensor: torch.Tensor, size: int) -> None:
    _tracer.resize_storage(tensor.untyped_storage()._cdata, size)


_library = torch.library.Library("inductor", "IMPL")


def _replace_allocation(_: Any) -> None:
    """A wrapper takes this function from torch's C++, where it goes straight to the real allocator."""
    replace(torch._C._dynamo.guards, _empty_strided_cuda=_allocate)
    _library.impl("resize_storage_bytes_", _resize, "CUDA")


HOOKS: dict[str, Function] = {
    "torch._inductor.runtime.triton_heuristics": _replace_binaries,
    "torch._inductor.runtime.triton_helpers": lambda module: replace(module, set_driver_to_gpu=lambda: None),
    "torch._inductor.codegen.wrapper": _replace_allocation,
}
