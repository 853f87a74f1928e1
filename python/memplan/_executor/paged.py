"""Tensors that live on the host, and come to the device for each op that uses them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from memplan._executor.activations import announce_write
from memplan._executor.homes import DeviceHome, Home, LooseHome
from memplan._executor.link import Host, Link
from memplan._executor.script_line import refusal
from memplan._native import _tracer
from memplan._torch.internals import (
    allow_foreach,
    become,
    handle_of,
    handles_of,
    is_dense,
    is_view,
    no_torch_function,
    storage_id,
    unobserved,
    view_of,
    wrapper,
    written_tensors,
)


@dataclasses.dataclass(eq=False)
class Place:
    """A range of a home's bytes. A tensor and its aliases share it, as ordinary tensors share a storage."""

    home: Home
    offset: int
    size: int
    views: weakref.WeakValueDictionary[int, Paged] = dataclasses.field(default_factory=weakref.WeakValueDictionary)
    writes: int = 0
    refuse: Callable[[str], None] | None = None  # raises, for as long as the script must not use the values
    source: _tracer.Watch | None = None  # on the tensor that was last assigned to `.data`
    storage: torch.UntypedStorage | None = None  # its bytes on the host, once a serializer has asked for them

    @staticmethod
    def loose(link: Link, host: Host) -> Place:
        return Place(LooseHome(link, host), 0, host.size)

    def move(self, home: Home, offset: int = 0) -> None:
        """The caller has copied the bytes there."""
        self.home, self.offset, self.storage = home, offset, None

    def begin_write(self, writer: str) -> None:
        """Call it before visiting any home, since a visit may hold up the update that this waits for."""
        announce_write(self.views.values(), writer)
        self.writes += 1
        self.home.wait_to_write()

    def check(self, use: str) -> None:
        if self.refuse:
            self.refuse(use)

    def bytes_on_host(self) -> torch.Tensor:
        return view_of(self.home.on_host().untyped_storage(), torch.uint8, self.offset, [self.size], [1])

    def copy(self) -> Place:
        link = self.home.link
        with unobserved():
            copy = Place.loose(link, link.host(self.size, pinned=False))
            link.fill(copy.bytes_on_host(), self.bytes_on_host())
        return copy

    def hand_views_to(self, other: Place, but: Paged | None = None) -> None:
        for key, view in list(self.views.items()):
            if view is not but:
                view.place = other
                other.views[key] = self.views.pop(key)


