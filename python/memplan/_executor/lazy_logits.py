"""Logits that are not computed unless something other than a cross entropy reads them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from memplan._base.errors import Unsupported
from memplan._executor.projection import Projection, Use
from memplan._executor.tiled_loss import Loss, ProjectedLoss, Transform, dtype_after, gradients_of, whole_logits
from memplan._torch.internals import as_plain_tensors, tree_map_only, wrapper

_METADATA = {
    "shape",
    "dtype",
    "device",
    "ndim",
    "is_cuda",
    "is_cpu",
    "is_meta",
    "layout",
    "is_sparse",
    "is_nested",
    "size",
    "dim",
    "numel",
    "__len__",
    "is_floating_point",
    "element_size",
    "requires_grad",
    "grad_fn",
}
_RESHAPES = {"view", "reshape", "flatten", "contiguous"}
_CASTS = {"float", "bfloat16", "half", "double", "to", "type_as"}
_SCALINGS = {
    "mul": "mul",
    "__mul__": "mul",
    "__rmul__": "mul",
    "div": "div",
    "true_divide": "div",
    "__truediv__": "div",
}
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


class _Pending(torch.autograd.Function):
    """Gives lazy logits their place in the graph. A custom Function takes its inputs' places without asking them."""

    @staticmethod
    def forward(ctx: Any, lazy: Callable[[], LazyLogits], *operands: Any) -> LazyLogits:
        logits = lazy()
        # Not save_for_backward: a checkpoint counts what is saved, and the tape names it by its number.
        ctx.operands, ctx.projection, ctx.values = operands, logits.projection, logits.values_from
        return logits

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Other weights may have been updated in this backward pass, but these wait for their gradients.
        ctx.projection.on_use(Use.WHOLE if ctx.projection.is_unwritten() else Use.TOO_LATE)
        return None, *gradients_of(ctx.values, ctx.operands, ctx.needs_input_grad[1:], upstream)


class _Computed(torch.autograd.Function):
    """The values, in the place of the lazy logits, whichever Function gave them that."""

    @staticmethod
    def forward(ctx: Any, lazy: LazyLogits) -> torch.Tensor:
        # A Function's result cannot be written to if it counts as a view.
        return lazy.values_from(lazy.hidden, lazy.projection.weight, lazy.projection.bias).data

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> torch.Tensor:
        return upstream


def _values(transforms: tuple[Transform, ...], classes_second: bool, *operands: Any) -> torch.Tensor:
    logits = whole_logits(transforms, *operands)
    return logits.transpose(1, -1) if classes_second else logits


