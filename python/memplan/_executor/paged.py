"""Tensors that live on the host, and come to the device for each op that uses them."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import torch

from memplan._base.errors import Unsupported
from memplan._executor.link import Host, Link, Span
from memplan._torch.internals import (
    allow_foreach,
    become,
    is_view,
    no_torch_function,
    storage_id,
    tree_map_only,
    view_of,
    wrapper,
    written_tensors,
)


class Home(abc.ABC):
    """Where a paged tensor's bytes live."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.update: Future[Any] | None = None  # on the CPU, which every use waits for

    def _wait_for_update(self) -> None:
        if self.update:
            self.update.result()

    @abc.abstractmethod
    def on_device(self, modifies: bool) -> contextlib.AbstractContextManager[tuple[torch.Tensor, int]]:
        """A buffer, and the offset in it of the home's bytes."""

    @abc.abstractmethod
    def on_host(self) -> torch.Tensor:
        """The bytes, which are current until the next use on the device."""


class LooseHome(Home):
    """Memory of its own, which is copied in, and back out, around each use."""

    def __init__(self, link: Link, host: Host) -> None:
        super().__init__(link)
        self._host = host

    @contextlib.contextmanager
    def on_device(self, modifies: bool) -> Iterator[tuple[torch.Tensor, int]]:
        self._wait_for_update()
        buffer = torch.empty(self._host.size, dtype=torch.uint8, device=self.link.device)
        self.link.fetch(self._host, Span.of(buffer)).finish()
        yield buffer, 0
        if modifies:
            self.link.send(Span.of(buffer), self._host).finish()

    def on_host(self) -> torch.Tensor:
        self._wait_for_update()
        return self._host.tensor()


@dataclasses.dataclass
class Place:
    """Shared by a tensor and its views."""

    home: Home
    offset: int
    size: int
    views: weakref.WeakValueDictionary[int, Paged] = dataclasses.field(default_factory=weakref.WeakValueDictionary)


class Paged(torch.Tensor):
    """Its views are paged too, so what autograd saves of a weight holds no device memory."""

    place: Place
    __torch_function__ = no_torch_function

    @staticmethod
    def make(place: Place, like: torch.Tensor) -> Paged:
        paged: Paged = wrapper(Paged, like, place.home.link.device)
        paged.place, place.views[id(paged)] = place, paged
        return paged

    @staticmethod
    def over(place: Place, dense: torch.Tensor) -> Paged:
        return Paged.make(place, torch.empty_strided(dense.shape, dense.stride(), dtype=dense.dtype, device="meta"))

    def within(self, buffer: torch.Tensor, offset: int = 0) -> torch.Tensor:
        """This tensor, given a buffer with its home's bytes at `offset`."""
        start = (offset + self.place.offset) // self.element_size() + int(self.storage_offset())
        return view_of(buffer.untyped_storage(), self.dtype, start, self.shape, self.stride())

    def on_host(self) -> torch.Tensor:
        return self.within(self.place.home.on_host())

    def to_host(self) -> torch.Tensor:
        return self.on_host().clone()

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """Torch's own would take the new shape and dtype, and leave the old bytes."""
        is_alike = (value.dtype, value.shape, value.device) == (self.dtype, self.shape, self.device)
        is_own = isinstance(value, Paged) and value.place is self.place
        if is_alike and is_own and (value.stride(), value.storage_offset()) == (self.stride(), self.storage_offset()):
            return
        if isinstance(self, torch.nn.Parameter) and isinstance(self.place.home, LooseHome):
            # The model is still being built, and its weights are put in their places at its first call.
            become(self, value.detach().clone() if isinstance(value, Paged) else value.data)
        elif is_alike and all(view is self for view in self.place.views.values()):
            self.data.copy_(value.detach())
        else:
            raise Unsupported(
                "the plan keeps this tensor on the host, so its .data can be replaced only by one of the same shape "
                "and dtype, while nothing refers to the old: use clone() and copy_(), or remove the plan first"
            )

    def _as_ordinary(self, copy: torch.Tensor) -> torch.Tensor:
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_ordinary(self.to_host()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, torch.Tensor]) -> torch.Tensor:
        return memo.setdefault(id(self), self._as_ordinary(self.detach().clone()))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Paged({self.to_host()})"

    def tolist(self) -> Any:
        return self.to_host().tolist()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if is_view(op) and isinstance(source := args[0], Paged):
            whole = torch.empty(source.place.size // source.element_size(), dtype=source.dtype, device="meta")
            views = op(whole.as_strided(source.shape, source.stride(), source.storage_offset()), *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, lambda view: Paged.make(source.place, view), views)
        if torch.Tag.inplace_view in op.tags:
            raise Unsupported(f"{op} cannot reshape a tensor that the plan keeps on the host")
        if "_foreach_" in op.name() and len(args[0]) > 1:
            return _one_at_a_time(op, args, kwargs)
        return _on_device(op, args, kwargs)


allow_foreach(Paged)


def _one_at_a_time(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    count = len(args[0])
    results = [
        op(*([each[i]] if isinstance(each, list | tuple) and len(each) == count else each for each in args), **kwargs)
        for i in range(count)
    ]
    return None if results[0] is None else [result[0] for result in results]


def _on_device(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written = written_tensors(op, args, kwargs)
    modified = {id(tensor.place.home) for tensor in written if isinstance(tensor, Paged)}
    buffers: dict[int, tuple[torch.Tensor, int]] = {}
    originals: dict[int, Paged] = {}
    with contextlib.ExitStack() as visits:

        def bring(paged: Paged) -> torch.Tensor:
            home = paged.place.home
            if id(home) not in buffers:
                buffers[id(home)] = visits.enter_context(home.on_device(id(home) in modified))
            plain = paged.within(*buffers[id(home)])
            originals[id(plain)] = paged
            return plain

        def detach_from_slot(result: torch.Tensor) -> torch.Tensor:
            if id(result) in originals and written:
                return originals[id(result)]
            borrowed = any(storage_id(result) == storage_id(buffer) for buffer, _ in buffers.values())
            return result.clone() if borrowed else result

        args, kwargs = tree_map_only(Paged, bring, (args, kwargs))
        return tree_map_only(torch.Tensor, detach_from_slot, op(*args, **kwargs))


class Spent(torch.Tensor):
    """Stands for a gradient that was applied and freed during the backward pass."""

    __torch_function__ = no_torch_function

    @staticmethod
    def of(parameter: torch.Tensor) -> Spent:
        return wrapper(Spent, parameter, parameter.device)  # type: ignore[no-any-return]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unsupported(
            "the plan applies and frees each gradient during the backward pass, because the traced steps did nothing "
            f"else with them, and now {op} uses one: plan again with enough --steps to include this"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "Spent()"
