"""Weighs all the figures of one message, and names a cause only if they point to it."""

from __future__ import annotations

import dataclasses

from memplan._base.allocator_settings import EXPANDABLE
from memplan._base.sizes import format_size
from memplan._formats.explanation import ExplainedCause
from memplan._reports.causes import SEGMENT_ROUNDING, Shortage, remedies
from memplan._reports.explain.error_text import Figures, Message

_CONTEXT_ALLOWANCE = 1536 << 20
# No model asks for this much in one tensor.
_NONSENSE = 16 << 40
# No allocator packs blocks more tightly than this for long, so above it fragmentation is not the cause.
_TIGHTEST_PACKING = 0.97
# Under a cap, fragmentation is named first only if it takes this share of the cap.
_GROSS_FRAGMENTATION = 0.1

_LOOK_AT_THE_CARD = "Watch nvidia-smi while the run starts: another process may fill the GPU."
_LEAVE_HEADROOM = (
    "Leave headroom outside PyTorch's allocator, which keeps what it has reserved: call "
    "torch.cuda.set_per_process_memory_fraction(0.9), or lower the batch size."
)


@dataclasses.dataclass(frozen=True)
class Finding:
    cause: ExplainedCause
    reason: str  # a sentence, for the causes that the figures alone do not tell
    remedies: list[str]
    shortage: Shortage


def _own_size(found: Figures, reserved: int, notes: list[str]) -> int:
    """WSL and some containers give 0 or 2^64 for a size that they do not know."""

    def is_possible(size: int | None) -> bool:
        return size is not None and 0.99 * reserved <= size <= found.total

    if found.process is not None and is_possible(found.process):
        return found.process
    # In a container, the driver lists this process under a number that it does not know as its own.
    if listed := list(filter(is_possible, found.processes)):
        return min(listed)
    notes.append("The message does not give this process's size, so up to 1.5 GiB is taken for its context.")
    return reserved + _CONTEXT_ALLOWANCE


def _too_big(shortage: Shortage, whole: int, of_what: str = "the card") -> Finding:
    advice, demand = remedies("too_big", None), shortage.allocated + shortage.requested
    if demand <= shortage.limit:
        advice.append(
            f"PYTORCH_CUDA_ALLOC_CONF={EXPANDABLE} may get past this request, but live memory and the request already "
            f"come to {demand / max(1, whole):.0%} of {of_what}."
        )
    return Finding("too_big", "", advice, shortage)


def _under_cap(found: Figures, shortage: Shortage) -> Finding:
    unused = shortage.reserved - shortage.allocated
    if shortage.cause == "fragmented" and unused > _GROSS_FRAGMENTATION * shortage.limit:
        return Finding("fragmented", "", remedies("fragmented", None), shortage)
    too_big = _too_big(shortage, shortage.limit, "the cap")
    if found.free < found.requested:
        return too_big
    reason = f"a memory fraction allows {format_size(shortage.limit)}, while {format_size(found.free)} is free."
    advice = "Raise or remove the cap: look for per_process_memory_fraction in the code and the environment."
    return Finding("capped", reason, [advice, *too_big.remedies], shortage)


def _in_drivers_pool(found: Figures) -> Finding:
    """cudaMallocAsync does not say what its pool holds."""
    most = max(0, found.total - _CONTEXT_ALLOWANCE)
    shortage = Shortage(found.requested, found.allocated, found.allocated, found.total)
    if found.allocated + found.requested > _TIGHTEST_PACKING * most:
        return Finding("too_big", "", remedies("too_big", None), shortage)
    reason = (
        f"{format_size(max(0, most - found.allocated - found.free))} or more is neither allocated nor free. That is "
        "the pool's own waste or another process, and this backend's message cannot tell which."
    )
    advice = f"Try the native backend, with PYTORCH_CUDA_ALLOC_CONF={EXPANDABLE}. Its message has more figures."
    return Finding("unknown", reason, [advice, _LOOK_AT_THE_CARD], shortage)


