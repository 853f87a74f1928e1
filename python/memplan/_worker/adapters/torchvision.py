"""torchvision's detection models, whose shapes depend on values. Each choice keeps as many boxes as it could."""

from __future__ import annotations

from typing import Any

import torch

from memplan._base.patching import Function, after_import, rebind, wrap
from memplan._native import _tracer
from memplan._worker.device.kernels import record_kernel

_WORST_CASE = "A detection model is taken to keep and sample as many boxes as it may, which is the worst case."

_used: set[str] = set()


def _note(what: str) -> None:
    _used.add(what)
    _tracer.assume(_WORST_CASE)


def _suppress_nothing(boxes_module: Any) -> None:
    real = boxes_module.nms

    def nms(boxes: torch.Tensor, scores: torch.Tensor, iou_threshold: float) -> torch.Tensor:
        if not boxes.is_cuda or not len(boxes):
            return real(boxes, scores, iou_threshold)  # type: ignore[no-any-return]
        _note("nms")
        order = scores.detach().sort(stable=True, descending=True).indices
        ordered = boxes.detach().index_select(0, order)
        # One bit for each pair of boxes.
        overlaps = order.new_empty(len(order) * -(-len(order) // 64))
        record_kernel("torchvision::nms", reads=[ordered], writes=[overlaps], is_exact=True)
        return order.masked_select(order.new_ones(len(order), dtype=torch.bool))

    rebind(real, nms)


def _sample_in_full(utilities: Any) -> None:
    @wrap(utilities.BalancedPositiveNegativeSampler, "__call__")
    def _(sample: Function, sampler: Any, matches: list[torch.Tensor]) -> Any:
        _note("sampler")
        masks, most = sample(sampler, matches), sampler.batch_size_per_image
        most_positive = int(most * sampler.positive_fraction)
        # Unknown matches count as both positive and negative, so the two samples overlap and come out too small.
        for positive, negative in zip(*masks, strict=True):
            place = torch.arange(len(positive), device="cpu")
            positive.copy_((place < most_positive).to(positive.dtype))
            negative.copy_(((place >= most_positive) & (place < most)).to(negative.dtype))
        return masks


def replace_kernels() -> None:
    after_import("torchvision.ops.boxes", _suppress_nothing)
    after_import("torchvision.models.detection._utils", _sample_in_full)


def is_used() -> bool:
    """Its other models need no adapter."""
    return bool(_used)
