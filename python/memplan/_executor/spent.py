"""What `.grad` holds once the backward pass has applied the gradient and freed it."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from memplan._base.errors import Unsupported
from memplan._executor.script_line import refusal
from memplan._torch.internals import no_torch_function, set_data, tree_map_only, wrapper

_aten = torch.ops.aten


@dataclasses.dataclass
class Contents:
    """Shared by a spent gradient and its aliases."""

    can_be_zeroed: bool = False  # not before step(), which would then have to apply the zeros
    is_known: bool = False  # once the script has zeroed or replaced it
    values: torch.Tensor | None = None  # zeros take no memory until they are used


def gradient_is_gone(use: str) -> Unsupported:
    return refusal(
        f"{use} needs a gradient that the plan applied and freed during the backward pass. The traced steps had one "
        "backward(), step() and zero_grad() each, and no other use of gradients: plan again with enough --steps to "
        "include this"
    )


class Spent(torch.Tensor):
    """After step() it can be zeroed, and then acts as zeros. Any use of the freed values is an error."""

    contents: Contents
    __torch_function__ = no_torch_function

    @staticmethod
    def of(like: torch.Tensor, contents: Contents | None = None, device: torch.device | None = None) -> Spent:
        spent: Spent = wrapper(Spent, like, device or like.device)
        spent.contents = contents or Contents()
        return spent

    def _values_for(self, use: str) -> torch.Tensor:
        if not self.contents.is_known:
            raise gradient_is_gone(use)
        if self.contents.values is None:
            self.contents.values = torch.zeros_like(self._on_meta(), device=self.device)
        return self.contents.values

    def _on_meta(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")

    def give_up(self) -> torch.Tensor:
        """The ordinary tensor that takes its place. It cannot be used afterwards."""
        values = self._values_for("step()")
        self.contents.can_be_zeroed, self.contents.is_known, self.contents.values = False, False, None
        return values

    def _zero(self) -> None:
        if not self.contents.can_be_zeroed:
            raise refusal(
                "a gradient is zeroed, but the plan has applied it during the backward pass already, because every "
                "traced backward() was followed by step(): plan again with enough --steps to include this"
            )
        self.contents.is_known = True
        if self.contents.values is not None:
            self.contents.values.zero_()

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if isinstance(value, Spent):
            set_data(self, value)
            self.contents = value.contents
        elif self.contents.can_be_zeroed and (value.shape, value.dtype) == (self.shape, self.dtype):
            self.contents = Contents(can_be_zeroed=True, is_known=True, values=value.detach())
        else:
            raise gradient_is_gone("assigning to .data")

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if op is _aten.detach.default:
            return Spent.of(first, first.contents)
        if op is _aten._foreach_zero_.default:
            for each in first:
                each._zero() if isinstance(each, Spent) else each.zero_()
            return None
        if op in (_aten.zero_.default, _aten.fill_.Scalar):
            first._zero()
            if op is _aten.zero_.default:
                return first
        if op is _aten._to_copy.default and first.contents.can_be_zeroed and first.contents.values is None:
            # Module.to() converts the gradients too, whether or not anything reads them again.
            converted = op(first._on_meta(), **kwargs | {"device": torch.device("meta")})
            return Spent.of(converted, dataclasses.replace(first.contents), kwargs.get("device") or first.device)
        args, kwargs = tree_map_only(Spent, lambda spent: spent._values_for(str(op)), (args, kwargs))
        result = op(*args, **kwargs)
        return first if result is args[0] else result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "Spent()"