class Paged(torch.Tensor):
    """Its views are paged too, so what autograd saves of a weight holds no device memory."""

    place: Place
    # Serializers find tied tensors by their addresses, so those in a state_dict give their address on the host.
    # The others give none, since a kernel would take it for one on the device.
    has_address = False
    plain_kind: ClassVar[type[torch.Tensor]] = torch.nn.Parameter  # of a weight, once it is back on the device
    __torch_function__ = no_torch_function

    @staticmethod
    def make(place: Place, like: torch.Tensor, has_address: bool = False) -> Paged:
        paged: Paged = wrapper(Paged, like, place.home.link.device)
        paged.place, place.views[id(paged)] = place, paged
        if has_address:
            paged.has_address = True
        return paged

    @staticmethod
    def over(place: Place, dense: torch.Tensor, has_address: bool = False) -> Paged:
        like = torch.empty_strided(dense.shape, dense.stride(), dtype=dense.dtype, device="meta")
        return Paged.make(place, like, has_address)

    def within(self, buffer: torch.Tensor, offset: int = 0) -> torch.Tensor:
        """This tensor, given a buffer with its home's bytes at `offset`."""
        plain: torch.Tensor = _tracer.lay_over(handle_of(buffer), handle_of(self), offset + self.place.offset)
        return plain

    def on_host(self) -> torch.Tensor:
        return self.within(self.place.home.on_host())

    def to_host(self) -> torch.Tensor:
        self.place.check("a copy to the host")
        return self.place.home.link.copy_on_host(self.on_host())

    def _fills_place(self) -> bool:
        return self.nbytes == self.place.size and is_dense(self)

    def own_host(self) -> Host | None:
        """Its memory, if that holds nothing else, so that one transfer moves exactly this tensor."""
        home = self.place.home
        return home.host if isinstance(home, LooseHome) and self._fills_place() else None

    def bring_back(self) -> torch.Tensor:
        """Moves it to the device for good, and its aliases with it."""
        place = self.place
        with unobserved():
            if not isinstance(place.home, DeviceHome):
                whole = torch.empty(place.size // self.element_size(), dtype=self.dtype, device="meta")
                values = Paged.make(place, self if self._fills_place() else whole).clone()
                place.move(DeviceHome(place.home.link, values))
            return self.on_host()

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """Torch's own setter would take the new shape and dtype, and keep the old bytes."""
        is_alike = (value.dtype, value.shape, value.device) == (self.dtype, self.shape, self.device)
        is_own = isinstance(value, Paged) and value.place is self.place
        if is_alike and is_own and (value.stride(), value.storage_offset()) == (self.stride(), self.storage_offset()):
            return
        self.place.check("assigning to .data")
        is_placed = isinstance(value, Paged) and not isinstance(value.place.home, LooseHome | DeviceHome)
        if isinstance(self, torch.nn.Parameter) and isinstance(self.place.home, LooseHome | DeviceHome):
            if not is_placed:
                # The model is still being built. Its weights get their places at its first call.
                turn_into(self, value.bring_back() if isinstance(value, Paged) else value.data)
                return
        elif is_alike and self._fills_place() and not is_placed:
            self._replace_values(value.detach())
            return
        raise refusal(
            "the plan keeps this tensor on the host, so its .data can be replaced only by one of the same shape and "
            "dtype that is no view of a weight: use clone() and copy_(), or remove the plan first"
        )

    def _replace_values(self, value: torch.Tensor) -> None:
        """The tensor has to stay in its place, so its old aliases move out, and the new values are copied in."""
        place = self.place
        if any(view is not self for view in place.views.values()):
            place.hand_views_to(place.copy(), but=self)
        if place.source:
            place.source.close()
        self.data.copy_(value)
        if not isinstance(value, Paged):
            place.source = _watch_source(place, value)
        elif value.own_host() and value.stride() == self.stride():
            value.place.hand_views_to(place)

    def untyped_storage(self) -> torch.UntypedStorage:
        if not self.has_address:
            return super().untyped_storage()
        place = self.place
        place.check("untyped_storage()")
        whole = place.home.on_host().untyped_storage()
        place.home.forget_copy()
        if place.storage is None:
            place.storage = whole[place.offset : place.offset + place.size]
        return place.storage

    def data_ptr(self) -> int:
        if not self.has_address:
            return super().data_ptr()
        return self.untyped_storage().data_ptr() + int(self.storage_offset()) * self.element_size()

    def __reduce_ex__(self, protocol: Any) -> Any:
        copy = self.to_host()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return (torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """A copy of a model is under no plan, and needs ordinary weights. A snapshot can stay on the host."""
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(self.detach().clone(), self.requires_grad)
        self.place.check("deepcopy()")
        if id(self.place) not in memo:
            memo[id(self.place)] = self.place.copy()
        return Paged.make(memo[id(self.place)], self, has_address=True).requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Paged({self.to_host()})"

    def tolist(self) -> Any:
        return self.to_host().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A copy. It is read-only, since a write to it would not reach the tensor."""
        array = self.to_host().numpy(force=force)
        array.flags.writeable = False
        return array

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if is_view(op) and isinstance(source := args[0], Paged):
            views = op(_tracer.lay_over_meta(source.place.size, handle_of(source)), *args[1:], **kwargs)
            return _converted(views, torch.Tensor, lambda view: Paged.make(source.place, view, source.has_address))
        if op is _TO_COPY and kwargs.get("device") == _CPU != args[0].device:
            args[0].place.check(str(op))
            return op(args[0].on_host(), **kwargs)
        reshapes, is_foreach = _traits_of(op)
        if reshapes:
            raise refusal(f"{op} cannot reshape a tensor that the plan keeps on the host: use the out-of-place op")
        if is_foreach and len(args[0]) > 1:
            return _one_at_a_time(op, args, kwargs)
        return _on_device(op, args, kwargs)


_CPU = torch.device("cpu")
_TO_COPY = torch.ops.aten._to_copy.default
allow_foreach(Paged)


@functools.cache
def _traits_of(op: Any) -> tuple[bool, bool]:
    return torch.Tag.inplace_view in op.tags, "_foreach_" in op.name()


def _converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """An op's arguments or results, with each of that kind converted. A pytree would take longer than the op."""
    if isinstance(value, kind):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)([_converted(each, kind, convert) for each in value])
    return value


def _convert(weight: Paged, *args: Any, **kwargs: Any) -> Paged:
    """A quantised weight's own to() would make another such weight over this one's memory."""
    sample = torch.empty(0, dtype=weight.dtype, device=weight.device)
    if sample.to(*args, **kwargs) is not sample:
        raise refusal("the plan keeps this quantised weight on the host: remove the plan before converting it")
    return weight


@functools.cache
def _paged_kind(plain: type[torch.Tensor]) -> type[Paged]:
    """Libraries know a quantised weight by its class, or by that class's name, so it keeps both."""
    if plain is torch.nn.Parameter:
        return Paged
    return type(plain.__name__, (Paged, plain), {"plain_kind": plain, "to": _convert})


def turn_into(parameter: torch.Tensor, other: torch.Tensor) -> None:
    """Pages a weight out or in, in place. `other` is used up."""
    plain = parameter.plain_kind if isinstance(parameter, Paged) else type(parameter)
    become(parameter, other, _paged_kind(plain) if isinstance(other, Paged) else plain)


def _watch_source(place: Place, source: torch.Tensor) -> _tracer.Watch:
    """After `x.data = source`, torch gives the two one memory. Here they are copies, so neither may change alone."""
    assigned, writes = weakref.ref(place), place.writes

    def on_use(_: int, op: str, is_write: bool) -> None:
        if (place := assigned()) and (is_write or place.writes != writes):
            raise refusal(
                f"{op} uses a tensor that was assigned to the .data of one that the plan keeps on the host, where the "
                "two cannot share memory: assign a clone(), or use copy_()"
            )

    watch = _tracer.Watch(on_use)
    watch.add(handles_of([source])[0], 0, reads=True)
    watch.arm()
    weakref.finalize(source.untyped_storage(), watch.close)
    return watch


def _one_at_a_time(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    count = len(args[0])
    results = [
        op(*([each[i]] if isinstance(each, list | tuple) and len(each) == count else each for each in args), **kwargs)
        for i in range(count)
    ]
    return None if results[0] is None else [result[0] for result in results]


def _on_device(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written = written_tensors(op, args, kwargs)
    modified = set()
    for tensor in written:
        if isinstance(tensor, Paged):
            modified.add(id(tensor.place.home))
            tensor.place.begin_write(op.name())
    buffers: dict[int, tuple[torch.Tensor, int]] = {}
    originals: dict[int, Paged] = {}
    with contextlib.ExitStack() as visits:

        def bring(paged: Paged) -> torch.Tensor:
            home = paged.place.home
            if paged.place.refuse and not op.name().endswith("_like"):
                paged.place.refuse(str(op))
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

        args = _converted(args, Paged, bring)
        kwargs = {name: _converted(value, Paged, bring) for name, value in kwargs.items()}
        return _converted(op(*args, **kwargs), torch.Tensor, detach_from_slot)
