"""Token chunks: runs a module that treats every token alike, such as an MLP, on one tile of tokens at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memplan._formats.plan import Rows
from memplan._formats.survey import SurveyRequest
from memplan._torch.internals import StorageWeakRef, TorchDispatchMode, has_hooks, storage_id, tensors_in

_RESHAPES = ("view", "_unsafe_view", "detach")
_CUTS = ("split", "split_with_sizes", "slice")
# A tile's widest tensor may take this share of the budget, and its rows are a multiple of _ROW_MULTIPLE.
_TILES_IN_BUDGET = 64
_ROW_MULTIPLE = 64


def run(module: nn.Module, call: Callable[..., Any], rows: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tokens = args[0] if len(args) == 1 and not kwargs else None
    if type(tokens) is not torch.Tensor or tokens.dim() < 2 or tokens.shape[:-1].numel() <= rows:
        return call(*args, **kwargs)
    parts = tokens.reshape(*[1] * (tokens.dim() - 2), -1, tokens.shape[-1]).split(rows, -2)
    results = [checkpoint(call, part, use_reentrant=False) if torch.is_grad_enabled() else call(part) for part in parts]
    return torch.cat(results, -2).view(*tokens.shape[:-1], -1)


class _TokenWatch(TorchDispatchMode):
    """Tells whether a call treats every token alike.

    It allows products with weights, pointwise ops, and views that keep each token's row to itself.
    """

    def __init__(self, tokens: torch.Tensor) -> None:
        super().__init__()
        self.is_token_wise = True
        self.widest = 0  # bytes for each token
        self._rows = tokens.shape[:-1].numel()
        self._from_tokens = {storage_id(tokens): StorageWeakRef(tokens.untyped_storage())}

    def _allows(self, op: Any, args: Any, ours: list[bool]) -> bool:
        name, tensors = op.overloadpacket.__name__, tensors_in(args)
        if name in ("mm", "addmm"):
            return ours == [True, False] or (ours == [False, True, False] and tensors[0].dim() <= 1)
        if name in _CUTS:
            dim = (args[1] if len(args) > 1 else 0) if name == "slice" else (args[2] if len(args) > 2 else 0)
            return bool(dim % args[0].dim() == args[0].dim() - 1)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        is_pointwise = (torch.Tag.pointwise in op.tags or name == "_to_copy") and not is_random
        return name in _RESHAPES or (
            is_pointwise and all(own or each.dim() <= 1 for own, each in zip(ours, tensors, strict=True))
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        ours = [storage_id(tensor) in self._from_tokens for tensor in tensors_in(args)]
        if self.is_token_wise and any(ours):
            results = tensors_in([result])
            self.is_token_wise = self._allows(op, args, ours) and all(
                each.shape[:-1].numel() == self._rows for each in results
            )
            self._from_tokens.update({storage_id(each): StorageWeakRef(each.untyped_storage()) for each in results})
            self.widest = max([self.widest, *(each.nbytes // self._rows for each in results)])
        return result


def _looks_like_mlp(module: nn.Module) -> bool:
    weights = (getattr(child, "weight", None) for child in module.children())
    return sum(isinstance(weight, torch.Tensor) and weight.dim() == 2 for weight in weights) in (2, 3)


class Scout:
    """Watches the ops of each MLP's first training call."""

    def __init__(self, request: SurveyRequest) -> None:
        self._room = request.budget // _TILES_IN_BUDGET
        self._widest: dict[str, int] = {}  # bytes for each token, or 0 if the module cannot be tiled

    def watches(self, model: nn.Module, name: str) -> set[str]:
        return {path for path, module in model.named_modules(prefix=name) if _looks_like_mlp(module)}

    def call(
        self, module: nn.Module, path: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        tokens = args[0] if len(args) == 1 and not kwargs else None
        is_new = module.training and path not in self._widest
        if not is_new or type(tokens) is not torch.Tensor or tokens.dim() < 2 or not tokens.numel():
            return call(*args, **kwargs)
        with _TokenWatch(tokens) as watch:
            result = call(tokens)
        is_sound = watch.is_token_wise and type(result) is torch.Tensor and not any(map(has_hooks, module.modules()))
        self._widest[path] = watch.widest if is_sound and result.shape[:-1] == tokens.shape[:-1] else 0
        return result

    def propose(self) -> list[Rows]:
        return [
            Rows(path, max(1, self._room // widest // _ROW_MULTIPLE) * _ROW_MULTIPLE)
            for path, widest in self._widest.items()
            if widest
        ]
