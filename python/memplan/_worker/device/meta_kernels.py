"""Restores the C++ meta kernels that `import torch` covers with Python ones.

The C++ kernels are the very shape code that CUDA kernels run, so their strides are exact, and they are faster.
"""

from __future__ import annotations

import functools

import torch
import torch._meta_registrations

from memplan._native import _tracer

_kept = torch.library.Library("aten", "IMPL")


def _has_native_shapes(name: str, has_cuda_kernel: bool) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    if has("Meta") or has("CompositeExplicitAutogradNonFunctional"):
        return True
    # Where an op also has a CUDA kernel, its generic one may lay results out differently.
    return has("CompositeExplicitAutograd") and (not has_cuda_kernel or name.startswith("aten::_foreach_"))


def install() -> None:
    library = torch._meta_registrations._meta_lib_dont_use_me_use_register_meta
    names = [key.split("/")[1] for key in library._op_impls]
    library._destroy()
    cuda_ops = set(_tracer.cuda_op_names())
    for name in names:
        packet, _, overload = name.partition(".")
        if hasattr(torch.ops.aten, packet) and not _has_native_shapes(f"aten::{name}", f"aten::{name}" in cuda_ops):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            _kept.impl(op, op.py_kernels[torch._C.DispatchKey.Meta], "Meta")
