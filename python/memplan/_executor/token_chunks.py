"""Runs a module that treats every token alike on some tokens at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


def in_token_chunks(call: Callable[..., Any], rows: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tokens = args[0] if len(args) == 1 and not kwargs else None
    if type(tokens) is not torch.Tensor or tokens.dim() < 2 or tokens.shape[:-1].numel() <= rows:
        return call(*args, **kwargs)
    parts = tokens.reshape(*[1] * (tokens.dim() - 2), -1, tokens.shape[-1]).split(rows, -2)
    results = [checkpoint(call, part, use_reentrant=False) if torch.is_grad_enabled() else call(part) for part in parts]
    return torch.cat(results, -2).view(*tokens.shape[:-1], -1)
