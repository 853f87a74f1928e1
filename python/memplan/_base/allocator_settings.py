"""Where PyTorch takes its allocator's settings from."""

from __future__ import annotations

from collections.abc import Mapping

EXPANDABLE = "expandable_segments:True"
# PyTorch reads the first of these that is set.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def allocator_from(environment: Mapping[str, str]) -> str:
    return next((environment[name] for name in _VARIABLES if name in environment), "")
