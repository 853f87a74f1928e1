"""The chunked loss: an output layer and its cross entropy, one tile of rows at a time, so that no full logits exist."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from memplan._executor.compiled.loss import run_tile
from memplan._executor.logit_transforms import Transform, dtype_after, transformed
from memplan._executor.projection import Use
from memplan._executor.script_line import placed_at, script_line
from memplan._executor.writes import WriteWatch
from memplan._torch.internals import scale_in_place, unobserved

# A tile's softmax needs fp32 temporaries. Taking it in this many pieces keeps them small.
_PIECES = 8


def whole_logits(transforms: Sequence[Transform], hidden: Any, weight: Any, bias: Any) -> torch.Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        logits = F.linear(hidden, weight, bias)
        for transform in transforms:
            logits = transformed(logits, transform)
    return logits


def gradients_of(
    function: Callable[..., torch.Tensor], operands: Sequence[Any], wanted: Sequence[bool], upstream: torch.Tensor
) -> list[torch.Tensor | None]:
    """Runs `function` again to get its operands' gradients. Under create_graph, those are differentiable too."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Differentiate by fresh views. A tied weight itself would also get its gradient through the hidden states.
        own = [each.view_as(each) if is_wanted else each for each, is_wanted in zip(operands, wanted, strict=True)]
        inputs = list(itertools.compress(own, wanted))
        found = iter(torch.autograd.grad(function(*own), inputs, upstream, create_graph=create_graph))
    return [next(found) if is_wanted else None for is_wanted in wanted]


class TiledGradients:
    """The gradients of an output layer's operands, gathered from those of its logits tile by tile."""

    def __init__(self, hidden: torch.Tensor, weight: torch.Tensor, bias: Any, wanted: Sequence[bool]) -> None:
        self._hidden, self._weight, self._wants_weight = hidden, weight, wanted[1]
        self._of_hidden = torch.empty_like(hidden, memory_format=torch.contiguous_format) if wanted[0] else None
        self._of_weight: torch.Tensor | None = None
        precise = torch.promote_types(hidden.dtype, torch.float32)
        self._of_bias = torch.zeros_like(bias, dtype=precise) if wanted[2] else None

    def add(self, rows: slice, of_logits: Any) -> None:
        if self._of_hidden is not None:
            torch.mm(of_logits, self._weight, out=self._of_hidden[rows])
        if self._of_weight is not None:
            self._of_weight.addmm_(of_logits.t(), self._hidden[rows])
        elif self._wants_weight:
            self._of_weight = of_logits.t() @ self._hidden[rows]
        if self._of_bias is not None:
            self._of_bias += of_logits.sum(0, dtype=self._of_bias.dtype)

    def result(self) -> list[torch.Tensor | None]:
        return [self._of_hidden, self._of_weight, self._of_bias]


class _Rows:
    """The loss's terms that are one number for each row. All tiles share them, to save the host's time for each op."""

    def __init__(self, loss: Loss, target: torch.Tensor, upstream: torch.Tensor | None, dtype: torch.dtype) -> None:
        self.counted = (target != loss.ignore_index).unsqueeze(1)
        self.index = target.unsqueeze(1) * self.counted
        self.class_weights = weights = None if loss.class_weights is None else loss.class_weights.to(dtype)
        self.share = (self.counted if weights is None else self.counted * weights[self.index]).to(dtype)
        self.share *= 1 - loss.smoothing
        self.picked, self.summed = torch.zeros_like(self.share), torch.zeros_like(self.share)
        self.minus_one = torch.full_like(self.share, -1)
        self.factor = None
        if upstream is not None:
            factor = upstream.unsqueeze(1) * loss.slope()
            self.factor = torch.where(self.counted, factor if loss.smoothing else factor * self.share, 0)

    def losses(self, spread: float) -> torch.Tensor:
        return torch.where(self.counted, -self.share * self.picked - spread * self.summed, 0).squeeze(1)


