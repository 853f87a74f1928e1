"""The public functions of flash-attn 2 and 3, for where its own Python is not there to run."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from memplan._base.patching import Function, after_import
from memplan._native import _tracer
from memplan._worker.stand_ins import flash_kernels
from memplan._worker.stand_ins.flash_kernels import Attention

_PACKED = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
# Each version's optional parameters, in their order.
_OPTIONS = {
    2: "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs block_table",
    3: "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits pack_gqa "
    "deterministic sm_margin return_attn_probs s_aux",
}


def _usable(tensor: Tensor) -> Tensor:
    """The kernels need heads that are dense, and whose width is a multiple of 8."""
    if missing := -tensor.shape[-1] % 8:
        return functional.pad(tensor, (0, missing))
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _unstacked(operands: list[Tensor]) -> list[Tensor]:
    """The last operand holds the keys and values together, and perhaps the queries, unless there are three."""
    return operands if len(operands) == 3 else [*operands[:-1], *operands[-1].unbind(-3)]


# As in the real package, the kernels are ops. So torch.compile keeps them in its graph.
_tracer.let_through("flash_stand_in::")


@torch.library.custom_op("flash_stand_in::forward", mutates_args=())
def _forward_op(q: Tensor, k: Tensor, v: Tensor, call: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    return flash_kernels.forward(Attention.from_numbers(call), q, k, v)


@torch.library.custom_op("flash_stand_in::backward", mutates_args=("gradients",))
def _backward_op(saved: list[Tensor], gradients: list[Tensor], call: list[int]) -> None:
    flash_kernels.backward(Attention.from_numbers(call), saved, gradients)


@_forward_op.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, call: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    return *flash_kernels.results_for(call[0], q, v), flash_kernels.random_state_for(call[0], q)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Attention, bounds: list[Tensor], *operands: Tensor) -> tuple[Tensor, Tensor]:
        given = _unstacked(list(operands))
        q, k, v = map(_usable, given)
        out, sums, random_state = _forward_op(q, k, v, call.as_numbers())
        ctx.call, ctx.operands = call, len(operands)
        ctx.save_for_backward(q, k, v, out, sums, random_state, *bounds)
        ctx.mark_non_differentiable(sums)
        ctx.set_materialize_grads(False)
        return out[..., : given[2].shape[-1]], sums

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
        saved, apart = list(ctx.saved_tensors), ctx.operands - 1
        results = [torch.empty_like(each) for each in saved[: 3 if apart == 2 else apart]]
        if apart < 2:
            results.append(saved[2].new_empty(*saved[2].shape[:-2], 3 - apart, *saved[2].shape[-2:]))
        _backward_op([*saved, _usable(gradient)], results, ctx.call.as_numbers())
        padding = -gradient.shape[-1] % 8
        return None, None, *(each[..., : each.shape[-1] - padding] for each in results)


def _function(version: int, operands: tuple[str, ...], packing: tuple[str, ...] = ()) -> Function:
    """It has the real function's signature, since transformers reads that to see which options to pass."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    optional = ["seqused_q", "seqused_k"] * (version == 3 and bool(packing)) + _OPTIONS[version].split()
    signature = inspect.Signature(
        [inspect.Parameter(name, kind) for name in (*operands, *packing)]
        + [inspect.Parameter(name, kind, default=None) for name in optional]
    )

    def attend(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if given.get("block_table") is not None or (given.get("return_attn_probs") and given.get("dropout_p")):
            _refuse_inference()
        bounds = [given[name] for name in packing if name.startswith("cu_")]
        longest = [
            given[name].item() if torch.is_tensor(given[name]) else given[name]
            for name in packing
            if name.startswith("max_")
        ] or [0]
        call = Attention(
            version=version,
            causal=bool(given.get("causal")),
            windowed=max(given.get("window_size") or [-1]) >= 0,
            dropout=bool(given.get("dropout_p")),
            deterministic=bool(given.get("deterministic")),
            sequences=len(bounds[0]) - 1 if bounds else 0,
            longest_query=longest[0],
            longest_key=longest[-1],
        )
        out, sums = _Attend.apply(call, bounds, *(given[name] for name in operands))
        if given.get("return_attn_probs"):
            return (out, sums, out.new_empty(0)) if version == 2 else (out, sums)
        return out

    attend.__signature__ = signature  # type: ignore[attr-defined]
    after_import("torch._dynamo", lambda dynamo: dynamo.allow_in_graph(attend))
    return attend


def _refuse_inference(*_: Any, **__: Any) -> None:
    _tracer.refuse("flash-attn's own caches and its attention maps are not modelled: use flash_attn_func")


class _Select(torch.autograd.Function):
    """Takes some rows. Its gradient is scattered with no sort, unlike that of plain indexing."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, indices: Tensor) -> Any:
        ctx.save_for_backward(indices)
        ctx.shape = rows.shape
        return rows.reshape(len(rows), -1).index_select(0, indices).unflatten(1, rows.shape[1:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        flat = gradient.reshape(len(gradient), -1)
        return flat.new_zeros(ctx.shape[0], flat.shape[1]).index_copy_(0, ctx.saved_tensors[0], flat).view(
            ctx.shape
        ), None


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Any:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_put_((indices,), hidden_states).unflatten(0, (batch, seqlen))


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None) -> tuple[Any, ...]:
    taken = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths, used = (mask.sum(-1, dtype=torch.int32) for mask in (taken, attention_mask))
    indices = taken.flatten().nonzero().flatten()
    bounds = functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return _Select.apply(hidden_states.flatten(0, 1), indices), indices, bounds, lengths.max().item(), used


def _functions(version: int) -> dict[str, Any]:
    found: dict[str, Any] = {"flash_attn_with_kvcache": _refuse_inference}
    for name, operands in (("", ("q", "k", "v")), ("kvpacked_", ("q", "kv")), ("qkvpacked_", ("qkv",))):
        packing = _PACKED if len(operands) > 1 else ("cu_seqlens", "max_seqlen")
        found[f"flash_attn_{name}func"] = _function(version, operands)
        found[f"flash_attn_varlen_{name}func"] = _function(version, operands, packing)
    return found


# What each of the real modules holds.
MODULES: dict[str, dict[str, Any]] = {
    "flash_attn": _functions(2) | {"__version__": "2.8.4"},
    "flash_attn.flash_attn_interface": _functions(2),
    "flash_attn.bert_padding": {"index_first_axis": _Select.apply, "pad_input": pad_input, "unpad_input": unpad_input},
    "flash_attn_interface": _functions(3),
}
