"""An output projection and its cross entropy, some rows at a time, so that full logits never exist."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F

from memplan._executor.torch_internals import unobserved

# ("to", dtype), ("mul", number), ("div", number) or ("tanh", None)
Transform = tuple[str, Any]
# Each product is worked through in this many pieces, since those are in fp32.
_PIECES = 8


def transformed(logits: torch.Tensor, transform: Transform) -> torch.Tensor:
    name, argument = transform
    return getattr(logits, name)(*(() if argument is None else (argument,)))  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True)
class Loss:
    rows: int
    transforms: tuple[Transform, ...]
    class_weights: torch.Tensor | None
    ignore_index: int
    reduction: str
    smoothing: float

    def _piece(self, logits: torch.Tensor, target: torch.Tensor, upstream: torch.Tensor | None) -> torch.Tensor:
        """Each row's loss. With `upstream`, the logits are overwritten by their gradient."""
        scores, slope, bends = logits, 1.0, []
        for name, argument in self.transforms:
            scores = transformed(scores, (name, argument))
            slope *= argument if name == "mul" else 1 / argument if name == "div" else 1
            bends += [scores] if name == "tanh" else []
        scores = F.log_softmax(scores, -1, dtype=torch.promote_types(scores.dtype, torch.float32))
        counted = (target != self.ignore_index).unsqueeze(1)
        index = target.unsqueeze(1) * counted
        weights = self.class_weights if self.class_weights is None else self.class_weights.to(scores.dtype)
        share = (counted if weights is None else counted * weights[index]).to(scores.dtype) * (1 - self.smoothing)
        losses = -share * scores.gather(1, index)
        spread = counted.to(scores.dtype) * (self.smoothing / scores.shape[1])
        if self.smoothing:
            losses -= spread * (scores if weights is None else scores * weights).sum(1, keepdim=True)
        if upstream is not None:
            gradient, factor = scores.exp_(), upstream.unsqueeze(1) * slope
            if self.smoothing:
                gradient.mul_(share + spread * (scores.shape[1] if weights is None else weights.sum()))
                gradient.sub_(spread if weights is None else spread * weights).scatter_add_(1, index, -share)
            else:
                gradient.scatter_add_(1, index, -torch.ones_like(share))
                factor = factor * share
            for bend in bends:
                gradient.mul_(1 - bend.to(gradient.dtype).square())
            torch.mul(gradient, torch.where(counted, factor, 0), out=logits)
        return torch.where(counted, losses, 0).squeeze(1)

    def divisor(self, target: torch.Tensor) -> torch.Tensor | int:
        if self.reduction != "mean":
            return 1
        counted = target != self.ignore_index
        return (counted if self.class_weights is None else counted * self.class_weights[target * counted]).sum()

    def sweep(
        self, operands: tuple[Any, ...], upstream: torch.Tensor | None, wanted: tuple[bool, ...]
    ) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
        """Each row's loss and, with `upstream`, the gradients of hidden, weight and bias."""
        hidden, weight, bias, target = operands
        gradients: list[Any] = [None, None, None]
        if upstream is not None:
            gradients[0] = torch.empty_like(hidden, memory_format=torch.contiguous_format) if wanted[0] else None
            gradients[2] = torch.zeros_like(bias, dtype=upstream.dtype) if wanted[2] else None
        losses, piece = [], max(1, self.rows // _PIECES)
        for start in range(0, len(hidden), self.rows):
            rows = slice(start, start + self.rows)
            logits = F.linear(hidden[rows], weight, bias)
            for first in range(0, len(logits), piece):
                own = slice(start + first, start + min(first + piece, len(logits)))
                losses.append(
                    self._piece(logits[first : first + piece], target[own], None if upstream is None else upstream[own])
                )
            if gradients[0] is not None:
                torch.mm(logits, weight, out=gradients[0][rows])
            if upstream is not None and wanted[1]:
                gradients[1] = gradients[1].addmm_(logits.t(), hidden[rows]) if start else logits.t() @ hidden[rows]
            if gradients[2] is not None:
                gradients[2] += logits.sum(0, dtype=gradients[2].dtype)
            del logits
        return torch.cat(losses), gradients


class ProjectedLoss(torch.autograd.Function):
    """The forward pass also makes the gradients, so that the projection is computed once.

    That needs one upstream gradient for every row, and a dtype that does not underflow before a GradScaler's factor
    arrives. Otherwise the backward pass projects again.
    """

    @staticmethod
    def forward(ctx: Any, loss: Loss, needs_gradients: bool, *operands: Any) -> torch.Tensor:
        hidden, target = operands[0], operands[3]
        ctx.loss, ctx.gradients = loss, None
        ctx.save_for_backward(*operands)
        with unobserved():
            ctx.divisor = loss.divisor(target)
            early = needs_gradients and loss.reduction != "none" and hidden.dtype != torch.float16
            one = torch.ones(1, dtype=torch.promote_types(hidden.dtype, torch.float32), device=hidden.device)
            upstream = (one / ctx.divisor).expand(len(hidden)) if early else None
            losses, gradients = loss.sweep(operands, upstream, ctx.needs_input_grad[2:])
            ctx.gradients = gradients if early else None
            return losses if loss.reduction == "none" else losses.sum() / ctx.divisor

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        with unobserved():
            if gradients is None:
                operands = ctx.saved_tensors
                rows = (upstream / ctx.divisor).expand(len(operands[0]))
                gradients = ctx.loss.sweep(operands, rows, ctx.needs_input_grad[2:])[1]
            else:
                gradients = [None if gradient is None else gradient.mul_(upstream) for gradient in gradients]
        return None, None, *gradients, None
