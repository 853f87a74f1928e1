"""Sparse gradients, as `nn.Embedding(sparse=True)` makes them. A sparse tensor is a pair of dense ones.

Most of its ops only arrange that pair, with the same code on any device. The rest are modelled here, or refused.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from memplan._native import _tracer
from memplan._worker.device.kernels import record_kernel

_SHARED = (
    "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "_indices", "_values", "indices",
    "values", "_nnz", "_dimI", "_dimV", "sparse_dim", "dense_dim", "is_coalesced", "_coalesced_", "empty.memory_format",
    "empty_like", "clone", "copy_", "copy_sparse_to_sparse_", "resize_as_sparse_", "sparse_resize_",
    "sparse_resize_and_clear_", "zero_", "mul.Tensor", "mul_.Tensor", "div.Tensor", "div_.Tensor", "div.out", "neg",
    "neg_", "neg.out", "sqrt", "sqrt_", "sqrt.out", "pow.Tensor_Scalar", "pow.Tensor_Scalar_out", "add.Tensor",
    "add_.Tensor", "sub.Tensor", "sub_.Tensor", "sub.out", "isnan", "isinf", "abs", "norm.ScalarOpt_dim", "native_norm",
    "native_norm.ScalarOpt_dim_dtype",
)  # fmt: skip
_INDEX_BYTES = 8

_library = torch.library.Library("aten", "IMPL")


def _sparse(indices: Tensor, values: Tensor, like: Tensor, is_coalesced: bool) -> Tensor:
    sizes = like.sparse_dim(), like.dense_dim(), like.shape
    options = {"dtype": values.dtype, "layout": like.layout, "device": values.device, "is_coalesced": is_coalesced}
    made: Tensor = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(*sizes, indices, values, **options)
    return made


def _assign(target: Tensor, indices: Tensor, values: Tensor, like: Tensor) -> Tensor:
    target.data = _sparse(indices, values, like, is_coalesced=False)
    return target


def _coalesce(sparse: Tensor) -> Tensor:
    _tracer.assume("No row of a sparse gradient is taken to be there twice, which is the worst case.")
    indices, values = sparse._indices(), sparse._values().contiguous()
    merged_indices, merged = torch.empty_like(indices), torch.empty_like(values)
    # The sort needs the positions, the runs' starts, and a second copy of its keys and of the positions.
    workspace = [_INDEX_BYTES * sparse._nnz()] * 4
    record_kernel("aten::_coalesce", reads=[indices, values], writes=[merged_indices, merged], workspace=workspace)
    return _sparse(merged_indices, merged, sparse, is_coalesced=True)


def _add(left: Tensor, right: Tensor, *, alpha: Any = 1, out: Tensor) -> Tensor:
    if left.is_sparse:
        # Two sparse tensors are added by listing the entries of both.
        both = [left._values(), right._values() if alpha == 1 else right._values() * alpha]
        return _assign(out, torch.cat([left._indices(), right._indices()], 1), torch.cat(both), left)
    if out is not left:
        out.resize_as_(left).copy_(left)
    values = right._values().contiguous()
    record_kernel("aten::add", reads=[right._indices(), values], writes=[out])
    return out


def _mask(dense: Tensor, mask: Tensor) -> Tensor:
    indices, values = mask._indices().clone(), dense.new_empty(mask._values().shape)
    record_kernel("aten::sparse_mask", reads=[dense, indices], writes=[values], workspace=[values.nbytes])
    return _sparse(indices, values, mask, mask.is_coalesced())


def _multiply(left: Tensor, right: Tensor, *, out: Tensor) -> Tensor:
    sparse, factor = (left, right) if isinstance(left, Tensor) and left.is_sparse else (right, left)
    if isinstance(factor, Tensor) and factor.dim():
        _refuse("aten::mul")
    if out is sparse:
        sparse._values().mul_(factor)
        return out
    return _assign(out, sparse._indices().clone(), sparse._values() * factor, sparse)


def _bag_backward(dense_kernel: Any, keys: Any, *operands: Any) -> Any:
    """This op has one kernel for both kinds of gradient, and its rule is for the dense kind."""
    if not operands[9]:
        return dense_kernel.call_boxed(keys, *operands)
    return torch.ops.aten._embedding_bag_sparse_backward(*operands[:5], *operands[6:9], *operands[10:])


def _refuse(name: str, *_: Any, **__: Any) -> None:
    _tracer.refuse(f"{name} of sparse CUDA tensors is not modelled: use dense ones, and sparse=False in embeddings")


def install() -> None:
    modelled = {"_coalesce": _coalesce, "add.out": _add, "sparse_mask": _mask, "mul.out": _multiply}
    # A CPU build of torch lists no CUDA kernels.
    names = {
        name.removeprefix("aten::")
        for key in ("SparseCPU", "SparseCUDA")
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)
        if name.startswith("aten::")
    }
    with warnings.catch_warnings(action="ignore"):
        dense_kernel = torch.library.get_kernel("aten::_embedding_bag_backward", "CUDA")
        _library.impl(
            "_embedding_bag_backward", functools.partial(_bag_backward, dense_kernel), "CUDA", with_keyset=True
        )
        for name in sorted(names):
            if name not in _SHARED:
                _library.impl(name, modelled.get(name) or functools.partial(_refuse, f"aten::{name}"), "SparseCUDA")
            elif not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "SparseCUDA"):
                kernel = torch.library.get_kernel(f"aten::{name}", "SparseCPU")
                _library.impl(name, kernel.call_boxed, "SparseCUDA", with_keyset=True)
