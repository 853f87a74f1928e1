"""What the kernels of flash-attn 2 and 3 allocate, as the C++ of release 2.8 has it.

Tensors are [batch, tokens, heads, width], or [tokens, heads, width] for sequences that are packed end to end.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from memplan._native import _tracer
from memplan._worker.device.kernels import record_kernel

_FLOAT = 4
_MOST_SPLITS = 128


def _blocks(size: int, block: int) -> int:
    return -(-size // block)


def _round_up(size: int, block: int) -> int:
    return _blocks(size, block) * block


@dataclasses.dataclass(frozen=True, kw_only=True)
class Attention:
    """One call's options, as far as they change its memory or its time."""

    version: int = 2
    causal: bool = False
    windowed: bool = False
    dropout: bool = False
    deterministic: bool = False
    # These three are for packed sequences.
    sequences: int = 0
    longest_query: int = 0
    longest_key: int = 0

    def as_numbers(self) -> list[int]:
        values = [getattr(self, field.name) for field in dataclasses.fields(self)]
        return [int(each) if isinstance(each, bool) else each for each in values]

    @classmethod
    def from_numbers(cls, numbers: list[Any]) -> Attention:
        return cls(**{field.name: each for field, each in zip(dataclasses.fields(cls), numbers, strict=True)})

    def sizes(self, q: Tensor, k: Tensor) -> tuple[int, int, int]:
        """The number of sequences, and the most queries and keys that one has."""
        if q.dim() == 3:
            return self.sequences, self.longest_query, self.longest_key
        return q.shape[0], q.shape[1], k.shape[1]

    def flops(self, q: Tensor, k: Tensor) -> float:
        return 4 * q.numel() * self.sizes(q, k)[2] * (0.5 if self.causal else 1)


def _check(call: Attention, q: Tensor, k: Tensor) -> None:
    """The real kernels refuse these too."""
    if torch.cuda.get_device_capability()[0] < 8:
        raise RuntimeError("FlashAttention needs an Ampere GPU or a newer one")
    if q.dtype not in (torch.float16, torch.bfloat16) or k.dtype != q.dtype or not q.is_cuda:
        raise RuntimeError(f"FlashAttention needs CUDA tensors of fp16 or bf16, and got {q.dtype} on {q.device}")
    if q.shape[-1] > 256 or q.shape[-2] % k.shape[-2]:
        raise RuntimeError("FlashAttention needs heads of at most 256, and a number of them that the keys' divides")
    _tracer.assume(f"What flash-attn {call.version} allocates is taken from its source, and was not measured.")


def _width_2(q: Tensor) -> int:
    return _round_up(q.shape[-1], 32 if q.shape[-1] <= 128 else 64)


def _splits(work: int, key_blocks: int) -> int:
    """If there is too little work to fill the GPU, the keys are split into the fewest parts that nearly fill it."""
    slots = 2 * torch.cuda.get_device_properties().multi_processor_count
    if work >= 0.8 * slots:
        return 1
    fullness = {
        count: work * count / _round_up(work * count, slots)
        for count in range(1, min(_MOST_SPLITS, slots, key_blocks) + 1)
        if count == 1 or _blocks(key_blocks, count) != _blocks(key_blocks, count - 1)
    }
    return next((count for count, each in fullness.items() if each >= 0.85 * max(fullness.values())), 1)


def _split_workspace(call: Attention, q: Tensor, k: Tensor) -> list[int]:
    batch, queries, keys = call.sizes(q, k)
    heads, width = q.shape[-2:]
    # When decoding, the query heads that share a key head are taken for its tokens.
    is_decoding = queries == 1 and heads > k.shape[-2] and not call.windowed
    if call.dropout or not q.numel() or (q.dim() == 3 and not is_decoding):
        return []
    if is_decoding:
        queries, heads = heads // k.shape[-2], k.shape[-2]
    key_block = 256 if width <= 64 else 128 if width <= 128 else 64
    splits = _splits(batch * heads * _blocks(queries, 64), _blocks(keys, key_block))
    rows = splits * batch * heads * queries
    return [rows * _FLOAT, rows * _width_2(q) * _FLOAT] if splits > 1 else []


