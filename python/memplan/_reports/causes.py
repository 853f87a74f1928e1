"""Decides why a request failed, and what to do about it."""

from __future__ import annotations

import dataclasses

from memplan._base.allocator_settings import ARENA, EXPANDABLE
from memplan._base.sizes import format_size
from memplan._formats.report import Cause, WhatIf

# The allocator rounds a request up to a segment by at most this much.
SEGMENT_ROUNDING = 20 << 20


@dataclasses.dataclass(frozen=True)
class Shortage:
    """The figures at a failed request. `limit` is the most that the allocator could have reserved then."""

    requested: int
    allocated: int
    reserved: int
    limit: int
    other_processes: int = 0
    leaked: int = 0
    demand: int = 0  # the most that the whole run has alive, where that is known

    @property
    def cause(self) -> Cause:
        """The largest culprit without which the request would have been met. One under 1% of the memory is ignored."""
        missing = max(self.allocated + self.requested, self.demand) - self.limit
        culprits: dict[Cause, int] = {
            "fragmented": self.reserved - self.allocated if missing <= 0 else 0,
            "leaking": self.leaked if self.leaked >= missing else 0,
            "another_process": self.other_processes if self.other_processes >= missing else 0,
        }
        worst = max(culprits, key=culprits.__getitem__)
        if culprits[worst] > (self.limit + self.other_processes) // 100:
            return worst
        return "fragmented" if self.demand and missing <= 0 else "too_big"


def setting_advice(what_ifs: list[WhatIf]) -> list[str]:
    for row in what_ifs:
        if row.advised:
            change = (
                f"Set PYTORCH_CUDA_ALLOC_CONF={row.allocator}" if row.allocator else "Unset PYTORCH_CUDA_ALLOC_CONF"
            )
            before, after = (format_size(each.needed) for each in (what_ifs[0], row))
            saves = "" if what_ifs[0].survives else (", which fits" if row.survives else ", still too much")
            return [f"{change}: it then needs {after} instead of {before}{saves}."]
    return []


def _arena_advice(what_ifs: list[WhatIf]) -> list[str]:
    if any(row.survives for row in what_ifs if row.advised):
        return []
    return [
        f"No setting of PyTorch's surely fits, but memplan's arena needs {format_size(row.needed)}, which does: run "
        f"`memplan plan --allocator {ARENA}`, and then `memplan run`."
        for row in what_ifs
        if row.allocator == ARENA and row.survives and not row.current
    ]


def remedies(cause: Cause | None, what_ifs: list[WhatIf] | None) -> list[str]:
    """`what_ifs` is None when there is only an error message, and so no trace to try other settings on."""
    advice = setting_advice(what_ifs or [])
    smaller = "Lower the batch size or sequence length, or let `memplan plan` recompute and offload."
    if cause == "leaking":
        return ["Stop keeping those tensors: store loss.item() or tensor.detach().cpu(), or clear the list.", *advice]
    if cause == "another_process":
        return ["Stop the other processes, which nvidia-smi lists, or pick a free GPU with CUDA_VISIBLE_DEVICES."]
    if cause == "fragmented" and what_ifs is None:
        return [f"Set PYTORCH_CUDA_ALLOC_CONF={EXPANDABLE}, unless it is on already."]
    if cause == "fragmented":
        return _arena_advice(what_ifs or []) or advice or [f"No allocator setting helps. {smaller}"]
    return [smaller, *advice] if cause else advice
