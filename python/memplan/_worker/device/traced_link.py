"""The executor's link under the tracer, where nothing has to be copied."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import Any

import torch

from memplan._executor.link import Host, Link, Span, Transfer
from memplan._worker.device.tensors import forget, label


class _Idle(Executor):
    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_result([])
        return done


class TracedLink(Link):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def current(self) -> int:
        return torch.cuda.current_stream().cuda_stream

    def host(self, size: int, pinned: bool = True) -> Host:
        return Host(None, size)

    def send(self, span: Span, host: Host, streams: Iterable[int] | None = None) -> Transfer:
        return Transfer(span, None, ())

    def fetch(self, host: Host, span: Span, streams: Iterable[int] | None = None, at_once: bool = False) -> Transfer:
        if isinstance(span.owner, torch.Tensor):
            _blur(span.owner)
        return Transfer(span, None, ())

    def wait(self, done: object) -> None:
        pass

    def fill(self, on_host: torch.Tensor, source: torch.Tensor) -> None:
        pass

    def updater(self) -> Executor:
        return _Idle()

    def chunk_store(self, size: int, chunks: int, slots: torch.Tensor) -> None:
        _blur(slots)
        label("parameters", [(slots, "the plan's slots")])

    def synchronize(self) -> None:
        pass

    close = synchronize


def _blur(tensor: torch.Tensor) -> None:
    """Its bytes are floats that are not known."""
    forget(tensor[: len(tensor) // 2 * 2].view(torch.float16) if tensor.dtype == torch.uint8 else tensor)
