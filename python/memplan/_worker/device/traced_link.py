"""The executor's link under the tracer. It copies identities in the place of bytes.

Host memory is made of virtual tensors that the trace leaves out, so the executor runs the same code as on a real GPU.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import Any

import torch

from memplan._base.errors import OutOfMemory
from memplan._executor.link import Host, Link, Span, Transfer
from memplan._torch.internals import unobserved
from memplan._worker.device.identities import move, off_device
from memplan._worker.device.tensors import forget, label


def _blur(tensor: torch.Tensor) -> None:
    """Marks its bytes as floats whose values are not known."""
    forget(tensor[: len(tensor) // 2 * 2].view(torch.float16) if tensor.dtype == torch.uint8 else tensor)


def _host_bytes(size: int, device: torch.device) -> torch.Tensor:
    with unobserved(), off_device():
        memory = torch.empty(size, dtype=torch.uint8, device=device)
        _blur(memory)
    return memory


class _Updater(Executor):
    """Runs each update at once, and off the device."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        done: Future[Any] = Future()
        with unobserved(), off_device():
            done.set_result(work(*args, **kwargs))
        return done


@dataclasses.dataclass(frozen=True)
class _Slot:
    memory: torch.Tensor
    offset: int


class _ChunkStore:
    """Has the methods of runtime.ChunkStore. A chunk is in a slot only while it is in use."""

    def __init__(self, size: int, chunks: int, slots: torch.Tensor) -> None:
        self._chunks = [_host_bytes(size, slots.device) for _ in range(chunks)]
        with unobserved():
            self._free = [_Slot(each, number * size) for number, each in enumerate(slots.split(size))]
        self._taken: dict[int, _Slot] = {}
        self._users: collections.Counter[int] = collections.Counter()

    def _acquire_offset(self, chunk: int, stream: object) -> int:
        if chunk not in self._taken:
            if not self._free:
                raise OutOfMemory("every slot is in use")
            self._taken[chunk] = self._free.pop()
            move(self._taken[chunk].memory, self._chunks[chunk])
        self._users[chunk] += 1
        return self._taken[chunk].offset

    def release(self, chunk: int, stream: object, modified: bool) -> None:
        if modified:
            move(self._chunks[chunk], self._taken[chunk].memory)
        self._users[chunk] -= 1
        if not self._users[chunk]:
            self._free.append(self._taken.pop(chunk))

    def on_host(self, chunk: int) -> torch.Tensor:
        return self._chunks[chunk]

    def evict(self, chunk: int) -> None:
        """No slot keeps a copy that could go stale."""

    def set_order(self, order: list[int], ahead: int) -> None:
        """Nothing is loaded ahead, since no copy takes time."""


class TracedLink(Link):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def current(self) -> int:
        return 0

    def handle_of(self, stream_id: int) -> int:
        return 0

    def stream(self, handle: int) -> Any:
        return None

    def host(self, size: int, pinned: bool = True) -> Host:
        return Host(_host_bytes(size, self.device), size)

    def send(self, span: Span, host: Host, streams: Iterable[int] | None = None) -> Transfer:
        assert isinstance(span.owner, torch.Tensor)
        move(host.tensor(), span.owner)
        return Transfer(span, None, [])

    def mark(self) -> None:
        pass

    def fetch(self, host: Host, span: Span, streams: Iterable[int] | None = None, after: object = None) -> Transfer:
        assert isinstance(span.owner, torch.Tensor)
        _blur(span.owner)
        move(span.owner, host.tensor())
        return Transfer(span, None, [])

    def wait(self, done: object) -> None:
        pass

    def wait_for_slot(self, stream: object) -> None:
        pass

    def fill(self, on_host: torch.Tensor, source: torch.Tensor) -> None:
        with off_device():
            on_host.copy_(source)

    def copy_on_host(self, source: torch.Tensor) -> torch.Tensor:
        with off_device():
            return source.to(self.device, copy=True)

    def updater(self) -> Executor:
        return _Updater()

    def chunk_store(self, size: int, chunks: int, slots: torch.Tensor) -> Any:
        _blur(slots)
        label("parameters", [(slots, "the plan's slots")])
        return _ChunkStore(size, chunks, slots)

    def synchronize(self) -> None:
        pass

    close = synchronize