class LazyLogits(torch.Tensor):
    """Ops on rows go to the hidden states, and pointwise ones are noted."""

    projection: Projection
    hidden: torch.Tensor
    transforms: tuple[Transform, ...]
    classes_second: bool  # as cross_entropy wants them for more than two dimensions
    values_from: Callable[..., torch.Tensor]  # the hidden states, the weight and the bias
    computed: torch.Tensor | None
    own_node: object = None

    @staticmethod
    def make(
        projection: Projection,
        hidden: torch.Tensor,
        transforms: tuple[Transform, ...] = (),
        classes_second: bool = False,
    ) -> LazyLogits:
        def unlinked() -> LazyLogits:
            dtype = dtype_after(transforms, hidden.dtype)
            like = torch.empty(*hidden.shape[:-1], len(projection.weight), dtype=dtype, device="meta")
            lazy: LazyLogits = wrapper(LazyLogits, like.transpose(1, -1) if classes_second else like, hidden.device)
            lazy.projection, lazy.hidden, lazy.computed = projection, hidden, None
            lazy.transforms, lazy.classes_second = transforms, classes_second
            lazy.values_from = functools.partial(_values, transforms, classes_second)
            return lazy

        if not projection.needs_gradients:
            return unlinked()
        lazy: LazyLogits = _Pending.apply(unlinked, hidden, projection.weight, projection.bias)
        lazy.own_node = lazy.grad_fn
        return lazy

    def compute(self) -> torch.Tensor:
        if self.computed is None:
            self.projection.on_use(Use.WHOLE if self.projection.is_current() else Use.TOO_LATE)
            with torch.enable_grad():
                self.computed = _Computed.apply(self)
        return self.computed

    def _can_wait(self) -> bool:
        """Once a custom Function has returned these logits, their gradient has to pass through it."""
        return self.computed is None and self.grad_fn is self.own_node

    def _with_hidden(self, hidden: torch.Tensor) -> LazyLogits:
        return LazyLogits.make(self.projection, hidden, self.transforms)

    def _then(self, *transform: Any) -> LazyLogits:
        return LazyLogits.make(self.projection, self.hidden, (*self.transforms, transform), self.classes_second)

    def _cast(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> LazyLogits | None:
        result = function(torch.empty(0, dtype=self.dtype, device=self.device), *args, **kwargs)
        if result.device != self.device or not result.is_floating_point():
            return None
        return self if result.dtype == self.dtype else self._then("to", result.dtype)

    def _deferred(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> LazyLogits | None:
        if name in _CASTS:
            return self._cast(function, args, kwargs)
        if name in _SCALINGS and not kwargs and type(args[0]) in (int, float) and args[0] != 0:
            return self._then(_SCALINGS[name], args[0])
        if name == "tanh" and not kwargs:
            return self._then("tanh", None)
        if self.classes_second:
            return self if name == "contiguous" else None
        if name in _RESHAPES:
            shape = function(torch.empty(self.shape, device="meta"), *args, **kwargs)
            keeps_rows = (
                shape.dim() > 0 and shape.shape[-1] == self.shape[-1] and shape.dtype == torch.get_default_dtype()
            )
            return (
                self._with_hidden(self.hidden.reshape(*shape.shape[:-1], self.hidden.shape[-1])) if keeps_rows else None
            )
        if name == "__getitem__" and _spares_last_dimension(args[0], self.dim()):
            return self._with_hidden(self.hidden[args[0]])
        if name in ("transpose", "permute") and self.dim() == 3:
            swapped = function(torch.empty(2, 3, 4, device="meta"), *args, **kwargs).shape == (2, 4, 3)
            return LazyLogits.make(self.projection, self.hidden, self.transforms, True) if swapped else None
        return None

    def _cross_entropy(self, given: dict[str, Any]) -> torch.Tensor | None:
        target, weights, projection = given["target"], given["weight"], self.projection
        is_usual = (
            given["size_average"] is None and given["reduce"] is None and given["reduction"] in ("mean", "sum", "none")
        )
        fits = (
            (self.dim() == 2 or self.classes_second) and target.shape == self.hidden.shape[:-1] and target.numel() > 0
        )
        if not (is_usual and fits and target.dtype == torch.long and projection.is_current()):
            return None
        projection.on_use(Use.CHUNKED)
        loss = Loss(
            projection.rows,
            self.transforms,
            weights,
            given["ignore_index"],
            given["reduction"],
            given["label_smoothing"],
            projection.on_use,
        )
        operands = self.hidden.flatten(0, -2), projection.weight, projection.bias, target.flatten()
        with torch.set_grad_enabled(projection.needs_gradients and torch.is_grad_enabled()):
            result: torch.Tensor = ProjectedLoss.apply(loss, torch.is_grad_enabled(), *operands)
        result = result if torch.is_autocast_enabled(self.device.type) else result.to(self.dtype)
        return result.view(target.shape) if given["reduction"] == "none" else result

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__":
            name = function.__self__.__name__  # type: ignore[attr-defined]
        first = args[0] if args else kwargs.get("input")
        if isinstance(first, LazyLogits):
            if name in _METADATA:
                with as_plain_tensors():
                    return function(*args, **kwargs)
            result = None
            if first._can_wait() and function is F.cross_entropy:
                given = _CROSS_ENTROPY.bind(*args, **kwargs)
                given.apply_defaults()
                result = first._cross_entropy(given.arguments)
            elif first._can_wait() and args and torch.is_grad_enabled() >= first.projection.needs_gradients:
                result = first._deferred(name, function, args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = tree_map_only(LazyLogits, LazyLogits.compute, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unsupported(
            f"the plan skips the logits, and {op} reached them from outside Python: plan again with --exact"
        )


def _spares_last_dimension(index: Any, rank: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is Ellipsis or isinstance(part, slice | int | torch.Tensor) for part in parts):
        return False
    if isinstance(parts[-1], slice) and parts[-1] == slice(None):
        return True
    used = sum(part.dim() if isinstance(part, torch.Tensor) and part.dtype == torch.bool else 1 for part in parts)
    return used < rank and not any(part is Ellipsis for part in parts)
