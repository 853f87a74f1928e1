"""Puts a forward pass on a tape (tape/), and makes the copies of what that offloads."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch

from memplan._executor.link import Link, Span
from memplan._formats.plan import Section
from memplan._torch.build_check import check_torch
from memplan._torch.internals import handles_of, with_handle

check_torch()
from memplan._native import _tracer  # noqa: E402

Tape = _tracer.Tape


class _Trip:
    """See tape/held.h."""

    def __init__(self, link: Link, contents: torch.Tensor, stream_ids: list[int]) -> None:
        span = Span.of(contents)
        self._link, self._host = link, link.host(span.size)
        self._transfer = link.send(span, self._host, map(link.handle_of, stream_ids))

    def finish(self) -> None:
        self._transfer.finish()

    def fetch(self, contents: torch.Tensor) -> None:
        self._transfer = self._link.fetch(self._host, Span.of(contents))
        del self._host

    def wait(self) -> None:
        self._link.wait(self._transfer.done)


class Activations:
    def __init__(self, sections: list[Section]) -> None:
        self._decisions = _tracer.Decisions(
            {each.module: (set(each.recompute), set(each.offload)) for each in sections}
        )

    def tape(self, link: Link, persistent: list[torch.Tensor]) -> Tape:
        return self._decisions.tape(str(link.device), handles_of(persistent), functools.partial(_Trip, link))


@contextlib.contextmanager
def recording(tape: Tape, section: str) -> Iterator[None]:
    with torch.autograd.graph.saved_tensors_hooks(functools.partial(with_handle, tape.pack), _tracer.Saved.unpack):
        tape.start(section)
        try:
            yield
        finally:
            tape.stop()
