"""Tells whether a module treats every token alike, from the ops that it runs."""

from __future__ import annotations

from typing import Any

import torch

from memplan._executor.torch_internals import StorageWeakRef, TorchDispatchMode, storage_id, tensors_in

_RESHAPES = ("view", "_unsafe_view", "detach")
_CUTS = ("split", "split_with_sizes", "slice")


class TokenWatch(TorchDispatchMode):
    """Allows products with weights, pointwise ops, and views that keep each token's row to itself."""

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