def _weigh_figures(found: Figures, notes: list[str]) -> Finding:
    reserved = found.allocated if found.reserved is None else found.reserved
    shortage = Shortage(found.requested, found.allocated, reserved, reserved + found.free)
    if reserved > 1.01 * found.total:
        notes.append(
            f"{format_size(found.allocated)} is allocated on a card of {format_size(found.total)}, so it has spilled "
            "to the host's memory, as Windows and WSL allow. That is slow long before it fails."
        )
        return _too_big(dataclasses.replace(shortage, limit=found.total), found.total)
    if found.allowed is not None and found.allowed < min(shortage.limit, reserved + found.requested + SEGMENT_ROUNDING):
        return _under_cap(found, dataclasses.replace(shortage, limit=found.allowed))
    if found.free >= found.requested + SEGMENT_ROUNDING:
        reason = (
            f"{format_size(found.free)} is free, and it asked for only {format_size(found.requested)}. The driver "
            "refused the request, or another process freed memory in between."
        )
        advice = "On Windows or WSL, the driver also refuses when the host is short of memory: enlarge the page file."
        return Finding("unknown", reason, [_LOOK_AT_THE_CARD, advice], shortage)
    if found.reserved is None:
        return _in_drivers_pool(found)

    own = _own_size(found, reserved, notes)
    shortage = dataclasses.replace(shortage, other_processes=max(0, found.total - found.free - own))
    demand, outside = found.allocated + found.requested, own - reserved - _CONTEXT_ALLOWANCE
    if outside > max(_CONTEXT_ALLOWANCE, found.total // 10):
        culprits = "look for NCCL, JAX, TensorFlow, CuPy or a video decoder"
        if outside >= max(demand - shortage.limit, shortage.other_processes, reserved - found.allocated):
            reason = f"this process holds {format_size(own - reserved)} that is not PyTorch's."
            return Finding("outside_allocator", reason, [f"Find what holds it: {culprits}."], shortage)
        notes.append(f"Much of this process's memory is outside PyTorch: {culprits}.")
    cause = shortage.cause
    if cause == "too_big" or (cause == "fragmented" and demand > _TIGHTEST_PACKING * shortage.limit):
        return _too_big(shortage, found.total)
    return Finding(cause, "", remedies(cause, None), shortage)


def weigh(message: Message, notes: list[str]) -> Finding:
    """It adds what it assumes to `notes`."""
    request = Shortage(message.requested, 0, 0, 0)
    if message.other_allocator:
        reason = f"{message.other_allocator} asked for memory of its own, and the GPU had none left."
        return Finding("outside_allocator", reason, [_LEAVE_HEADROOM, _LOOK_AT_THE_CARD], request)
    if message.requested > _NONSENSE:
        advice = (
            "Look for an earlier error, such as an index out of range, or for a size that is computed from bad values. "
            "CUDA_LAUNCH_BLOCKING=1 makes a kernel fail at its own line."
        )
        return Finding("unknown", f"a request for {format_size(message.requested)} is nonsense.", [advice], request)
    if message.figures is None:
        asked = f"it asked for {format_size(message.requested)}, and " if message.requested else ""
        advice = "Run it under another release of torch, or explain a snapshot or a trace of it."
        return Finding("unknown", f"{asked}torch 2.3 ends its message before the other figures.", [advice], request)

    finding = _weigh_figures(message.figures, notes)
    if finding.cause in ("too_big", "fragmented", "capped"):
        notes.append("One message cannot show a leak. If the run fails only after many steps, explain a snapshot.")
        if message.traceback.in_foreach_optimizer:
            advice = (
                "It failed in the optimizer's scratch memory, which is as large as the parameters: pass fused=True "
                "to the optimizer, or else foreach=False."
            )
            return dataclasses.replace(finding, remedies=[advice, *finding.remedies])
    return finding
