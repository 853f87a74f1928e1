"""flash-attn 2, where it is installed: its own Python runs, over a stand-in for its compiled module."""

from __future__ import annotations

import sys
import types
from typing import Any

from torch import Tensor

from memplan._native import _tracer
from memplan._worker.stand_ins import flash_kernels
from memplan._worker.stand_ins.flash_kernels import Attention

TESTED = "2.8"

_COMPILED = "flash_attn_2_cuda"


def _forward(arguments: tuple[Any, ...], options: tuple[Any, ...], **packing: Any) -> list[Tensor]:
    q, k, v, dropout, causal, left, right, returns_map = *arguments[:3], *options
    call = Attention(causal=causal, windowed=max(left, right) >= 0, dropout=dropout > 0, **packing)
    out, sums, random_state = flash_kernels.forward(call, q, k, v)
    batch, *lengths = call.sizes(q, k)
    shape = [batch, q.shape[-2], *(-(-each // 128) * 128 for each in lengths)] if returns_map else [0]
    return [out, sums, q.new_empty(shape), random_state]


def _backward(arguments: tuple[Any, ...], causal: bool, deterministic: bool, **packing: Any) -> list[Tensor]:
    gradient, q, k, v, out, sums, *results = arguments[:9]
    call = Attention(causal=causal, deterministic=deterministic, **packing)
    flash_kernels.backward(call, [q, k, v, out, sums, gradient], results)
    # The last result is only for debugging, and the caller drops it. Its memory was counted as workspace.
    return [*results, q.new_empty(0)]


def _packing(bounds: Tensor, longest_query: int, longest_key: int) -> dict[str, int]:
    return {"sequences": len(bounds) - 1, "longest_query": longest_query, "longest_key": longest_key}


def _missing(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *_: _tracer.refuse(f"flash-attn's {name} is not modelled: use flash_attn_func")


def replace_kernels() -> None:
    _tracer.let_through("flash_attn::")
    compiled = sys.modules[_COMPILED] = types.ModuleType(_COMPILED)
    # The arguments are positional, in the order of the C++ functions.
    vars(compiled).update(
        fwd=lambda *a: _forward(a, (a[5], a[7], a[8], a[9], a[11])),
        varlen_fwd=lambda *a: _forward(a, (a[12], a[15], a[16], a[17], a[19]), **_packing(a[4], a[10], a[11])),
        bwd=lambda *a: _backward(a, a[12], a[16]),
        varlen_bwd=lambda *a: _backward(a, a[17], a[21], **_packing(a[9], a[12], a[13])),
        __getattr__=_missing,
    )
