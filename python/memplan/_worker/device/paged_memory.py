"""CUDA's managed memory. It is outside PyTorch's allocator, and the driver pages it to the host to make room."""

from __future__ import annotations

import torch

from memplan._base.sizes import format_size
from memplan._native import _tracer
from memplan._worker.device.tensors import zero_pages

_blocks: list[torch.UntypedStorage] = []


def allocate(size: int) -> int:
    """Returns the address of a block that is never freed, which is how bitsandbytes uses them."""
    _blocks.append(block := zero_pages(size))
    _tracer.mark_file_backed(block._cdata)
    return block.data_ptr()


def peak() -> int:
    return sum(block.nbytes() for block in _blocks)


def assumptions() -> list[str]:
    note = (
        f"The {format_size(peak())} of paged optimizer state is outside the allocator. It is on the GPU while there is "
        "room, and otherwise on the host, which slows a step but does not fail."
    )
    return [note] if _blocks else []