@dataclasses.dataclass(frozen=True)
class Loss:
    rows: int
    transforms: tuple[Transform, ...]
    class_weights: torch.Tensor | None
    ignore_index: int
    reduction: str
    smoothing: float
    on_use: Callable[[Use], None]
    writes: WriteWatch  # on the hidden states, the weight and the bias
    is_compiled: bool = False

    def _scores(self, logits: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Log probabilities, and the result of each tanh on the way."""
        scores, bends = logits, []
        for name, argument in self.transforms:
            scores = transformed(scores, (name, argument))
            bends += [scores] if name == "tanh" else []
        return F.log_softmax(scores, -1, dtype=torch.promote_types(scores.dtype, torch.float32)), bends

    def slope(self) -> float:
        return math.prod(1 / by if name == "div" else by for name, by in self.transforms if name in ("mul", "div"))

    def _dtype(self, logits: torch.dtype) -> torch.dtype:
        return torch.promote_types(dtype_after(self.transforms, logits), torch.float32)

    def _piece(self, logits: torch.Tensor, rows: _Rows, own: slice) -> None:
        """Computes the `own` rows' terms. If gradients are wanted, it overwrites the logits with their gradient."""
        scores, bends = self._scores(logits)
        index, weights = rows.index[own], rows.class_weights
        torch.gather(scores, 1, index, out=rows.picked[own])
        if self.smoothing:
            torch.sum(scores if weights is None else scores * weights, 1, keepdim=True, out=rows.summed[own])
        if rows.factor is None:
            return
        gradient = scores.exp_()
        if self.smoothing:
            spread = self.smoothing / scores.shape[1]
            gradient.mul_(rows.share[own] + (self.smoothing if weights is None else spread * weights.sum()))
            gradient.sub_(spread if weights is None else spread * weights).scatter_add_(1, index, -rows.share[own])
        else:
            gradient.scatter_add_(1, index, rows.minus_one[own])
        for bend in bends:
            gradient.mul_(1 - bend.to(gradient.dtype).square())
        torch.mul(gradient, rows.factor[own], out=logits)

    def _tile(self, logits: torch.Tensor, rows: _Rows, start: int) -> None:
        if self.is_compiled and not self.smoothing:
            own = slice(start, start + len(logits))
            factor = None if rows.factor is None else rows.factor[own]
            rows.picked[own] = run_tile(logits, rows.index[own], factor, self.transforms)
            return
        piece = max(1, self.rows // _PIECES)
        for first in range(0, len(logits), piece):
            own = slice(start + first, start + min(first + piece, len(logits)))
            self._piece(logits[first : first + piece], rows, own)

    def whole(self, hidden: Any, weight: Any, bias: Any, target: torch.Tensor) -> torch.Tensor:
        self.on_use(Use.WHOLE)
        logits = whole_logits(self.transforms, hidden, weight, bias).to(self._dtype(hidden.dtype))
        return F.cross_entropy(
            logits,
            target,
            None if self.class_weights is None else self.class_weights.to(logits.dtype),
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.smoothing,
        )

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
        gradients = TiledGradients(hidden, weight, bias, wanted if upstream is not None else (False,) * 3)
        terms = _Rows(self, target, upstream, self._dtype(hidden.dtype))
        for start in range(0, len(hidden), self.rows):
            rows = slice(start, start + self.rows)
            logits = F.linear(hidden[rows], weight, bias)
            self._tile(logits, terms, start)
            gradients.add(rows, logits)
            del logits
        return terms.losses(self.smoothing / len(weight)), gradients.result()


class ProjectedLoss(torch.autograd.Function):
    """The forward pass also makes the gradients, so that the projection is computed once.

    The backward pass then only scales them. That fails with reduction="none", where each row has its own upstream
    gradient, and in fp16, which would underflow before a GradScaler's factor arrives. There it projects again.
    """

    @staticmethod
    def forward(ctx: Any, loss: Loss, needs_gradients: bool, *operands: Any) -> torch.Tensor:
        hidden, target = operands[0], operands[3]
        ctx.loss, ctx.gradients, ctx.line = loss, None, script_line()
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
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if ctx.loss.writes.saw_write():
            # The real backward pass would mix the old logits with the new operands, which no sweep can repeat.
            with placed_at(ctx.line):
                ctx.loss.on_use(Use.TOO_LATE)
        if torch.is_grad_enabled():  # create_graph needs gradients that are differentiable, and the sweep's are not
            return None, None, *gradients_of(ctx.loss.whole, ctx.saved_tensors, ctx.needs_input_grad[2:], upstream)
        gradients, ctx.gradients = ctx.gradients, None
        with unobserved():
            if gradients is None:
                operands = ctx.saved_tensors
                rows = (upstream / ctx.divisor).expand(len(operands[0]))
                gradients = ctx.loss.sweep(operands, rows, ctx.needs_input_grad[2:])[1]
            else:
                gradients = [None if each is None else scale_in_place(each, upstream) for each in gradients]
        return None, None, *gradients, None
