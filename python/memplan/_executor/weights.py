"""Weights that live on the host, packed into the chunks of a chunk store."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from memplan._base.errors import BadInput, OutOfMemory
from memplan._executor.homes import Home, LooseHome
from memplan._executor.link import Host, Link, Span
from memplan._executor.ownership import owns_its_memory
from memplan._executor.paged import Paged, Place, turn_into
from memplan._executor.script_line import warn
from memplan._formats.plan import CHUNK_ALIGNMENT
from memplan._torch.internals import unobserved

_LONGEST_ORDER = 20_000


def page_out(parameter: torch.Tensor, link: Link) -> None:
    """Moves it to unpinned host memory of its own."""
    with unobserved():
        host = link.host(parameter.nbytes, pinned=False)
        link.send(Span.of(parameter), host).finish()
        turn_into(parameter, Paged.over(Place.loose(link, host), parameter))


def page_in(parameter: torch.Tensor) -> None:
    if isinstance(parameter, Paged):
        with unobserved():
            turn_into(parameter, parameter.bring_back())


def unshared(weights: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """Those that can move to the host. The others stay, which takes memory that the plan did not count on."""
    if shared := [name for name, weight in weights.items() if not owns_its_memory(weight)]:
        others = f" and {len(shared) - 1} more" if len(shared) > 1 else ""
        warn(
            f"the plan leaves {shared[0]}{others} on the GPU, because another tensor shares the memory. Take aliases "
            "such as .data or state_dict() after the plan is applied, or clone them"
        )
    return [weight for name, weight in weights.items() if name not in shared]


def export_paged(_: object, state: MutableMapping[str, Any], *__: object) -> None:
    """A state_dict hook. Its paged entries still alias the weights, and serializers can see which are tied."""
    exported: dict[object, Paged] = {}
    for key, value in state.items():
        if isinstance(value, Paged) and not isinstance(value, torch.nn.Parameter):
            value.has_address = True
            # Pickle stores tied weights once only if they are one object.
            state[key] = exported.setdefault((value.place, value.storage_offset(), value.shape, value.stride()), value)


class ChunkHome(Home):
    def __init__(self, pager: Pager, number: int) -> None:
        super().__init__(pager.link)
        self._pager, self._number = pager, number
        # The CPU may update a chunk's trained weights while the backward pass still uses its frozen ones.
        self._in_use = threading.RLock()

    @contextlib.contextmanager
    def on_device(self, modifies: bool) -> Iterator[tuple[torch.Tensor, int]]:
        pager, stream = self._pager, self.link.stream(self.link.current())
        self.wait_for_update()
        with self._in_use:
            try:
                offset = pager.store._acquire_offset(self._number, stream)
            except OutOfMemory:
                # One op uses more chunks than there are slots.
                with LooseHome(self.link, self._host()).on_device(modifies) as visit:
                    yield visit
                return
            pager.note_use(self._number)
            try:
                self.link.wait_for_slot(stream)
                yield pager.slots, offset
            finally:
                pager.store.release(self._number, stream, modifies)

    def _host(self) -> Host:
        return Host(self._pager.store.on_host(self._number), self._pager.chunk_bytes)

    def on_host(self) -> torch.Tensor:
        self.wait_for_update()
        with self._in_use:
            return self._host().tensor()

    def forget_copy(self) -> None:
        with self._in_use:
            self._pager.store.evict(self._number)


class Pager:
    def __init__(self, link: Link, chunk_bytes: int, chunks: int, slots: int, prefetch: int) -> None:
        self.link, self.chunk_bytes, self._prefetch = link, chunk_bytes, prefetch
        self.slots = torch.empty(min(slots, chunks) * chunk_bytes, dtype=torch.uint8, device=link.device)
        link.synchronize()
        if link.device.type == "cuda":
            torch.cuda.synchronize(link.device)
        self.store = link.chunk_store(chunk_bytes, chunks, self.slots)
        self._filled = 0
        self._used = [*range(chunks), *range(chunks - 2, 0, -1)]
        self._order: list[int] = []
        self.end_step()

    def __del__(self) -> None:
        # The store goes first. It waits for any prefetch, which would otherwise write to slots that are freed.
        vars(self).pop("store", None)

    def fill(self, parameters: Sequence[torch.Tensor]) -> None:
        home, offset = ChunkHome(self, self._filled), 0
        self._filled += 1
        for parameter in parameters:
            if offset + parameter.nbytes > self.chunk_bytes:
                raise BadInput("a chunk of the plan does not hold its parameters")
            with unobserved():
                paged = Paged.over(Place(home, offset, parameter.nbytes), parameter)
                if isinstance(parameter, Paged):
                    self.link.fill(paged.on_host(), parameter.on_host())
                    parameter.place.move(home, offset)
                else:
                    self.link.fill(paged.on_host(), parameter)
                    turn_into(parameter, paged)
            offset += -(-parameter.nbytes // CHUNK_ALIGNMENT) * CHUNK_ALIGNMENT

    def note_use(self, chunk: int) -> None:
        if self._used[-1:] != [chunk] and len(self._used) < _LONGEST_ORDER:
            self._used.append(chunk)

    def end_step(self) -> None:
        """Prefetching assumes that the next step uses the chunks in the order in which this one did."""
        used, self._used = self._used, []
        if len(used) > 1 and used[0] == used[-1]:
            used.pop()
        if used and used != self._order:
            self.store.set_order(used, self._prefetch)
            self._order = used
