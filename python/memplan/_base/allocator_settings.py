"""Where PyTorch takes its allocator's settings from."""

from __future__ import annotations

from collections.abc import Mapping

from memplan._base.errors import BadInput

EXPANDABLE = "expandable_segments:True"
# memplan's own arena. PyTorch does not know this word, so it never goes into a variable.
ARENA = "compacting"
# PyTorch reads the first of these that is set.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def allocator_from(environment: Mapping[str, str]) -> str:
    settings = next((environment[name] for name in _VARIABLES if name in environment), "")
    if settings == ARENA:
        raise BadInput(f"PyTorch has no allocator setting {ARENA!r}: give it to memplan's --allocator instead")
    return settings
