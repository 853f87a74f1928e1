"""The identities of tensors' values, which tracer/identities.h describes."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator

import torch

from memplan._executor.paged import Paged
from memplan._native import _tracer
from memplan._torch.internals import handles_of, unobserved


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """For a tensor that a plan keeps on the host, that is what is stored there."""
    if not isinstance(tensor, Paged):
        return tensor
    with unobserved(), off_device():
        return tensor.on_host()


def identity_of(tensor: torch.Tensor) -> int:
    memory = _memory_of(tensor)
    return _tracer.identity_of(handles_of([memory])[0])


def declare(tensor: torch.Tensor, *parts: object) -> None:
    """Says that the tensor's values are decided by `parts`, whose text has to be the same in every run."""
    digest = hashlib.blake2b(repr(parts).encode(errors="replace"), digest_size=8).digest()
    memory = _memory_of(tensor)
    _tracer.declare_identity(handles_of([memory])[0], int.from_bytes(digest))


def move(to: torch.Tensor, source: torch.Tensor) -> None:
    """Stands for a copy of one dense tensor's bytes to another."""
    _tracer.move_identity(*handles_of([to, source]))


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """The ops within change no identity, and what they read is not noted."""
    before = _tracer.pause_identities(True)
    try:
        yield
    finally:
        _tracer.pause_identities(before)


@contextlib.contextmanager
def off_device() -> Iterator[None]:
    """Tensors made within stand for host memory: they have identities, but the trace leaves them and their ops out."""
    before = _tracer.set_off_device(True)
    try:
        yield
    finally:
        _tracer.set_off_device(before)
