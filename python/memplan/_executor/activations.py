"""Puts a forward pass on a tape (tape/), and makes the copies of what that offloads."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator

import torch

from memplan._executor.link import Link, Span
from memplan._formats.plan import Section
from memplan._torch.build_check import check_torch
from memplan._torch.higher_order import pass_tape_key
from memplan._torch.internals import handles_of, with_handle

check_torch()
from memplan._native import _tracer  # noqa: E402

Tape = _tracer.Tape

pass_tape_key()


class _Trip:
    """Takes one storage to the host and back: see Trip in tape/held.h."""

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
        self.unmatched: set[str] = set()  # the sections that have been warned of

    def tape(self, link: Link, persistent: list[torch.Tensor]) -> Tape:
        return self._decisions.tape(str(link.device), handles_of(persistent), functools.partial(_Trip, link))

    def warn_if_unmatched(self, tape: Tape) -> None:
        """After a forward pass that ran to its end. It warns once for each section."""
        if names := [name for name in tape.unmatched_sections() if name not in self.unmatched]:
            self.unmatched.update(names)
            warnings.warn(
                f"the plan recomputes or offloads activations in {', '.join(names)}, but found none of them there, so "
                "the run needs more memory than planned. If the model or its kernels have changed, plan again",
                stacklevel=2,
            )


def announce_write(tensors: Iterable[torch.Tensor], writer: str) -> None:
    """Call it before a write that the tape cannot see, so that recomputation keeps the old values."""
    alive = list(tensors)
    _tracer.announce_write(handles_of(alive), writer)


@contextlib.contextmanager
def recording(tape: Tape, section: str) -> Iterator[None]:
    with torch.autograd.graph.saved_tensors_hooks(functools.partial(with_handle, tape.pack), _tracer.Saved.unpack):
        tape.start(section)
        try:
            yield
        finally:
            tape.stop()


@contextlib.contextmanager
def untaped() -> Iterator[None]:
    _tracer.pause_tape()
    try:
        yield
    finally:
        _tracer.resume_tape()
