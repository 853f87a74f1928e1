"""Micro-batches: runs a layer on some rows of its batch at a time. Batch statistics and random draws change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from memplan._executor import structure
from memplan._executor.fallbacks.tiles import Guard, run_tiles, statistics_of
from memplan._formats.plan import Rows
from memplan._formats.survey import SurveyRequest
from memplan._torch.internals import tree_flatten, tree_leaves, tree_map

_CONSTANT = (type(None), bool, int, float, str)


def _has_rows(value: object, rows: int) -> bool:
    return type(value) is torch.Tensor and value.shape[:1] == (rows,)


def batch_of(arguments: Any) -> int:
    """The first tensor's rows, or 0 if the call cannot be split with certainty."""
    leaves = [leaf for leaf in tree_leaves(arguments) if not isinstance(leaf, _CONSTANT)]
    # An argument that is neither a tensor nor a constant, such as a key-value cache, may change with each call.
    if not leaves or any(type(leaf) is not torch.Tensor for leaf in leaves) or leaves[0].dim() < 2:
        return 0
    rows, *others = leaves[0].shape
    # If the sequence is as long as the batch, a table with a row for each position would be mistaken for a batch.
    is_ambiguous = rows in others and any(_has_rows(leaf, rows) for leaf in leaves[1:])
    return 0 if is_ambiguous else int(rows)


def _can_join(result: Any, rows: int) -> bool:
    return all(leaf is None or _has_rows(leaf, rows) for leaf in tree_leaves(result))


def _has_norms(module: nn.Module) -> bool:
    return any(hasattr(each, "track_running_stats") for each in module.modules())


class _BatchGuard(Guard):
    def check_result(self, result: Any, tile: Sequence[Any]) -> None:
        rows = next(len(leaf) for leaf in tile if isinstance(leaf, torch.Tensor))
        if not _can_join(result, rows):
            self.stop("returns something that does not have the batch's rows")


def run(module: nn.Module, call: Callable[..., Any], rows: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    batch = batch_of((args, kwargs))
    # A batch norm needs at least two rows in each micro-batch.
    count = min(-(-batch // rows), batch // 2 if _has_norms(module) else batch)
    if count < 2:
        return call(*args, **kwargs)
    leaves, nesting = tree_flatten((args, kwargs))
    parts = [leaf.tensor_split(count) if _has_rows(leaf, batch) else [leaf] * count for leaf in leaves]

    def run_part(*own: Any) -> Any:
        own_args, own_kwargs = nesting.unflatten(own)
        return call(*own_args, **own_kwargs)

    statistics = statistics_of(module)
    results = run_tiles(module, run_part, list(zip(*parts, strict=True)), _BatchGuard(statistics), statistics)
    if results is None:
        return call(*args, **kwargs)
    return tree_map(lambda *each: None if each[0] is None else torch.cat(each), *results)


def _may_split(layer: nn.Module) -> bool:
    return structure.is_composite(layer) and all(getattr(module, "batch_first", True) for module in layer.modules())


class Scout:
    """Finds the layers whose every call can be split by its first dimension, and proposes to halve their rows."""

    def __init__(self, request: SurveyRequest) -> None:
        self._in_use = {each.module: each.rows for each in request.fallbacks.get("micro_batches", [])}
        self._batches: dict[str, list[int]] = {}  # the rows of each call, or 0 if it cannot be split

    def watches(self, model: nn.Module, name: str) -> set[str]:
        layers = set(filter(_may_split, structure.section_starts(model)))
        found: dict[str, list[int]] = {
            path: [] for path, module in model.named_modules(prefix=name) if module in layers
        }
        self._batches |= found
        return set(found)

    def call(
        self, module: nn.Module, path: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        rows, guard = batch_of((args, kwargs)), _BatchGuard(statistics_of(module))
        if not rows:
            self._batches[path].append(0)
            return call(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        result = guard.attempt(module, lambda: guard.call(lambda *_: call(*args, **kwargs), *leaves))
        self._batches[path].append(0 if guard.objection else rows)
        return call(*args, **kwargs) if guard.objection else result

    def propose(self) -> list[Rows]:
        rows = {path: max(calls) for path, calls in self._batches.items() if min(calls, default=0)} | self._in_use
        if max(rows.values(), default=0) <= 1:
            return []
        return [Rows(path, -(-count // 2)) for path, count in rows.items()]
