"""Keeps torch's higher-order ops, such as cond and flex_attention, working while the tape's dispatch key is on."""

from __future__ import annotations

from typing import Any

import torch

_OPS: Any = torch._ops
_KEY = torch._C._parse_dispatch_key("TESTING_ONLY_GenericMode")  # kKey in tape/dispatch.h


def pass_tape_key() -> None:
    """They dispatch in Python, and fail on any key that they neither implement nor list as one to skip."""
    skipped = _OPS._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS
    if _KEY not in skipped:
        skipped.append(_KEY)
    for op in _OPS._higher_order_ops.values():
        op.fallthrough(_KEY)
