"""A tensor's contents between the forward and the backward pass: kept, offloaded, or made again."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from memplan._executor.link import Host, Link, Span, Transfer
from memplan._executor.tape import Call, Value, facts_of
from memplan._executor.torch_internals import alias, tensors_in, unobserved, version, view_of

_MODIFIED = "a tensor that the backward pass needs has been modified by an inplace operation"


def copy_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return view_of(storage, torch.uint8, 0, [storage.nbytes()], [1]).clone()


class Kept:
    """A tensor as it is. Under saved-tensor hooks, autograd leaves the check for writes to us."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor: torch.Tensor | None = alias(tensor)
        self.version = 0 if tensor.is_inference() else version(tensor)

    def is_intact(self) -> bool:
        return self.tensor is None or self.tensor.is_inference() or version(self.tensor) == self.version

    def get(self) -> torch.Tensor:
        if not self.is_intact():
            raise RuntimeError(_MODIFIED)
        assert self.tensor is not None
        return self.tensor


class Held(Kept):
    """A whole storage, which all its views share, and which can leave the device."""

    def __init__(self, tensor: torch.Tensor, link: Link) -> None:
        super().__init__(tensor)
        self._link = link
        self._host: Host | None = None
        self._transfer: Transfer | None = None
        self._fetched_on: int | None = None
        self._was_modified = False

    def preserve(self) -> None:
        """The original is about to be overwritten."""
        if self.tensor is not None and self._fetched_on is None:
            self.tensor, self.version = copy_of(self.get().untyped_storage()), 0
            if self._transfer:
                self._transfer.finish()

    def send(self, streams: Iterable[int]) -> Transfer:
        assert self.tensor is not None
        span = Span.of(self.tensor.untyped_storage())
        self._host = self._link.host(span.size)
        self._transfer = self._link.send(span, self._host, streams)
        return self._transfer

    def release(self) -> None:
        self._was_modified = not self.is_intact()
        self.tensor = self._transfer = None

    def prefetch(self) -> None:
        if self.tensor is None:
            assert self._host
            self.tensor, self.version = torch.empty(self._host.size, dtype=torch.uint8, device=self._link.device), 0
            self._transfer = self._link.fetch(self._host, Span.of(self.tensor))
            self._host, self._fetched_on = None, self._link.current()

    def storage(self) -> torch.UntypedStorage:
        if self._was_modified:
            raise RuntimeError(_MODIFIED)
        self.prefetch()
        tensor = self.get()
        if self._transfer and self._fetched_on is not None:
            self._transfer.finish()
            if self._link.current() != self._fetched_on:
                self._link.wait(self._transfer.done)
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tensor.untyped_storage()


class View:
    """A tensor, as a value and a geometry."""

    __slots__ = ("geometry", "value")

    def __init__(self, value: Value, tensor: torch.Tensor) -> None:
        self.value = value
        self.geometry = tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()

    def get(self) -> torch.Tensor:
        # Not by recursion: a chain may be longer than Python's stack.
        pending = [self.value]
        while pending:
            recipe = pending[-1].recipe
            if recipe is None:
                pending.pop()
            elif missing := [view.value for view in recipe.views if view.value.recipe]:
                pending += missing
                del missing
            else:
                recipe.run()
        del recipe
        return view_of(self.value.held.storage(), *self.geometry)


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class Recipe:
    """One op, ready to run again. Once it has, its results let go of it, and so of its inputs."""

    def __init__(self, call: Call, stand_ins: list[View | Kept], link: Link) -> None:
        self._op, self._link, self._overwrites = call.op, link, call.target is not None
        self.views = [each for each in stand_ins if isinstance(each, View)]
        self._stand_ins = stand_ins
        numbers = iter(range(len(stand_ins)))

        self._args = _blanked(call.args, numbers)
        self._kwargs = {name: _blanked(value, numbers) for name, value in call.kwargs.items()}
        self._random_state = _generator(link.device).get_state() if facts_of(call.op).is_random else None
        self.outputs: list[tuple[int, weakref.ref[Value]]] = []

    @contextlib.contextmanager
    def _same_draws(self) -> Iterator[None]:
        if self._random_state is None:
            yield
            return
        generator = _generator(self._link.device)
        now = generator.get_state()
        generator.set_state(self._random_state)
        try:
            yield
        finally:
            generator.set_state(now)

    def run(self) -> None:
        tensors = [each.get() for each in self._stand_ins]
        with unobserved(), self._same_draws():
            if self._overwrites:
                target = tensors[0]
                copy = copy_of(target.untyped_storage()).untyped_storage()
                tensors[0] = view_of(copy, target.dtype, int(target.storage_offset()), target.shape, target.stride())
            kwargs = {name: _filled(value, tensors) for name, value in self._kwargs.items()}
            result = self._op(*_filled(self._args, tensors), **kwargs)
        results = tensors_in(result if isinstance(result, list | tuple) else [result])
        for index, reference in self.outputs:
            if (value := reference()) is not None and value.recipe is self:
                value.held, value.recipe = Held(results[index], self._link), None


class _Slot:
    def __init__(self, number: int) -> None:
        self.number = number


def _blanked(value: Any, numbers: Iterator[int]) -> Any:
    if isinstance(value, list | tuple):
        return [_blanked(item, numbers) for item in value]
    return _Slot(next(numbers)) if isinstance(value, torch.Tensor) else value


def _filled(value: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_filled(item, tensors) for item in value]
    return tensors[value.number] if isinstance(value, _Slot) else value
