"""Runs a block on some rows of its batch at a time. Batch statistics and random draws change."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memplan._executor.torch_internals import tree_flatten, tree_leaves, tree_map

_CONSTANT = (type(None), bool, int, float, str)


def _has_rows(value: object, rows: int) -> bool:
    return type(value) is torch.Tensor and value.shape[:1] == (rows,)


def batch_of(arguments: Any) -> int:
    """The first tensor's rows, or 0 if the call cannot be split with certainty."""
    leaves = [leaf for leaf in tree_leaves(arguments) if not isinstance(leaf, _CONSTANT)]
    # Any other object, such as a key-value cache, may note each call.
    if not leaves or any(type(leaf) is not torch.Tensor for leaf in leaves) or leaves[0].dim() < 2:
        return 0
    rows, *others = leaves[0].shape
    # A table of positions looks like a batch when the two are as long.
    is_ambiguous = rows in others and any(_has_rows(leaf, rows) for leaf in leaves[1:])
    return 0 if is_ambiguous else int(rows)


def can_join(result: Any, rows: int) -> bool:
    return all(leaf is None or _has_rows(leaf, rows) for leaf in tree_leaves(result))


def _norms_in(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if hasattr(each, "track_running_stats")]


@contextlib.contextmanager
def _statistics_kept(module: nn.Module) -> Iterator[None]:
    kept = [(buffer, buffer.clone()) for norm in _norms_in(module) for buffer in norm.buffers()]
    try:
        yield
    finally:
        for buffer, before in kept:
            buffer.data.copy_(before)


def in_micro_batches(
    module: nn.Module, call: Callable[..., Any], rows: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    batch = batch_of((args, kwargs))
    # Batch statistics need two rows.
    count = min(-(-batch // rows), batch // 2 if _norms_in(module) else batch)
    if count < 2:
        return call(*args, **kwargs)
    leaves, structure = tree_flatten((args, kwargs))
    parts = [leaf.tensor_split(count) if _has_rows(leaf, batch) else [leaf] * count for leaf in leaves]

    def run(*own: Any) -> Any:
        own_args, own_kwargs = structure.unflatten(own)
        return call(*own_args, **own_kwargs)

    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), _statistics_kept(module)

    results = [
        checkpoint(run, *own, use_reentrant=False, context_fn=contexts) if torch.is_grad_enabled() else run(*own)
        for own in zip(*parts, strict=True)
    ]
    return tree_map(lambda *each: None if each[0] is None else torch.cat(each), *results)
