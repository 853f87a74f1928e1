"""Keeps, offloads or recomputes each saved tensor, as the plan says. Any choice gives the same gradients."""

from __future__ import annotations

import dataclasses
import re
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from memplan._executor.held import Held, Kept, Recipe, View
from memplan._executor.link import Link, Transfer
from memplan._executor.tape import Call, Tape, Value
from memplan._executor.torch_internals import storage_id, version


class Decisions:
    def __init__(self, recompute: Iterable[str] = (), offload: Iterable[str] = ()) -> None:
        self.recompute, self.offload = frozenset(recompute), frozenset(offload)
        self.ops = self.recompute | {re.split("[.<]", key)[0] for key in self.offload}


class _Offloads:
    """Of one run of a segment. They come back when the backward pass reaches the run after it."""

    def __init__(self, earlier: list[weakref.ref[Held]]) -> None:
        self.own: list[weakref.ref[Held]] = []
        self._earlier: list[weakref.ref[Held]] | None = earlier

    def reach(self) -> None:
        if self._earlier is not None:
            # The latest to be made is the first to be needed.
            for reference in [*self._earlier, *self.own][::-1]:
                if held := reference():
                    held.prefetch()
            self._earlier = None


@dataclasses.dataclass(slots=True)
class _Packed:
    offloads: _Offloads
    source: View | Kept

    def unpack(self) -> torch.Tensor:
        self.offloads.reach()
        return self.source.get()


class PlannedTape(Tape):
    def __init__(self, link: Link, persistent: set[int], plan: Mapping[str, Decisions]) -> None:
        super().__init__(link.device, persistent)
        self._link, self._plan = link, plan
        self._home_stream = link.current()
        self._streams = {self._home_stream}
        self._decisions = Decisions()
        self._offloads = _Offloads([])
        self._holders: dict[int, tuple[Any, int, weakref.ref[Held]]] = {}
        self._kept: dict[int, weakref.ref[Kept]] = {}
        self._leaving: list[tuple[weakref.ref[Held], Transfer]] = []

    def begin_segment(self, name: str) -> None:
        super().begin_segment(name)
        self._decisions = self._plan.get(name, Decisions())
        self.followed = self._decisions.ops
        self._offloads = _Offloads(self._offloads.own)

    def end_segment(self, is_last: bool) -> None:
        """A segment's offloads are copied while the next one runs, and their memory is freed at its end."""
        super().end_segment(is_last)
        self._release()
        self._leaving = [(each, held.send(self._streams)) for each in self._offloads.own if (held := each())]
        if is_last:
            self._release()

    def _release(self) -> None:
        for reference, transfer in self._leaving:
            transfer.finish()
            if held := reference():
                held.release()
        self._leaving = []

    def _is_at_home(self) -> bool:
        self._streams.add(stream := self._link.current())
        return stream == self._home_stream

    def _holder(self, tensor: torch.Tensor) -> Held | None:
        _, held_version, reference = self._holders.get(storage_id(tensor), (None, -1, None))
        return reference() if reference and held_version == version(tensor) else None

    def _stays(self, identity: int) -> bool:
        return identity in self.persistent or (identity in self._kept and self._kept[identity]() is not None)

    def _stand_in(self, tensor: torch.Tensor, value: Value | None, may_recompute: bool = True) -> View | Kept:
        if value is None:
            return Kept(tensor)
        if value.held is None and not (value.recipe and may_recompute):
            value.held, value.recipe = self._holder(tensor), None
            if value.held is None:
                value.held = Held(tensor, self._link)
                self._holders[storage_id(tensor)] = value.guard, version(tensor), weakref.ref(value.held)
                if value.key in self._decisions.offload and not self._stays(storage_id(tensor)):
                    self._offloads.own.append(weakref.ref(value.held))
        return View(value, tensor)

    def pack(self, tensor: torch.Tensor) -> _Packed:
        key, identity = self.next_key("saved"), storage_id(tensor) if tensor.layout is torch.strided else 0
        if identity in self._values or identity in self._holders or key in self._decisions.offload:
            return _Packed(self._offloads, self._stand_in(tensor, self.value_of(tensor, key), self._is_at_home()))
        # Most saved tensors are no concern of the plan's, and the host has little time to spare.
        kept = Kept(tensor)
        # Only the id of a storage that it holds cannot be used again, and a subclass's alias has another storage.
        if type(tensor) is torch.Tensor:
            self._kept[identity] = weakref.ref(kept)
        return _Packed(self._offloads, kept)

    def before_write(self, tensor: torch.Tensor) -> None:
        if held := self._holder(tensor):
            held.preserve()
        self._holders.pop(storage_id(tensor), None)

    def run(self, call: Call) -> Any:
        recipe = None
        wanted = call.key in self._decisions.recompute and call.can_repeat
        if wanted and (call.target is None or call.target.recipe) and self._is_at_home():
            stand_ins = [self._stand_in(tensor, value) for tensor, value in call.inputs]
            if "batch_norm" in call.key:
                # These update their running statistics without saying so.
                stand_ins = [
                    _Copied(tensor) if tensor.dim() == 1 and not tensor.requires_grad else each
                    for (tensor, _), each in zip(call.inputs, stand_ins, strict=True)
                ]
            recipe = Recipe(call, stand_ins, self._link)
        result = call.op(*call.args, **call.kwargs)
        outputs = self.outputs_of(call, result)
        if recipe:
            for index, _, value in outputs:
                value.recipe = recipe
                recipe.outputs.append((index, weakref.ref(value)))
        return result


class _Copied(Kept):
    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor.clone())