def results_for(version: int, q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(q) if version == 2 else q.new_empty(*q.shape[:-1], v.shape[-1])
    return out, q.new_empty(*q.shape[:-3], q.shape[-2], q.shape[-3], dtype=torch.float32)


def random_state_for(version: int, q: Tensor) -> Tensor:
    return q.new_empty(2 if version == 2 else 0, dtype=torch.int64)


def forward(call: Attention, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result, each row's log-sum-exp, and the state of the random generator, which only version 2 has."""
    _check(call, q, k)
    out, sums = results_for(call.version, q, v)
    if call.version == 2:
        workspace = _split_workspace(call, q, k)
    else:
        # Its scheduler has a counter, and up to four numbers for each packed sequence.
        workspace = [4 + 16 * _round_up(call.sequences, 4)] * (call.causal or call.windowed or q.dim() == 3)
    name = f"flash_attn_{call.version}::forward"
    record_kernel(name, reads=[q, k, v], writes=[out, sums], workspace=workspace, flops=call.flops(q, k))
    return out, sums, random_state_for(call.version, q)


def _backward_workspace_2(call: Attention, q: Tensor, k: Tensor) -> list[int]:
    batch, queries, _ = call.sizes(q, k)
    heads = q.shape[-2]
    rows = heads * (q.shape[0] + 128 * batch if q.dim() == 3 else batch * _round_up(queries, 128))
    copies = _blocks(torch.cuda.get_device_properties().multi_processor_count, batch * heads)
    summed = rows * _width_2(q) * _FLOAT * (copies if call.deterministic else 1)
    # With grouped queries, each query head gets key and value gradients of its own, which are then added up.
    groups = heads // k.shape[-2]
    return [rows * _FLOAT, summed, *[k.numel() * k.element_size() * groups] * (2 if groups > 1 else 0)]


def _tile_3(call: Attention, width: int) -> tuple[int, int]:
    """How many queries and keys the backward kernel takes at a time."""
    capability = torch.cuda.get_device_capability()
    if capability >= (9, 0):
        masked = call.causal or call.windowed
        queries = 128 if width <= 64 else 80 if width == 128 and not masked else 64
        return queries, {192: 96, 256: 80}.get(width, 128)
    if capability in ((8, 6), (8, 9)):
        return 64 if width <= 192 else 32, 128 if width <= 96 else 96 if width == 128 else 64
    return 128 if width <= 64 else 64, {192: 80, 256: 64}.get(width, 128)


def _backward_workspace_3(call: Attention, q: Tensor, k: Tensor, v: Tensor) -> list[int]:
    batch, queries, keys = call.sizes(q, k)
    width = next(each for each in (64, 96, 128, 192, 256) if each >= max(q.shape[-1], v.shape[-1]))
    query_tile, key_tile = _tile_3(call, width)

    def padded_rows(tensor: Tensor, tile: int) -> int:
        if tensor.dim() == 3:
            return tensor.shape[-2] * _round_up(tensor.shape[0] + batch * tile, tile)
        return tensor.shape[-2] * batch * _round_up(tensor.shape[1], tile)

    rows, is_grouped = padded_rows(q, query_tile), q.shape[-2] != k.shape[-2]
    sums = [rows * width * _FLOAT, *[padded_rows(k, key_tile) * width * _FLOAT] * (2 * is_grouped)]
    locks = [4 * _blocks(queries, query_tile) * batch * q.shape[-2]]
    locks += [4 * _blocks(keys, key_tile) * batch * k.shape[-2]] * (2 * (is_grouped and call.deterministic))
    return [rows * _FLOAT, rows * _FLOAT, *sums, *locks]


def backward(call: Attention, saved: list[Tensor], gradients: list[Tensor]) -> None:
    """`saved` starts with the queries, keys and values. The caller allocates their `gradients`."""
    q, k, v = saved[:3]
    workspace = _backward_workspace_2(call, q, k) if call.version == 2 else _backward_workspace_3(call, q, k, v)
    name = f"flash_attn_{call.version}::backward"
    record_kernel(name, reads=saved, writes=gradients, workspace=workspace, flops=2.5 * call.flops(q, k))
