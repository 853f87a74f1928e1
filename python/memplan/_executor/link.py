"""Copies between the device and the host, on streams of their own."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from memplan._native import _runtime as runtime
from memplan._torch.internals import current_stream, stream_with_id


class Span(NamedTuple):
    """Bytes on the device, with what keeps them alive."""

    owner: object
    address: int
    size: int

    @staticmethod
    def of(dense: torch.Tensor | torch.UntypedStorage) -> Span:
        size = dense.nbytes if isinstance(dense, torch.Tensor) else dense.nbytes()
        return Span(dense, dense.data_ptr(), size)


class Host:
    """Bytes on the host. Under the tracer, a virtual tensor stands for them."""

    def __init__(self, array: runtime.DeviceView | torch.Tensor, size: int) -> None:
        self.array, self.size = array, size

    def tensor(self) -> torch.Tensor:
        """Waits for the copies that touch it."""
        if isinstance(self.array, torch.Tensor):
            return self.array
        return torch.from_numpy(np.from_dlpack(self.array))


def _wait_for(done: runtime.Event, streams: list[int]) -> None:
    """With no streams, the calling thread waits."""
    runtime.make_wait(streams, done) if streams else done.synchronize()


class Transfer:
    """A copy on its way. Its device memory stays allocated until the streams that could reuse it wait for the copy.

    That takes the place of record_stream, whose effect on memory depends on timing.
    """

    def __init__(self, span: Span, done: runtime.Event | None, streams: list[int]) -> None:
        self._span: Span | None = span
        self.done, self._streams = done, streams

    def finish(self) -> None:
        if self._span and self.done:
            _wait_for(self.done, self._streams)
        self._span = None

    __del__ = finish


class Link:
    """For a model on the CPU, the emulated device does the copies, and the calling thread stands for a stream."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._is_gpu = device, device.type == "cuda"
        self._place = runtime.Device(f"cuda:{device.index}" if device.type == "cuda" else "emulated")
        self.inward, self.outward = runtime.Stream(self._place), runtime.Stream(self._place)
        self._buffers = runtime.BufferManager(self.outward)
        self._view_of_stream = functools.cache(functools.partial(runtime.Stream.view, device=self._place))
        self._handles: dict[int, int] = {}  # of torch's streams, by their ids

    def current(self) -> int:
        return current_stream(self.device) if self._is_gpu else 0

    def handle_of(self, stream_id: int) -> int:
        if stream_id not in self._handles:
            self._handles[stream_id] = stream_with_id(self.device, stream_id) if self._is_gpu else 0
        return self._handles[stream_id]

    def stream(self, handle: int) -> runtime.Stream:
        return self._view_of_stream(handle)

    def _streams(self, handles: Iterable[int] | None) -> list[int]:
        return [] if not self._is_gpu else [self.current()] if handles is None else list(handles)

    def view(self, span: Span) -> runtime.DeviceView:
        return runtime.DeviceView(span.address, span.size, "uint8", self._place)

    def host(self, size: int, pinned: bool = True) -> Host:
        return Host(self._buffers.allocate(size, "uint8", "pinned_pool" if pinned else "cpu"), size)

    def send(self, span: Span, host: Host, streams: Iterable[int] | None = None) -> Transfer:
        """After the work on `streams`, which by default is the current one."""
        waiting = self._streams(streams)
        return Transfer(span, runtime.start_send(self.outward, span.address, span.size, host.array, waiting), waiting)

    def mark(self) -> runtime.Event | None:
        """The end of the work that the current stream has queued."""
        return self.stream(self.current()).record() if self._is_gpu else None

    def fetch(
        self, host: Host, span: Span, streams: Iterable[int] | None = None, after: runtime.Event | None = None
    ) -> Transfer:
        """With `after`, the caller knows that no later work uses the span."""
        if after:
            self.inward.wait(after)
        waiting = self._streams((streams or ()) if after else streams)
        done = runtime.start_fetch(self.inward, span.address, span.size, host.array, [] if after else waiting)
        return Transfer(span, done, waiting)

    def wait(self, done: runtime.Event | None) -> None:
        """Makes the current stream wait."""
        if done:
            _wait_for(done, self._streams(None))

    def wait_for_slot(self, stream: runtime.Stream) -> None:
        """A chunk store makes the stream wait for a slot. On the CPU, ops do not run on that stream."""
        if not self._is_gpu:
            stream.synchronize()

    def fill(self, on_host: torch.Tensor, source: torch.Tensor) -> None:
        """Copies a tensor, from the host or the device, into one on the host. Waits for the copy."""
        on_host.copy_(source)

    def copy_on_host(self, source: torch.Tensor) -> torch.Tensor:
        """A copy of a tensor in ordinary host memory."""
        return source.to("cpu", copy=True)

    def updater(self) -> Executor:
        """Runs the updates that take place on the CPU, one after the other."""
        return ThreadPoolExecutor(1, "memplan-updates")

    def chunk_store(self, size: int, chunks: int, slots: torch.Tensor) -> runtime.ChunkStore:
        return runtime.ChunkStore(size, chunks, self.view(Span.of(slots)))

    def synchronize(self) -> None:
        self.inward.synchronize()
        self.outward.synchronize()

    def close(self) -> None:
        self.synchronize()
        self._buffers.trim_pinned_pool()
