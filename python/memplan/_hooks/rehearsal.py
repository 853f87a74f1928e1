"""A training step that stands in for the script's own, made from one call of the model."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from memplan._torch.internals import tree_leaves, tree_map_only


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that takes no GPU memory. Integers and booleans keep their values, since masks and lengths matter."""
    return torch.empty_like(tensor, device="meta") if tensor.is_floating_point() else tensor.to("cpu", copy=True)


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value


def inner_optimizer(optimizer: Any) -> Any:
    """The torch optimizer inside Accelerate's or Lightning's wrapper, if it has one."""
    return getattr(optimizer, "optimizer", optimizer)


def size_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    return sum(leaf.numel() for leaf in tree_leaves(([*map(_plain, args)], kwargs)) if isinstance(leaf, torch.Tensor))


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    method: str
    inputs: tuple[Any, Any]
    autocast: torch.dtype | None
    accumulation: int

    @staticmethod
    def of(
        method: str, args: tuple[Any, ...], kwargs: dict[str, Any], autocast: torch.dtype | None, accumulation: int = 1
    ) -> Rehearsal:
        inputs = tree_map_only(torch.Tensor, _stand_in, ([*map(_plain, args)], kwargs))
        return Rehearsal(method, inputs, autocast, accumulation)

    def __call__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        # Two passes show accumulation's peak: from the second on, each starts with the gradients already allocated.
        for _ in range(min(self.accumulation, 2)):
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("cuda", copy=True), self.inputs)
            with torch.autocast("cuda", self.autocast, enabled=self.autocast is not None):
                output = getattr(model, self.method)(*args, **kwargs)
            loss = output["loss"] if isinstance(output, Mapping) and "loss" in output else None
            if loss is None:
                first = next(leaf for leaf in tree_leaves(output) if torch.is_tensor(leaf) and leaf.requires_grad)
                loss = first.float().square().mean()
            del output
            loss.backward()
        if optimizer:
            optimizer.step()
        model.zero_grad()


@contextlib.contextmanager
def unwrapped(model: nn.Module) -> Iterator[None]:
    """Takes Accelerate's mixed-precision forward off the model meanwhile, because that cannot be pickled."""
    names = ("forward", "_original_forward") if "_original_forward" in vars(model) else ()
    wrappers = {name: vars(model).pop(name) for name in names if name in vars(model)}
    try:
        yield
    finally:
        vars(model).update(wrappers)
