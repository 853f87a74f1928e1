"""What layouts need of torch.distributed's private parts: its ring attention, and the insides of DTensors."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.attention import SDPBackend

_SEQUENCE = 2  # its dimension in a query, a key or a value
_EFFICIENT_QUERIES = 32  # that kernel has denominators for a multiple of so many queries
_aten: Any = torch.ops.aten


def shard_slices(tensor: Any) -> tuple[slice, ...]:
    """The part of the whole tensor that this rank's shard of a DTensor holds."""
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def wait_for_results(module: torch.nn.Module) -> None:
    """Torch keeps a collective's tensors until its result is read, and a recomputation may stop before that."""

    def hook(_: torch.nn.Module, __: Any, output: Any) -> None:
        if isinstance(output, AsyncCollectiveTensor):
            output.trigger_wait()

    module.register_forward_hook(hook)


class _Operands(NamedTuple):
    """Of a backward kernel, under the names that torch's ring passes them by."""

    grad_out: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor
    logsumexp: Tensor


def _forward_kernel(backend: int, scale: float | None, *inputs: Tensor, is_causal: bool) -> tuple[Tensor, Tensor]:
    """The result, and the logarithm of each query's softmax denominator."""
    options = {"is_causal": is_causal, "scale": scale}
    if not inputs[0].is_cuda:
        results = _aten._scaled_dot_product_flash_attention_for_cpu(*inputs, **options)
    elif backend == SDPBackend.CUDNN_ATTENTION.value:
        results = _aten._scaled_dot_product_cudnn_attention(*inputs, None, True, **options)
    elif backend == SDPBackend.FLASH_ATTENTION.value:
        results = _aten._scaled_dot_product_flash_attention(*inputs, **options)
    else:
        results = _aten._scaled_dot_product_efficient_attention(*inputs, None, True, **options)
    return results[0], results[1].flatten(_SEQUENCE)[..., : inputs[0].shape[_SEQUENCE]]


def _in_order_of(query: Tensor, tensor: Tensor) -> Tensor:
    """Torch caches cuDNN's graphs by the query's strides, and takes the result to lie in memory as the query does."""
    return tensor if tensor.dim_order() == query.dim_order() else torch.empty_like(query).copy_(tensor)


def _backward_kernel(backend: int, scale: float | None, *, is_causal: bool, **named: Tensor) -> Any:
    given = _Operands(**named)
    lengths = given.query.shape[_SEQUENCE], given.key.shape[_SEQUENCE]
    if not given.query.is_cuda:
        return _aten._scaled_dot_product_flash_attention_for_cpu_backward(*given, 0.0, is_causal, scale=scale)
    # With no dropout, the kernels never read the generator's state.
    seeds = [given.query.new_empty((), dtype=torch.int64)] * 2
    if backend == SDPBackend.CUDNN_ATTENTION.value:
        given = given._replace(
            out=_in_order_of(given.query, given.out), grad_out=_in_order_of(given.query, given.grad_out)
        )
        return _aten._scaled_dot_product_cudnn_attention_backward(
            *given[:5], given.logsumexp.unsqueeze(-1), *seeds, None, None, None, *lengths, 0.0, is_causal, scale=scale
        )
    if backend == SDPBackend.FLASH_ATTENTION.value:
        return _aten._scaled_dot_product_flash_attention_backward(
            *given, None, None, *lengths, 0.0, is_causal, *seeds, scale=scale
        )
    padded = F.pad(given.logsumexp, (0, -lengths[0] % _EFFICIENT_QUERIES), value=math.inf)
    return _aten._scaled_dot_product_efficient_attention_backward(
        *given[:4], None, given.out, padded, *seeds, 0.0, [True, True, True, False], is_causal, scale=scale
    )[:3]


def fused_attention_backend(query: Tensor, key: Tensor, value: Tensor) -> int | None:
    """The kernel that causal attention would run on these, or None if it would compute the whole matrix."""
    grouped = query.shape[1] != key.shape[1]
    backend = int(torch._fused_sdp_choice(query, key, value, is_causal=True, enable_gqa=grouped))
    return None if backend == SDPBackend.MATH.value else backend


def _ring(name: str, group: str, kernel: Callable[..., Any], *operands: Any) -> Any:
    ring = importlib.import_module("torch.distributed.tensor.experimental._context_parallel._attention")
    groups: Any = torch.distributed.distributed_c10d
    return getattr(ring, name)(groups._resolve_process_group(group), _SEQUENCE, kernel, *operands, is_causal=True)


def _empty_by_token(like: Tensor) -> Tensor:
    """With each token's heads together in memory, as the layers on both sides of attention want them."""
    rows, heads, length, width = like.shape
    return like.new_empty(rows, length, heads, width).transpose(1, 2)


@torch.library.custom_op("memplan::ring_attention", mutates_args=())
def ring_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, backend: int, group: str
) -> tuple[Tensor, Tensor]:
    """Causal attention over a sequence cut into two pieces for each rank of `group`, which are dealt out and back."""
    kernel = functools.partial(_forward_kernel, backend, scale)
    out, denominators = _ring("_templated_ring_attention", group, kernel, query, key, value)
    return _empty_by_token(out).copy_(out), denominators.contiguous()


@torch.library.custom_op("memplan::ring_attention_backward", mutates_args=())
def _ring_backward(
    gradient: Tensor, saved: list[Tensor], scale: float | None, backend: int, group: str
) -> list[Tensor]:
    kernel = functools.partial(_backward_kernel, backend, scale)
    gradients = _ring("_templated_ring_attention_backward", group, kernel, gradient, "grad_out", *saved)
    return [_empty_by_token(each).copy_(each) for each in gradients[:3]]


@ring_attention.register_fake
def _(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty_by_token(query), query.new_empty(query.shape[:3], dtype=torch.float32)


@_ring_backward.register_fake
def _(_gradient: Tensor, saved: list[Tensor], *_: Any) -> list[Tensor]:
    return [_empty_by_token(each) for each in saved[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.settings = inputs[3:]


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_ring_backward(gradient, list(ctx.saved_tensors), *ctx.settings), None, None, None


ring_attention.register_autograd(_differentiate, setup_context=_save)
