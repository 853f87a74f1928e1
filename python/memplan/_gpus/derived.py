"""A GPU profile for any NVIDIA card, from its compute capability and its size: `sm86-12gb`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from memplan._base.errors import BadInput
from memplan._base.sizes import format_size
from memplan._formats.gpu_profile import GpuProfile

_NAME = re.compile(r"sm_?([1-9]\d{1,2})-(\d{1,7})(gb|mib)", re.IGNORECASE)
# CUDA sees this share of the size on a T4's box, which is the least among the known cards.
_USABLE_SHARE = 0.91
_MARGIN = 512 << 20


def derived_name(capability: int, total_memory: int) -> str:
    """The name holds all that the profile is made from, so a plan or a trace that has it opens on any machine."""
    return f"sm{capability}-{total_memory >> 20}mib"


def is_derived(gpu: GpuProfile) -> bool:
    return _NAME.fullmatch(gpu.name) is not None


def derived_profile(name: str, known: Sequence[GpuProfile]) -> GpuProfile | None:
    """None unless the name is of that form. The other figures are those of the most similar known card."""
    if not (given := _NAME.fullmatch(name.strip())):
        return None
    capability, size = int(given[1]), int(given[2])
    total = size << 20 if given[3].lower() == "mib" else int(size * 1024 * _USABLE_SHARE) << 20
    like = min(known, key=lambda gpu: (abs(10 * gpu.major + gpu.minor - capability), abs(gpu.total_memory - total)))
    if not like.context + _MARGIN < total <= 1 << 42:
        raise BadInput(f"GPU {name!r} would have {format_size(total)}: give a size from 2 GB to 4,096 GB")
    return dataclasses.replace(
        like,
        name=f"sm{capability}-{size}{given[3].lower()}",
        device_name=f"NVIDIA GPU of compute capability {capability / 10}",
        major=capability // 10,
        minor=capability % 10,
        total_memory=total,
        context_margin=_MARGIN,
        measured=False,
    )
